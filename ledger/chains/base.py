"""The chain interface, and the registry that maps a URL scheme to its backend."""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import ChainError, FedLedgerError
from ledger.records.signed import Record
from ledger.storage.urls import redact_url


class CommittedRecord(NamedTuple):
    """A record's bytes and, for a batch, the encoded decisions of the chain's contract."""

    record: bytes
    decisions: bytes = b""


class RecordPage(NamedTuple):
    """Consecutive records, and the cursor from which to read the next ones."""

    records: list[CommittedRecord]
    cursor: str


class CodeVersion(NamedTuple):
    """The version of the contract or chaincode that a chain runs, and the version that this release deploys.

    `upgrade_instructions` is set if operators replace the code in place. Otherwise, `fedledger move` upgrades it.
    """

    kind: str
    deployed: int
    current: int
    upgrade_instructions: str = ""

    @property
    def is_outdated(self) -> bool:
        """Return whether this release has a later version than the deployed one."""
        return self.deployed < self.current


class Chain(Protocol):
    """A connection to one federation's append-only sequence of records."""

    @property
    def identity(self) -> bytes:
        """Return the 32 bytes that identify this contract on this chain. The contract's rules use the same value."""

    @property
    def code_version(self) -> CodeVersion | None:
        """Return the deployed code's version, or None if the chain runs no code, as is the case for a bundle."""

    @property
    def batch_size(self) -> int:
        """Return the maximum number of entries in one batch."""

    @property
    def enrollment_size(self) -> int:
        """Return the maximum number of clients that one record can enroll."""

    def append(self, record: Record, fetch: EvidenceFetcher) -> None:
        """Append `record` idempotently, and return once `read` includes it.

        `fetch` supplies evidence to a chain that checks signatures. Raises `RuleViolationError` if the contract rejects
        the record.
        """

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        """Yield the records committed after `cursor`, or all records if it is empty.

        Raises `ChainForkError` if `cursor` is not a position in the chain's current history.
        """

    def close(self) -> None:
        """Close the connection."""


class ChainBackend(Protocol):
    """A module that implements one type of chain. `directory` is the home's directory for chain files."""

    def create(self, url: str, directory: Path, genesis: Record, fetch: EvidenceFetcher) -> str:
        """Deploy the contract at `url` with `genesis`, and return the address to pass to `connect`."""

    def connect(self, address: str, directory: Path) -> Chain:
        """Connect to the federation at `address`."""


_BACKENDS = {
    "embedded": "ledger.evm.embedded",
    "http": "ledger.evm.rpc",
    "https": "ledger.evm.rpc",
    "fabric": "ledger.fabric.backend",
    "bundle": "ledger.chains.bundle",
    "scratch": "ledger.chains.memory",
}
_PATH_SCHEMES = ("embedded:", "fabric:", "bundle:")


def get_backend(url: str) -> ChainBackend:
    """Import and return the backend for the scheme of `url`, which may also be a federation's address."""
    scheme = url.partition(":")[0].lower()
    _check_path_location(url)
    if scheme not in _BACKENDS:
        raise FedLedgerError(f"{redact_url(url)!r} is not a chain. Use embedded, http://HOST:PORT or fabric:PROFILE.")
    return cast(ChainBackend, import_module(_BACKENDS[scheme]))


def check_node_url(url: str) -> None:
    """Raise `ChainError` if `url` may contain credentials: the address is stored and shared with every member."""
    _check_path_location(url)
    if not url.lower().startswith(_PATH_SCHEMES) and re.search("[@?#]", url):
        raise ChainError(
            "Every member gets the node's URL, so it may hold no password, query or fragment. "
            "Put a user name and password in ~/.netrc."
        )


def _check_path_location(url: str) -> None:
    """Raise `ChainError` if a URL with credentials is given as a file path, which later errors would print."""
    if url.lower().startswith(_PATH_SCHEMES) and re.search("://[^/].*[@?]", url, re.DOTALL):
        raise ChainError(f"{url.partition(':')[0]}: takes a file path, not a URL. For a node, use http://HOST:PORT.")


def replace_endpoint(url: str, address: str) -> str:
    """Return `address` with `url` as its node or profile, keeping the contract identifier that follows `#`."""
    if "#" not in address:
        raise FedLedgerError("This federation is on an embedded chain, which is reached only as a file. Name no chain.")
    check_node_url(url)
    if url.startswith("fabric:"):
        url = f"fabric:{Path(url.removeprefix('fabric:')).expanduser().absolute()}"
    return f"{url}#{address.rpartition('#')[2]}"
