"""The evidence store: public keys, signed updates, tensors and screening reports, each named by its SHA-256."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from io import FileIO
from pathlib import Path

from ledger.errors import EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.records.encoding import ZERO_DIGEST, Buffer, sha256
from ledger.storage.files import create_private_directory, sync_files, write_file_unsynced, write_new_file
from ledger.storage.sharing import compute_blob_mode, create_shared_directory
from ledger.storage.urls import append_path, get_scheme, redact_message, redact_url, strip_credentials

DEFAULT_STORE_URL = "evidence"
# Written to each new remote store. Reading it distinguishes a missing blob from a store that denies every request.
PROBE_BLOB = b"fedledger evidence store\n"
_PUBLIC_KEY_CACHE_SIZE = 8192
_S3_SCHEMES = ("s3", "s3a")
_BUCKET_SCHEMES = (*_S3_SCHEMES, "abfs", "abfss", "az", "gcs", "gs", "oci", "oss")


class ListingDeniedError(EvidenceStoreError):
    """The credentials allow access to single blobs only."""


class EvidenceStore(ABC):
    """Store blobs under their SHA-256 digests."""

    with_statements = True
    """False for a bundle that was exported without the payloads of its statements."""

    def get(self, digest: bytes) -> bytes:
        """Return the blob `digest`. Raises `MissingEvidenceError` if it is missing or does not match `digest`."""
        data = self.read(digest)
        if data is None:
            error = MissingEvidenceError(
                f"The evidence {digest.hex()} is missing. Restore it from a backup or a bundle."
            )
            error.absent_digest = digest
            raise error
        if sha256(data) != digest:
            raise MissingEvidenceError(f"The evidence {digest.hex()} is altered. Restore it from a backup or a bundle.")
        return data

    @cached_property
    def get_public_key(self) -> Callable[[bytes], bytes]:
        """Return a cached `get`, for the public keys that every round reads. An audit must not use the cache."""
        return lru_cache(maxsize=_PUBLIC_KEY_CACHE_SIZE)(self.get)

    def put(self, data: Buffer) -> bytes:
        """Store `data` and return its digest. It is durable only after `flush`."""
        digest = sha256(data)
        self.write(digest, data)
        return digest

    def list_digests(self) -> set[bytes]:
        """Return the digests of all stored blobs, including those that no record references."""
        names = (path.rpartition("/")[2] for path in self._list_paths())
        return {bytes.fromhex(name) for name in names if re.fullmatch("[0-9a-f]{64}", name)}

    @abstractmethod
    def _list_paths(self) -> Iterable[str]: ...

    @abstractmethod
    def read(self, digest: bytes) -> bytes | None:
        """Return the blob stored under `digest` without verifying it, or None if there is none."""

    @abstractmethod
    def write(self, digest: bytes, data: Buffer) -> None:
        """Store `data` under `digest`, which the caller has already computed."""

    @abstractmethod
    def flush(self) -> None:
        """Make all writes and deletions durable. Call this before appending a record that references new blobs."""

    @abstractmethod
    def delete(self, digest: bytes) -> None:
        """Delete the blob `digest`, if it exists."""


class FileEvidenceStore(EvidenceStore):
    """Store each blob as a file in `directory`, readable by the accounts that may read the directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._unsynced_paths: set[str] = set()

    def get_path(self, digest: bytes) -> Path:
        """Return the path of the blob `digest`, whether or not it exists."""
        return Path(self._format_path(digest))

    def read(self, digest: bytes) -> bytes | None:
        try:
            with FileIO(self._format_path(digest)) as file:
                return file.readall()
        except FileNotFoundError, NotADirectoryError:
            self._require_directory()
            return None

    def write(self, digest: bytes, data: Buffer) -> None:
        path = self._format_path(digest)
        try:
            # No temporary file is needed: a truncated file fails its digest check, and no record references it yet.
            write_new_file(path, data, compute_blob_mode(self.directory))
        except FileNotFoundError, NotADirectoryError:
            self._require_directory()
            raise
        except FileExistsError:
            # Keep an intact file: it may already be durable, and its replacement would not be until `flush`.
            if sha256(self.read(digest) or b"") != digest:
                write_file_unsynced(self.get_path(digest), data, compute_blob_mode(self.directory))
        self._unsynced_paths.add(path)

    def flush(self) -> None:
        if written := self._unsynced_paths.copy():
            sync_files(written)
            self._unsynced_paths -= written

    def delete(self, digest: bytes) -> None:
        self._unsynced_paths.discard(self._format_path(digest))
        self.get_path(digest).unlink(missing_ok=True)
        self._unsynced_paths.add(f"{self.directory}/.")

    def _list_paths(self) -> Iterable[str]:
        self._require_directory()
        return map(str, self.directory.iterdir())

    def _require_directory(self) -> None:
        if not self.directory.is_dir():
            raise EvidenceStoreError(
                f"There is no evidence directory {self.directory}. Mount it or restore it. A member without access "
                "to it can join a bundle from `fedledger audit export --with-updates`."
            )

    def _format_path(self, digest: bytes) -> str:
        return f"{self.directory}/{digest.hex()}"


