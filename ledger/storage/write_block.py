"""A file that stops a home from signing or relaying records, because each one could fork the history."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

from ledger.errors import ChainError, FedLedgerError
from ledger.records.json_limits import decode_json
from ledger.storage.files import write_private_file
from ledger.storage.home import Home

_MESSAGES = {
    "restored": (
        "This home hosts a chain that was restored from a backup, and the other members may have later records. Run "
        "`fedledger catch-up` to fetch them, or `fedledger accept-restore` to continue without them."
    ),
    "takeover": (
        "This member has approved a takeover, so it signs nothing more on the previous chain. Run `fedledger takeover "
        "follow` once the quorum has approved, or `fedledger takeover cancel`."
    ),
    "replaced": (
        "A quorum has taken over the chain that this home hosted. Run `fedledger takeover follow {url}` to continue "
        "as a member."
    ),
}


class WriteBlock(msgspec.Struct, frozen=True):
    """The content of write-block.json. `proposal` is the id of a takeover, and `url` is the service that has it."""

    cause: Literal["restored", "takeover", "replaced"]
    proposal: str = ""
    url: str = ""
    version: Literal[1] = 1


def read_write_block(home: Home) -> WriteBlock | None:
    """Return the block of `home`, or None if it has none."""
    try:
        return decode_json(_get_path(home).read_bytes(), WriteBlock)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise FedLedgerError(
            f"{_get_path(home)} is damaged ({error}). Delete it if this home's chain is the current one."
        ) from error


def set_write_block(home: Home, block: WriteBlock) -> None:
    """Store `block` durably."""
    write_private_file(_get_path(home), msgspec.json.encode(block))


def clear_write_block(home: Home, cause: str | None = None) -> None:
    """Delete the block of `home`. If `cause` is given, a block with another cause remains."""
    if cause is None or ((block := read_write_block(home)) and block.cause == cause):
        _get_path(home).unlink(missing_ok=True)


def check_home_writable(home: Home, causes: Collection[str] = tuple(_MESSAGES)) -> None:
    """Raise `ChainError` if `home` has a block with one of `causes`."""
    if (block := read_write_block(home)) and block.cause in causes:
        raise ChainError(_MESSAGES[block.cause].format(url=block.url))


def _get_path(home: Home) -> Path:
    return home.path / "write-block.json"
