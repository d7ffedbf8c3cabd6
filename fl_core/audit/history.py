"""A history replayed from the genesis by the ledger's rules, and the per-round data that the replay collects."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

from fl_core.policy import Policy
from ledger.chains.base import CommittedRecord
from ledger.errors import DecodeError, FedLedgerError, UnsupportedVersionError
from ledger.index.prune_orders import PruneOrder, build_prune_order
from ledger.records.commands import Batch, Commit, OpenRound, VoidRound
from ledger.records.encoding import ByteReader
from ledger.records.messages import UpdateHeader
from ledger.records.parts import BatchEntry, Checkpoint, Decision, HistoryRoot, OnChainPolicy, UpdateValidity
from ledger.records.screening_report import ScreeningEntry, ScreeningReport
from ledger.records.signed import Record
from ledger.rules.context import EventKind, RuleContext
from ledger.rules.replay import RecordReplayer
from ledger.rules.state import ClientState, LedgerState


class ReplayStep(NamedTuple):
    """Hold one applied record. `before` keeps the state that the rules read for it, whatever is applied later."""

    number: int
    record: Record
    context: RuleContext
    before: LedgerState

    def find_event_rounds(self, *kinds: EventKind) -> list[int]:
        """Return the round numbers of this record's events of the given `kinds`."""
        return [event.round for event in self.context.events if event.kind in kinds and event.round is not None]


class ReplayedHistory:
    """Hold the replayed records, the resulting state, and the root of every prefix. No signature is checked."""

    def __init__(self) -> None:
        self.committed_records: list[CommittedRecord] = []
        self.record_numbers: dict[bytes, int] = {}
        """Each record's number, by its id."""
        self.prune_orders: list[PruneOrder] = []
        self._replay = RecordReplayer()
        self._roots = [self._replay.frontier.compute_root()]
        self._round_record_numbers: dict[int, list[int]] = defaultdict(list)

    @classmethod
    def from_records(cls, records: Iterable[CommittedRecord]) -> Self:
        """Replay `records`, which start at the genesis."""
        history = cls()
        for committed in records:
            history.add_record(committed)
        return history

    def add_record(self, committed: CommittedRecord) -> ReplayStep:
        """Apply the next record. Raise `FedLedgerError` if the rules reject it."""
        number = len(self.committed_records)
        record, context = self._replay.apply_committed(committed)
        self.committed_records.append(committed)
        self.record_numbers[context.record] = number
        self._roots.append(self._replay.frontier.compute_root())
        if isinstance(record.body, OpenRound | Batch | Commit | VoidRound):
            self._round_record_numbers[record.body.round].append(number)
        elif order := build_prune_order(record, context.state):
            self.prune_orders.append(order)
        return ReplayStep(number, record, context, context.state.get_previous_state())

    def get_state(self) -> LedgerState:
        """Return the state after the last record."""
        return self._replay.get_state()

    @property
    def root(self) -> HistoryRoot:
        """Return the root of all records."""
        return self._roots[-1]

    def has_prefix_root(self, root: HistoryRoot) -> bool:
        """Return whether `root` is the root of a prefix of this history."""
        return root.count < len(self._roots) and self._roots[root.count] == root

    def get_record(self, number: int) -> Record:
        """Parse the record at index `number`."""
        return Record.parse(self.committed_records[number].record)

    def get_round_records(self, round_: int) -> dict[int, Record]:
        """Return the records that the coordinator signed for a round, by record number."""
        return {number: self.get_record(number) for number in self._round_record_numbers.get(round_, ())}

    def get_decisions(self, round_: int) -> list[tuple[BatchEntry, Decision]]:
        """Return each entry of a round with the contract's decision on it."""
        decided_entries = []
        for number, record in self.get_round_records(round_).items():
            if isinstance(record.body, Batch):
                decisions = ByteReader(self.committed_records[number].decisions)
                decided_entries += [(entry, decisions.read(Decision)) for entry in record.body.entries]
        return decided_entries


@dataclass(slots=True)
class RecordedEntry:
    """Hold one batch entry. The checks set `update` if it is authentic, and `note` if its screening report decodes."""

    record: int
    state: LedgerState
    entry: BatchEntry
    decision: Decision
    client: ClientState
    at_opening: ClientState
    update: UpdateHeader | None = None
    note: ScreeningEntry | None = None


@dataclass
class RecordedRound:
    """Collect a round's batches, and the changes to clients while it is open."""

    number: int
    terms: OnChainPolicy
    parent_round: int
    parent: Checkpoint
    batches: list[tuple[int, Batch, list[RecordedEntry]]] = field(default_factory=list)
    notes: ScreeningReport | None = None
    """The screening report of the first batch, once it is decoded."""
    blocked_while_open: set[int] = field(default_factory=set)
    _clients_at_opening: dict[int, ClientState] = field(default_factory=dict)

    @property
    def rows(self) -> list[RecordedEntry]:
        """Return the entries of all batches, in order."""
        return [row for _, _, rows in self.batches for row in rows]

    @property
    def usable_rows(self) -> list[RecordedEntry]:
        """Return the entries whose update is recorded as usable."""
        return [row for row in self.rows if row.entry.intake == UpdateValidity.USABLE]

    def observe_step(self, step: ReplayStep) -> None:
        """Process a record that was committed while the round was open."""
        if isinstance(batch := step.record.body, Batch):
            rows = []
            for entry, decision in zip(batch.entries, step.context.decisions, strict=True):
                client = step.before.clients[entry.client]
                at_opening = self._clients_at_opening.get(entry.client, client)
                rows.append(RecordedEntry(step.number, step.before, entry, decision, client, at_opening))
            self.batches.append((step.number, batch, rows))
            return
        clients = step.context.state.clients
        for number in clients.list_written_numbers():
            if previous := step.before.clients.get(number):
                self._clients_at_opening.setdefault(number, previous)
            if clients[number].is_blocked:
                self.blocked_while_open.add(number)


@lru_cache(maxsize=16)
def decode_policy(on_chain_policy: OnChainPolicy) -> Policy:
    """Decode an on-chain policy. Raise `UnsupportedVersionError` for an unknown version, `DecodeError` if invalid."""
    try:
        return Policy.from_on_chain(on_chain_policy)
    except UnsupportedVersionError:
        raise
    except FedLedgerError as error:
        raise DecodeError(str(error)) from error
