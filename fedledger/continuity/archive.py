"""The content of a backup: an uncompressed tar stream of regular files, which ends with a manifest.

docs/continuity.md specifies it. An archive is untrusted input.
"""

import hashlib
import io
import os
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec

from ledger.errors import DecodeError, UnsupportedVersionError
from ledger.records.json_limits import decode_json
from ledger.storage.files import PRIVATE_FILE_MODE, create_private_directory, sync_files

ARCHIVE_VERSION = 1
MANIFEST_NAME = "fedledger-backup.json"
_MAX_MANIFEST_BYTES = 4096
_MAX_PATH_DEPTH = 32
_BUFFER_BYTES = 1 << 20


class BackupManifest(msgspec.Struct, frozen=True):
    """`checksum` covers the name and the SHA-256 of each other member, in order. `history` is the home's root."""

    version: int
    history: str
    checksum: str


class ArchiveWriter:
    """Writes an archive to `stream`."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._archive = tarfile.open(fileobj=stream, mode="w|", stream=True)  # type: ignore[call-overload]  # noqa: SIM115
        self._checksum = hashlib.sha256()

    def add_file(self, name: str, content: io.BufferedIOBase, digest: bytes | None = None) -> None:
        """Add the seekable `content` as the member `name`. `digest` is its SHA-256, if the caller has computed it."""
        self._checksum.update(_encode_entry(name, digest or hashlib.file_digest(content, "sha256").digest()))
        member = tarfile.TarInfo(name)
        member.mode = PRIVATE_FILE_MODE
        member.size = content.seek(0, os.SEEK_END)
        content.seek(0)
        self._archive.addfile(member, content)

    def finalize(self, history: str) -> None:
        """Write the manifest and the end of the archive."""
        manifest = BackupManifest(ARCHIVE_VERSION, history, self._checksum.hexdigest())
        self.add_file(MANIFEST_NAME, io.BytesIO(msgspec.json.encode(manifest)))
        self._archive.close()


def extract_archive(stream: IO[bytes], directory: Path, is_allowed: Callable[[PurePosixPath], bool]) -> BackupManifest:
    """Durably extract `stream` into the empty `directory`, with owner-only permissions.

    Raises:
        DecodeError: The archive is malformed or incomplete, or has a member that is not a regular file whose relative
            path `is_allowed`. The caller deletes what was extracted.
    """
    checksum = hashlib.sha256()
    paths = []
    manifest = None
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if manifest or not _is_safe_member(member) or not is_allowed(PurePosixPath(member.name)):
                    raise DecodeError(f"The backup has a member that no backup may have: {member.name[:200]!r}.")
                content = archive.extractfile(member)
                assert content is not None  # the member is a regular file
                if member.name == MANIFEST_NAME:
                    manifest = _decode_manifest(content.read(_MAX_MANIFEST_BYTES))
                else:
                    checksum.update(_encode_entry(member.name, _extract_file(content, directory, member.name)))
                    paths.append(directory / member.name)
    # RecursionError: tarfile parses consecutive extended headers recursively.
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, FileExistsError, NotADirectoryError) as error:
        raise DecodeError(f"The file is not a backup, or is damaged ({error}).") from error
    while stream.read(_BUFFER_BYTES):  # an encrypted stream authenticates its length at the end
        pass
    if manifest is None or manifest.checksum != checksum.hexdigest():
        raise DecodeError("The file is not a backup, or is truncated or altered: it has no matching manifest.")
    sync_files(paths)
    return manifest


def _is_safe_member(member: tarfile.TarInfo) -> bool:
    parts = member.name.split("/")
    is_regular = member.type == tarfile.REGTYPE and not member.issparse() and member.size >= 0
    return is_regular and len(parts) <= _MAX_PATH_DEPTH and {"", ".", ".."}.isdisjoint(parts)


def _extract_file(content: IO[bytes], directory: Path, name: str) -> bytes:
    """Create the file `name` in `directory`, and return its SHA-256."""
    for parent in reversed(PurePosixPath(name).parents):
        create_private_directory(directory / parent)
    path = directory / name
    path.touch(PRIVATE_FILE_MODE, exist_ok=False)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        while data := content.read(_BUFFER_BYTES):
            digest.update(data)
            file.write(data)
    return digest.digest()


def _decode_manifest(data: bytes) -> BackupManifest:
    fields = decode_json(data, dict)
    if fields.get("version") != ARCHIVE_VERSION:
        raise UnsupportedVersionError(f"The backup has format version {fields.get('version')}. Upgrade fedledger.")
    return msgspec.convert(fields, BackupManifest)


def _encode_entry(name: str, digest: bytes) -> bytes:
    return os.fsencode(name) + b"\0" + digest
