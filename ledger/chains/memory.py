"""An in-memory chain for experiments, which applies the Python rules and persists nothing.

It makes the same decisions as the contracts without the cost of an EVM.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ledger.chains.base import CommittedRecord, RecordPage
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import ChainError
from ledger.records.signed import Record
from ledger.rules.replay import RecordReplayer
from ledger.rules.rounds import encode_decisions


class InMemoryChain:
    """Implement `Chain` with a dictionary of records."""

    code_version = None
    batch_size = 10_000
    enrollment_size = 4_000

    def __init__(self) -> None:
        self.identity = secrets.token_bytes(32)
        self._replayer = RecordReplayer()
        self._records: dict[bytes, CommittedRecord] = {}

    def append(self, record: Record, fetch: EvidenceFetcher) -> None:
        """Apply the rules to `record` and store it, unless it is already stored."""
        if record.id not in self._records:
            self._records[record.id] = CommittedRecord(
                bytes(record), encode_decisions(self._replayer.apply(record).decisions)
            )

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        """Yield the records after `cursor`, which is a record count."""
        if (start := int(cursor or 0)) < len(self._records):
            yield RecordPage(list(self._records.values())[start:], str(len(self._records)))

    def close(self) -> None:
        """Do nothing: the chain exists until `open_in_memory_chain` exits."""


_open_chains: dict[str, InMemoryChain] = {}


@contextmanager
def open_in_memory_chain() -> Iterator[str]:
    """Yield the URL of an empty chain for one federation. The chain is discarded on exit."""
    chain = InMemoryChain()
    url = f"scratch:{chain.identity.hex()}"
    _open_chains[url] = chain
    try:
        yield url
    finally:
        del _open_chains[url]


def create(url: str, directory: Path, genesis: Record, fetch: EvidenceFetcher) -> str:
    """Append `genesis` to the open chain at `url`, and return its address."""
    connect(url, directory).append(genesis, fetch)
    return url


def connect(address: str, directory: Path) -> InMemoryChain:
    """Return the open chain at `address`. Raises `ChainError` if there is none."""
    if address not in _open_chains:
        raise ChainError("A scratch chain exists only inside `fedledger compare`. Deploy on the embedded chain.")
    return _open_chains[address]