class FsspecEvidenceStore(EvidenceStore):
    """Store blobs at an fsspec URL, with credentials from the URL or from the file system's configuration.

    Reading, writing and deleting need no permission on the bucket itself. A stored blob costs one request to read.
    """

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self._url = url
        self._scheme = get_scheme(url)
        self._is_s3 = self._scheme in _S3_SCHEMES
        # Otherwise s3fs asks for an object's size before it reads the object.
        self._read_options = (
            {"max_concurrency": 1} if url.startswith(tuple(f"{scheme}:" for scheme in _S3_SCHEMES)) else {}
        )
        self._last_read_digest: bytes | None = None
        with self._translate_errors():
            self._file_system, root = url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    def create(self) -> None:
        """Check that the store can be written and read. A directory is created; a bucket never is."""
        with self._translate_errors():
            if self._scheme not in _BUCKET_SCHEMES:
                self._file_system.makedirs(self._root, exist_ok=True)
        self.get(self.put(PROBE_BLOB))

    def read(self, digest: bytes) -> bytes | None:
        with self._translate_errors():
            try:
                data = self._fetch_blob(digest)
            except (FileNotFoundError, PermissionError) as error:
                if self._is_blob_missing(error):
                    return None
                raise
        self._last_read_digest = digest
        return data

    def write(self, digest: bytes, data: Buffer) -> None:
        with self._translate_errors():
            self._file_system.pipe_file(self._format_path(digest), bytes(data))

    def flush(self) -> None:
        """Do nothing: a write to an object store is durable once its request returns."""

    def delete(self, digest: bytes) -> None:
        with self._translate_errors():
            # S3 deletes a missing key without error, and denies exists() for it if the bucket may not be listed.
            if self._is_s3 or self._file_system.exists(self._format_path(digest)):
                self._file_system.rm_file(self._format_path(digest))

    def _list_paths(self) -> Iterable[str]:
        with self._translate_errors():
            try:
                return list(self._file_system.ls(self._root, detail=False))
            except PermissionError:
                raise ListingDeniedError(f"{redact_url(self._url)} may not be listed.") from None
            except FileNotFoundError as error:
                # s3fs also raises this for a prefix without objects, but then S3 has reported no error.
                if self._is_s3 and _get_s3_error_code(error) is None:
                    return []
                raise

    def _format_path(self, digest: bytes) -> str:
        return f"{self._root}/{digest.hex()}"

    def _fetch_blob(self, digest: bytes) -> bytes:
        return bytes(self._file_system.cat_file(self._format_path(digest), **self._read_options))

    def _is_blob_missing(self, error: OSError) -> bool:
        """Return whether the failed read proves that a working store lacks the blob."""
        code = _get_s3_error_code(error)
        if isinstance(error, PermissionError):
            return code == "AccessDenied" and self._denies_missing_keys and self._can_read_known_blob()
        if code:
            return code == "NoSuchKey"
        return self._can_read_known_blob() or bool(self._file_system.exists(self._root))

    @cached_property
    def _denies_missing_keys(self) -> bool:
        """Return whether S3 responds 403 for a missing key, as it does without ListBucket. If not, 403 is a denial."""
        try:
            self._fetch_blob(ZERO_DIGEST)
        except (FileNotFoundError, PermissionError) as error:
            return isinstance(error, PermissionError)
        return False

    def _can_read_known_blob(self) -> bool:
        """Return whether an existing blob is readable. Not cached: a permission can be revoked while a command runs."""
        for digest in filter(None, (sha256(PROBE_BLOB), self._last_read_digest)):
            with suppress(FileNotFoundError, PermissionError):
                self._fetch_blob(digest)
                return True
        return False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except EvidenceStoreError:
            raise
        except ImportError as error:
            raise FedLedgerError(f'{error}. For S3, run this in a clone of fedledger: pip install ".[s3]"') from error
        except Exception as error:  # each file system raises its own exception types
            detail = redact_message(str(error) or type(error).__name__, self._url).rstrip(".")
            # A traceback prints the cause, whose text may contain the password.
            raise EvidenceStoreError(
                f"The {self._scheme} evidence store failed: {detail}. "
                f"Check its address, {redact_url(self._url)}, and its credentials."
            ) from (None if redact_url(self._url) != self._url else error)


def _get_s3_error_code(error: OSError) -> str | None:
    """Return the code of the botocore error that s3fs translated into `error`, if there is one."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def build_store_url(url: str, federation: bytes) -> str:
    """Return the URL of a new federation's evidence store, given the user's `url`.

    Outside the home that is a subdirectory named by the federation's id, so federations never share a file.
    """
    return url if url == DEFAULT_STORE_URL else append_path(url, federation.hex())


def is_store_exclusive(url: str, federation: bytes) -> bool:
    """Return whether `build_store_url` reserved `url` for `federation`."""
    return any(segment.endswith(f"/{federation.hex()}") for segment in strip_credentials(url).split("::"))


def open_evidence_store(url: str, home: Path, *, create: bool = False) -> EvidenceStore:
    """Open the store at `url`: a directory (relative to `home`) or an fsspec URL. `create` initializes a new store."""
    if url.startswith("bundle:"):
        raise FedLedgerError("A bundle is read-only. Use a directory or an fsspec URL as the evidence store.")
    url = url.removeprefix("file://")
    if "://" not in url:
        directory = home / url
        if create and url == DEFAULT_STORE_URL:
            create_private_directory(home)
            create_private_directory(directory)
        elif create:
            create_shared_directory(directory)
        return FileEvidenceStore(directory)
    remote_store = FsspecEvidenceStore(url)
    if create:
        remote_store.create()
    return remote_store
