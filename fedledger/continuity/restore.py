"""Restoration of a home from a backup. It overwrites nothing, and connects to nothing."""

import io
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fedledger.continuity.archive import extract_archive
from fedledger.continuity.backup import list_external_parts
from fedledger.continuity.encryption import MAGIC, DecryptingReader
from fedledger.continuity.histories import read_chain_records, replay_history
from fedledger.continuity.snapshot import is_backed_up, is_chain_host
from ledger.crypto.keyring import Passphrase
from ledger.errors import FedLedgerError
from ledger.ledger import connect_chain
from ledger.storage.files import create_private_directory, sync_files
from ledger.storage.home import Home, StrPath
from ledger.storage.write_block import WriteBlock, read_write_block, set_write_block


@dataclass(frozen=True)
class RestoredHome:
    """The result of `restore_backup`.

    `history` is the newest root that the home had read. `needs_catch_up` is whether it hosts a chain of which other
    members may have later records. `depends_on` describes the chain and the store, if they are outside the home.
    """

    federation: str
    history: str
    needs_catch_up: bool
    depends_on: list[str]


def restore_backup(home: StrPath, file: StrPath, *, passphrase: Passphrase = None) -> RestoredHome:
    """Create `home`, which must be absent or empty, from the backup `file`. After an error, `home` is as before.

    If `passphrase` is a callback, it is called only for an encrypted backup.
    """
    with Path(file).open("rb") as stream, _stage_home(Home(home).path) as staged:
        manifest = extract_archive(_open_plaintext(stream, passphrase), staged.path, is_backed_up)
        config = staged.read_config()
        staged.create_directories()
        needs_catch_up = is_chain_host(staged, config) and _has_other_members(staged)
        if needs_catch_up and not read_write_block(staged):
            set_write_block(staged, WriteBlock("restored"))
        return RestoredHome(config.federation, manifest.history, needs_catch_up, list_external_parts(staged, config))


def _open_plaintext(stream: io.BufferedReader, passphrase: Passphrase) -> IO[bytes]:
    if not stream.peek(len(MAGIC)).startswith(MAGIC):
        return stream
    stream.read(len(MAGIC))
    if not (text := passphrase() if callable(passphrase) else passphrase):
        raise FedLedgerError(
            "The backup is encrypted. Give its passphrase; a script sets FEDLEDGER_BACKUP_PASSPHRASE for the command."
        )
    return io.BufferedReader(DecryptingReader(stream, text))


def _has_other_members(home: Home) -> bool:
    """Replay the home's chain, and return whether a member's key is in another home."""
    config = home.read_config()
    with closing(connect_chain(home, config)) as chain:
        state = replay_history(read_chain_records(chain), bytes.fromhex(config.federation)).get_state()
    return any(member.key not in home.keys for member in state.members.get_many(state.council.members))


@contextmanager
def _stage_home(directory: Path) -> Iterator[Home]:
    """Yield a temporary home in `directory`, which may be a mount point, and move its files up if the block ends."""
    is_new = not directory.exists()
    if not is_new and (entry := next(directory.iterdir(), None)):
        raise FedLedgerError(
            f"{directory} is not empty: it has {entry.name}. A restore overwrites nothing, so name a new directory "
            "with --home."
        )
    staging_directory = create_private_directory(directory) / ".restore.draft"
    staging_directory.mkdir(mode=0o700)  # fails if a concurrent restore has created it
    try:
        yield Home(staging_directory)
        if list(directory.iterdir()) != [staging_directory]:
            raise FedLedgerError(f"Another process has written to {directory}. Name a new directory with --home.")
        # A directory is a home once it has home.json.
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == "home.json"):
            sync_files([path.rename(directory / path.name)])
    finally:
        shutil.rmtree(staging_directory)
        if is_new:
            with suppress(OSError):
                directory.rmdir()
