"""Backup of a home to one file, while other processes use the home."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, cast

from fedledger.auditing.bundles import validate_output_path
from fedledger.continuity.archive import ArchiveWriter
from fedledger.continuity.encryption import EncryptingWriter
from fedledger.continuity.snapshot import FABRIC_DIRECTORY, copy_home_state, is_chain_host
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256
from ledger.storage.evidence import DEFAULT_STORE_URL, FileEvidenceStore
from ledger.storage.files import PRIVATE_FILE_MODE, sync_files
from ledger.storage.home import Home, HomeConfig, StrPath
from ledger.storage.trusted_roots import TrustedRoots
from ledger.storage.urls import redact_url


@dataclass(frozen=True)
class BackupResult:
    """The result of `create_backup`.

    `history` is the newest root that the home has read. `damaged` is the number of blobs that are omitted because they
    do not match their digests. `omits` describes what the home depends on and the file does not contain.
    """

    federation: str
    history: str
    bytes: int
    encrypted: bool
    damaged: int
    omits: list[str]


def create_backup(home: StrPath, file: StrPath, *, passphrase: str | None) -> BackupResult:
    """Write `home` to `file` atomically, encrypted under `passphrase`, or unencrypted if that is None."""
    local_home = Home(home)
    config = local_home.read_config()
    path = validate_output_path(file)
    if passphrase == "":
        raise FedLedgerError("The backup's passphrase is empty. Give one, or None for an unencrypted backup.")
    if path.resolve().is_relative_to(local_home.path.resolve()):
        raise FedLedgerError(f"{path} is inside the home, and would be lost with it. Name a file elsewhere.")
    if config.evidence == DEFAULT_STORE_URL:
        FileEvidenceStore(local_home.path / DEFAULT_STORE_URL).list_digests()  # raises if the store is not mounted
    with TemporaryDirectory(dir=path.parent, prefix=".", suffix=".draft") as temp_directory:
        temp_file = Path(temp_directory) / "backup"
        temp_file.touch(PRIVATE_FILE_MODE)
        with temp_file.open("wb") as stream:
            encryptor = None if passphrase is None else EncryptingWriter(stream, passphrase)
            history, damaged_count = _write_archive(local_home, ArchiveWriter(cast(IO[bytes], encryptor or stream)))
            if encryptor:
                encryptor.finalize()
        sync_files([temp_file])
        temp_file.replace(path)
    sync_files([path])
    omits = list_external_parts(local_home, config)
    if (local_home.path / FABRIC_DIRECTORY).exists():
        omits.append(f"the local Fabric network in {local_home.path / FABRIC_DIRECTORY}")
    return BackupResult(config.federation, history, path.stat().st_size, passphrase is not None, damaged_count, omits)


def list_external_parts(home: Home, config: HomeConfig) -> list[str]:
    """Describe the chain and the evidence store of `config`, unless they are in `home`."""
    parts = [] if is_chain_host(home, config) else [f"the chain at {redact_url(config.chain)}"]
    if config.evidence != DEFAULT_STORE_URL:
        parts.append(f"the evidence store at {redact_url(config.evidence)}")
    return parts


def _write_archive(home: Home, writer: ArchiveWriter) -> tuple[str, int]:
    """Return the home's root and the number of damaged blobs.

    A blob is stored before any record references it, so the listing that follows the chain's snapshot is complete.
    Most blobs are copied before that, without the lock.
    """
    store = FileEvidenceStore(home.path / DEFAULT_STORE_URL)
    added = set[bytes]()

    def add_blobs(digests: Iterable[bytes]) -> set[bytes]:
        """Return the digests of the blobs that are altered, or that another process is still writing."""
        mismatched = set[bytes]()
        for digest in sorted(digests):
            if (data := store.read(digest)) is not None and sha256(data) == digest:
                writer.add_file(f"{DEFAULT_STORE_URL}/{digest.hex()}", io.BytesIO(data), digest)
                added.add(digest)
            elif data is not None:
                mismatched.add(digest)
        return mismatched

    def list_new_digests() -> set[bytes]:
        return store.list_digests() - added if store.directory.is_dir() else set()

    add_blobs(list_new_digests())
    # The snapshot has the private keys, so it stays in the home.
    with TemporaryDirectory(dir=home.path, prefix=".", suffix=".draft") as temp_directory:
        snapshot = Path(temp_directory) / "home"
        with home.transaction():
            copy_home_state(home, snapshot)
            history = str(TrustedRoots(home).get_newest_root() or "")
            mismatched = add_blobs(list_new_digests())
        for path in sorted(filter(Path.is_file, snapshot.rglob("*"))):
            with path.open("rb") as content:
                writer.add_file(path.relative_to(snapshot).as_posix(), content)
    damaged_count = len(add_blobs(mismatched))
    writer.finalize(history)
    return history, damaged_count
