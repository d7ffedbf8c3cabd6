"""A bundle: a history and its evidence in one uncompressed ZIP file, which is also a read-only chain.

docs/formats.md specifies it. A bundle is untrusted input.
"""

import hashlib
import io
import os
import re
import struct
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, NoReturn

import msgspec

from ledger.chains.base import CommittedRecord, RecordPage
from ledger.crypto.keys import SIGNATURE_BYTES
from ledger.crypto.merkle import compute_merkle_root
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import ChainForkError, DecodeError, FedLedgerError
from ledger.records.encoding import Buffer, ByteReader, encode, sha256
from ledger.records.json_limits import decode_json
from ledger.records.parts import HistoryRoot
from ledger.records.signed import Record
from ledger.storage.evidence import EvidenceStore
from ledger.storage.files import sync_files

BUNDLE_VERSION = 2
MAX_MEMBER_BYTES = 2_000_000_000
MAX_DIRECTORY_BYTES = 500_000_000
MAX_MANIFEST_BYTES = 4096

_MANIFEST_NAME = "fedledger-bundle.json"
_RECORDS_NAME = "records"
_BLOB_NAME_PATTERN = re.compile("evidence/([0-9a-f]{64})")
_LOCAL_HEADER = struct.Struct("<26xHH")
_CHECKSUM_BYTES = 64


class CorruptBundleError(DecodeError):
    """The file is a bundle, but was truncated or modified after its export."""


class BundleManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The content of fedledger-bundle.json.

    `updates` is whether the tensors of all unpruned updates are included, and `statements` whether all payloads are.
    Version 1 has no `statements` field and includes every payload.
    """

    version: int
    federation: str
    history: str
    updates: bool
    statements: bool = True


class _Span(NamedTuple):
    start: int
    size: int


def write_bundle(
    path: Path,
    records: Sequence[CommittedRecord],
    blobs: Iterable[tuple[bytes, bytes]],
    updates: bool,
    statements: bool = True,
) -> BundleManifest:
    """Write `records` and `blobs`, which are (digest, data) pairs, to `path` atomically.

    A bundle that omits no statement payload has format version 1, which every release reads.
    """
    federation = Record.parse(records[0].record).id.hex()
    manifest = BundleManifest(
        1 if statements else BUNDLE_VERSION, federation, str(compute_records_root(records)), updates, statements
    )
    with TemporaryDirectory(dir=path.parent, prefix=".", suffix=".draft") as temp_directory:
        temp_file = Path(temp_directory) / "bundle"
        temp_file.touch(0o600)
        with zipfile.ZipFile(temp_file, "w") as archive:
            _add_member(archive, _MANIFEST_NAME, msgspec.json.encode(manifest))
            _add_member(
                archive, _RECORDS_NAME, b"".join(encode(part, bytes) for committed in records for part in committed)
            )
            for digest, data in blobs:
                _add_member(archive, _get_member_name(digest), data)
            archive.comment = bytes(_CHECKSUM_BYTES)
        write_checksum(temp_file)
        sync_files([temp_file])
        temp_file.replace(path)
    sync_files([path])
    return manifest


def write_checksum(path: Path) -> None:
    """Write the checksum into the archive's comment."""
    checksum = _Archive(path).compute_checksum()
    with path.open("r+b") as file:
        file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        file.write(checksum)


def _get_member_name(digest: bytes) -> str:
    return f"evidence/{digest.hex()}"


