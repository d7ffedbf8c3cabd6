"""The service's copy of the history, in memory.

It has its own chain connection and never takes the home's lock. A command that holds that lock can therefore wait for
another member's service, which can wait for this one, without a deadlock.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from fl_core.audit import ReplayedHistory
from ledger.chains.base import Chain, CommittedRecord
from ledger.crypto.signatures import has_account_signature
from ledger.errors import ChainError, ChainForkError, FedLedgerError
from ledger.ledger import connect_chain
from ledger.records.parts import HistoryRoot
from ledger.records.signed import Record
from ledger.remote.protocol import ChainDescription
from ledger.rules.context import Event
from ledger.rules.state import LedgerState
from ledger.storage.home import Home, HomeConfig
from ledger.storage.record_log import RecordLog
from ledger.storage.trusted_roots import HistoryRegressionError, TrustedRoots

_LOCK_TIMEOUT_SECONDS = 20


class RecordEvents(NamedTuple):
    """The events of one record. `actor` is its signer's member number, and `time` is in Unix milliseconds."""

    id: bytes
    actor: int
    time: int
    events: list[Event]


class ReplicatedHistory(ReplayedHistory):
    """A history that only grows. Other threads may read it while one appends, up to the length of `record_events`."""

    def __init__(self, federation: bytes) -> None:
        super().__init__()
        self.record_events: list[RecordEvents] = []
        self._federation = federation

    def get_prefix_root(self, record_count: int) -> HistoryRoot:
        """Return the root of the first `record_count` records."""
        return self._roots[record_count]

    def extend(self, records: Iterable[CommittedRecord]) -> None:
        """Append `records` after the checks that a home's index applies. Raises `FedLedgerError` if one fails."""
        for committed in records:
            record = Record.parse(committed.record)
            number = len(self.record_events)
            if number == 0 and record.id != self._federation:
                raise ChainError("The chain holds another federation than the one that this home has pinned.")
            if not has_account_signature(self.get_state(), record):
                raise ChainError(f"Record {number} is not signed by its member's account: the chain was altered.")
            context = self.add_record(committed).context
            self.record_events.append(RecordEvents(record.id, context.actor, record.header.time, context.events))


class HistoryReplica:
    """Follows the chain of `home`. If that is unreachable at the start, the history is that of the home's mirror.

    `history` is replaced by a new object after a fork or a switch of chains. `is_stale` is whether the last refresh
    failed, and `description` is None until one succeeds.
    """

    def __init__(self, home: Home) -> None:
        self.federation = bytes.fromhex(home.read_config().federation)
        self.history = ReplicatedHistory(self.federation)
        self.description: ChainDescription | None = None
        self.is_stale = True
        self._home = home
        self._lock = threading.Lock()
        self._connection: tuple[HomeConfig, Chain] | None = None
        self._cursor = ""
        self._refresh_start = -1
        try:
            self.refresh()
        except ChainError:
            self.history.extend(RecordLog(home).read_records())
            if not self.history.record_events:
                raise

    def get_state(self) -> LedgerState:
        """Return the state after the last record that was read."""
        return self.history.get_state()

    def get_members(self) -> dict[bytes, int]:
        """Return each current member's number, by the digest of its key."""
        state = self.get_state()
        return {state.members[number].key: number for number in state.council.members}

    def refresh(self) -> None:
        """Read every record that was committed before this call. Concurrent calls share one read."""
        requested_at = time.monotonic_ns()
        # Without a timeout, requests would occupy every server thread while the chain does not respond.
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            self.is_stale = True
            raise ChainError(f"The chain has not answered a read within {_LOCK_TIMEOUT_SECONDS} s.")
        try:
            if self._refresh_start <= requested_at:
                started_at = time.monotonic_ns()
                self._read_chain()
                self._refresh_start = started_at
            self.is_stale = False
        except BaseException:
            self.is_stale = True
            raise
        finally:
            self._lock.release()

    def refresh_unless_stale(self) -> None:
        """Refresh, except during an outage, so that evidence is still served when the chain's host is lost."""
        if not self.is_stale:
            with suppress(FedLedgerError, OSError):
                self.refresh()

    def close(self) -> None:
        """Close the chain connection, unless a read that has not ended is using it."""
        if self._lock.acquire(timeout=1):
            try:
                self._disconnect()
            finally:
                self._lock.release()

    def _read_chain(self) -> None:
        chain = self._connect()
        trusted = TrustedRoots(self._home).get_newest_root()
        try:
            history, cursor = self._read_records(chain)
        except ChainForkError:
            self._cursor = ""
            history, cursor = self._read_records(chain)
        if not history.record_events or (trusted and not history.has_prefix_root(trusted)):
            self._cursor = ""
            raise HistoryRegressionError(
                f"This home has signed or read the history {trusted}, and the chain's history does not extend it. "
                "If an older history was restored on purpose, run `fedledger accept-restore`."
            )
        if history is not self.history:
            code = chain.code_version
            versions = (code.kind, code.deployed, code.current) if code else None
            self.description = ChainDescription(chain.identity, chain.batch_size, chain.enrollment_size, versions)
        self.history = history
        self._cursor = cursor

    def _read_records(self, chain: Chain) -> tuple[ReplicatedHistory, str]:
        """Extend the current history, or build a new one if there is no cursor. Return it and its cursor."""
        cursor = self._cursor
        history = self.history if cursor else ReplicatedHistory(self.federation)
        for page in chain.read(cursor):
            self._cursor = ""  # after an error in this page, the history matches no cursor
            history.extend(page.records)
            cursor = page.cursor
            self._cursor = cursor if history is self.history else ""
        return history, cursor

    def _connect(self) -> Chain:
        config = self._home.read_config()
        if self._connection is None or self._connection[0] != config:
            self._disconnect()
            self._connection = config, connect_chain(self._home, config)
        return self._connection[1]

    def _disconnect(self) -> None:
        if self._connection:
            self._connection[1].close()
        self._connection = None
        self._cursor = ""
