"""The journal of an open round, from which a restarted coordinator resumes it.

The file holds a length-prefixed `RoundOpening`, then 32-byte entries: the evidence digest of each received update's
header, and a marker wherever all earlier updates were durable.
"""

import errno
import os
import secrets
from io import FileIO
from pathlib import Path
from typing import Literal, NamedTuple, Self
from weakref import WeakValueDictionary

import msgspec

from fl_core.model.envelope import SEALING_SEED_BYTES, SealingKey
from ledger.crypto.keys import SigningKey
from ledger.errors import DecodeError, FedLedgerError, RuleViolationError
from ledger.records.encoding import ZERO_DIGEST, ByteReader, encode, sha256
from ledger.records.messages import Task
from ledger.records.signed import SignedMessage, create_signed_message, parse_signed_message
from ledger.rules.state import ClientState
from ledger.storage.files import sync_file_content, write_private_file
from ledger.storage.home import Home

_FILE_NAME = "round-{}.journal"
_SYNC_MARKER = sha256(b"fedledger journal sync 1")
_ENTRY_BYTES = len(_SYNC_MARKER)
# The round lock excludes other processes. This excludes a second `Round` for the same round in this process.
_journals_in_use = WeakValueDictionary[Path, "RoundJournal"]()


class RoundOpening(msgspec.Struct, frozen=True):
    """What the chain does not hold of an open round. `clients` are their states when it opened.

    The sealing key is derived from `sealing_salt` and the task's signing key, so neither reveals it alone.
    """

    version: Literal[1]
    task: bytes
    config: bytes
    sealing_salt: bytes
    clients: list[ClientState]

    @classmethod
    def create(
        cls, federation: bytes, key: SigningKey, task: Task, config: bytes, clients: list[ClientState], sealed: bool
    ) -> Self:
        """Sign `task` with `key`, after adding a new sealing key to it if `sealed`."""
        salt = secrets.token_bytes(32) if sealed else b""
        if sealing_key := derive_sealing_key(key, salt):
            task = msgspec.structs.replace(task, sealing_key=sealing_key.public)
        return cls(1, bytes(create_signed_message(task, federation, key)), config, salt, clients)

    def parse_task(self) -> SignedMessage[Task]:
        """Return the signed task."""
        return parse_signed_message(self.task, Task)


def derive_sealing_key(key: SigningKey, salt: bytes) -> SealingKey | None:
    """Return the sealing key of a round, or None if `salt` is empty because the round is not sealed."""
    return SealingKey(key.derive_secret(b"fedledger sealing key 1" + salt, SEALING_SEED_BYTES)) if salt else None


class JournalEntry(NamedTuple):
    """The evidence digest of an update's header. An update that `is_durable` may have been acknowledged."""

    digest: bytes
    is_durable: bool


class RoundJournal:
    """The journal file of one round. The caller holds the round lock, and serializes its calls."""

    def __init__(self, path: Path, opening: RoundOpening, entries: list[JournalEntry]) -> None:
        self._path = path
        self.opening = opening
        self.entries = entries
        """The updates that the file listed when it was opened."""
        _journals_in_use[path.resolve()] = self

    @classmethod
    def create(cls, home: Home, opening: RoundOpening) -> Self:
        """Durably create the journal of a new round, and delete those of earlier rounds."""
        delete_journals(home)
        path = home.path / _FILE_NAME.format(opening.parse_task().body.round)
        encoded = msgspec.msgpack.encode(opening)
        write_private_file(path, encode(encoded, bytes) + sha256(encoded))
        return cls(path, opening, [])

    @classmethod
    def open(cls, home: Home, number: int) -> Self | None:
        """Return the journal of round `number`, or None if `home` has none. Raises `DecodeError` if it is damaged."""
        path = home.path / _FILE_NAME.format(number)
        if path.resolve() in _journals_in_use:
            raise FedLedgerError(f"This process already has round {number} open. Use that Round, or suspend() it.")
        if not path.exists():
            return None
        reader = ByteReader(path.read_bytes())
        try:
            encoded = reader.read(bytes)
            if sha256(encoded) != reader.read_bytes(_ENTRY_BYTES):
                raise DecodeError("its checksum does not match")
            opening = msgspec.msgpack.decode(encoded, type=RoundOpening)
        except (DecodeError, msgspec.DecodeError) as error:
            raise DecodeError(
                f"{path} is damaged, or from a newer fedledger ({error}). open_round() voids round {number}."
            ) from error
        entry_bytes = bytes(reader.remaining)
        # A power failure can leave part of an entry, which would misalign the next one.
        os.truncate(path, path.stat().st_size - len(entry_bytes) % _ENTRY_BYTES)
        return cls(path, opening, _decode_entries(entry_bytes))

    def append_update(self, digest: bytes) -> None:
        """List the update whose header is `digest`. The entry survives the process, but not yet a power failure."""
        self._append_entry(digest)

    def remove_update(self, digest: bytes) -> None:
        """Durably remove the entry of an update that was stored incompletely, so that no later marker covers it."""
        write_private_file(self._path, self._path.read_bytes().replace(digest, ZERO_DIGEST))

    def sync(self) -> None:
        """Make all entries durable. The evidence that they name must already be durable."""
        self._append_entry(_SYNC_MARKER)
        sync_file_content(self._path)

    def close(self, *, delete: bool) -> None:
        """Stop using the file. If `delete`, the round can no longer be resumed, and its sealing key is lost."""
        if _journals_in_use.get(self._path.resolve()) is self:
            del _journals_in_use[self._path.resolve()]
            if delete:
                self._path.unlink(missing_ok=True)

    def _append_entry(self, entry: bytes) -> None:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            raise RuleViolationError("The round is closed. Sign for the next round's task.") from None
        with FileIO(descriptor, "a") as file:
            size = file.tell()
            if file.write(entry) != len(entry):
                file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))


def has_journal(home: Home, number: int) -> bool:
    """Return whether `home` has a journal of round `number`."""
    return (home.path / _FILE_NAME.format(number)).exists()


def delete_journals(home: Home) -> None:
    """Delete every journal in `home`. The caller holds the round lock, and has seen that no round needs one."""
    for path in home.path.glob(_FILE_NAME.format("*")):
        path.unlink(missing_ok=True)


def _decode_entries(data: bytes) -> list[JournalEntry]:
    digests = [data[end - _ENTRY_BYTES : end] for end in range(_ENTRY_BYTES, len(data) + 1, _ENTRY_BYTES)]
    last_marker = max((index for index, digest in enumerate(digests) if digest == _SYNC_MARKER), default=0)
    # After a power failure, a block that was never synced can read as zeros.
    return [
        JournalEntry(digest, index < last_marker)
        for index, digest in enumerate(digests)
        if digest not in (_SYNC_MARKER, ZERO_DIGEST)
    ]