def _add_member(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    if len(data) > MAX_MEMBER_BYTES:
        raise FedLedgerError(f"{name} is past a bundle's limit of {MAX_MEMBER_BYTES} bytes. Audit the home itself.")
    archive.writestr(zipfile.ZipInfo(name), data)


def compute_records_root(records: Sequence[CommittedRecord]) -> HistoryRoot:
    """Return the count and the Merkle root of `records`."""
    return HistoryRoot(len(records), compute_merkle_root(committed.record for committed in records))


class _SizeLimitedFile(io.FileIO):
    """Limit the size of a read, because zipfile reads the central directory in one call, whatever size it declares."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_DIRECTORY_BYTES:
            raise DecodeError(f"The ZIP central directory is past a bundle's limit of {MAX_DIRECTORY_BYTES} bytes.")
        return super().read(size)


class _Archive:
    """Read ZIP members by offset, from any thread. SHA-256 digests cover them, so the CRC is not checked."""

    def __init__(self, path: Path) -> None:
        self._file = _SizeLimitedFile(path)
        weakref.finalize(self, self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
                self.comment = archive.comment
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            if self.read(_Span(_LOCAL_HEADER.size, len(_MANIFEST_NAME))) == _MANIFEST_NAME.encode():
                raise CorruptBundleError(f"The bundle is truncated or damaged ({error}).") from error
            members = []
        if not any(member.filename == _MANIFEST_NAME for member in members):
            raise DecodeError(f"{path} is not a bundle. `fedledger audit export` writes one.")
        self.spans = {member.filename: self._locate_member(member) for member in members}
        if len(self.spans) < len(members) or sum(span.size for span in self.spans.values()) > self._size:
            raise CorruptBundleError("The bundle's members repeat or overlap.")

    def read(self, span: _Span) -> bytes:
        return os.pread(self._file.fileno(), span.size, span.start)

    def compute_checksum(self) -> bytes:
        """Return the hex SHA-256 of the file, excluding the checksum and the blobs, whose names are their digests."""
        digest = hashlib.sha256()
        position = 0
        skipped = sorted(span for name, span in self.spans.items() if _BLOB_NAME_PATTERN.fullmatch(name))
        for span in (*skipped, _Span(self._size - _CHECKSUM_BYTES, 0)):
            for start in range(position, span.start, 1 << 20):
                digest.update(self.read(_Span(start, min(1 << 20, span.start - start))))
            position = max(position, span.start + span.size)
        return digest.hexdigest().encode()

    def _locate_member(self, member: zipfile.ZipInfo) -> _Span:
        limit = MAX_MANIFEST_BYTES if member.filename == _MANIFEST_NAME else MAX_MEMBER_BYTES
        if member.file_size > limit:
            raise CorruptBundleError(f"The bundle's {member.filename!r} is past its limit of {limit} bytes.")
        if member.compress_type != zipfile.ZIP_STORED:
            raise CorruptBundleError("The bundle was packed again, with compression. Use the file as it was exported.")
        if not 0 <= member.header_offset <= self._size - member.file_size - _LOCAL_HEADER.size:
            raise CorruptBundleError(f"The bundle's {member.filename!r} lies outside the file.")
        lengths = _LOCAL_HEADER.unpack(self.read(_Span(member.header_offset, _LOCAL_HEADER.size)))
        return _Span(member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size)


class BundleEvidenceStore(EvidenceStore):
    """A read-only evidence store over a bundle's archive."""

    def __init__(self, archive: _Archive, with_statements: bool) -> None:
        self._archive = archive
        self.with_statements = with_statements

    def find_unexpected_members(self, digests: Iterable[bytes]) -> set[str]:
        """Return the names of the members other than the manifest, the records and the blobs `digests`."""
        return self._archive.spans.keys() - {_MANIFEST_NAME, _RECORDS_NAME, *map(_get_member_name, digests)}

    def read(self, digest: bytes) -> bytes | None:
        span = self._archive.spans.get(_get_member_name(digest))
        return None if span is None else self._archive.read(span)

    def write(self, digest: bytes, data: Buffer) -> None:
        _raise_read_only()

    def flush(self) -> None:
        """Do nothing: the store is read-only."""

    def delete(self, digest: bytes) -> None:
        _raise_read_only()

    def _list_paths(self) -> Iterable[str]:
        return self._archive.spans


class Bundle:
    """A bundle file as a read-only `Chain`. `integrity_errors` lists the modifications detected since its export."""

    # Records signed against a bundle are relayed to an unknown chain, so these are the lowest limits of any chain.
    batch_size = 200
    enrollment_size = 200
    code_version = None

    def __init__(self, path: Path) -> None:
        archive = _Archive(path)
        self.manifest = _read_manifest(archive)
        self.records = _read_records(archive)
        self.evidence = BundleEvidenceStore(archive, self.manifest.statements)
        self.identity = sha256(b"fedledger bundle")
        self.integrity_errors = []
        if archive.comment != archive.compute_checksum():
            self.integrity_errors.append("The bundle's checksum does not match: the file was changed after its export.")
        if self.manifest.history != str(compute_records_root(self.records)):
            self.integrity_errors.append("The bundle's records are not the history that its manifest names.")

    def append(self, record: Record, fetch: EvidenceFetcher) -> None:
        """Raise `FedLedgerError`: a bundle is read-only."""
        _raise_read_only()

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        """Yield the records after `cursor`, which is a history root."""
        if cursor == self.manifest.history:
            return
        count = int(cursor.partition(":")[0] or 0)
        if cursor and cursor != str(compute_records_root(self.records[:count])):
            raise ChainForkError("The bundle does not continue the history that was read before.")
        yield RecordPage(self.records[count:], self.manifest.history)

    def close(self) -> None:
        """Do nothing: the file is closed when the evidence store is garbage collected."""


def _read_manifest(archive: _Archive) -> BundleManifest:
    try:
        fields = decode_json(archive.read(archive.spans[_MANIFEST_NAME]), dict)
        if fields.get("version") not in range(1, BUNDLE_VERSION + 1):
            raise DecodeError(f"The bundle has format version {fields.get('version')}. Upgrade fedledger.")
        if ("statements" in fields) != (fields["version"] > 1):
            raise ValueError("`statements` is required in version 2 and not allowed in version 1")
        return msgspec.convert(fields, BundleManifest)
    except ValueError as error:
        raise CorruptBundleError(f"The bundle's manifest cannot be read: {error}.") from error


def _read_records(archive: _Archive) -> list[CommittedRecord]:
    reader = ByteReader(archive.read(archive.spans.get(_RECORDS_NAME, _Span(0, 0))))
    records = list[CommittedRecord]()
    try:
        while reader.remaining or not records:
            records.append(CommittedRecord(reader.read(bytes), reader.read(bytes)))
            if len(records[-1].record) < SIGNATURE_BYTES:
                raise DecodeError("A record is shorter than a signature.")
    except DecodeError as error:
        raise CorruptBundleError(f"The bundle's records cannot be read. {error}") from error
    return records


def _raise_read_only() -> NoReturn:
    raise FedLedgerError(
        "This home reads a bundle, which cannot be written. Sign into a file with --out FILE, and have someone who "
        "has access to the chain run `fedledger relay FILE`."
    )


def create(url: str, directory: Path, genesis: Record, fetch: EvidenceFetcher) -> str:
    """Raise `FedLedgerError`, because a bundle is read-only."""
    raise FedLedgerError(
        "A federation cannot be deployed on a bundle. Use embedded, http://HOST:PORT or fabric:PROFILE."
    )


def connect(address: str, directory: Path) -> Bundle:
    """Open the bundle at `address`, which is `bundle:FILE`. Raises `CorruptBundleError` if it was modified."""
    path = Path(address.partition(":")[2])
    if not path.is_file():
        raise FedLedgerError(f"The bundle {path} does not exist. Restore it, or run `fedledger join` on a newer one.")
    bundle = Bundle(path)
    if bundle.integrity_errors:
        raise CorruptBundleError(f"{bundle.integrity_errors[0]} Ask for it again.")
    return bundle
