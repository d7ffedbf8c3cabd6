"""Verified lookups of records. Their digests and positions are tables of the authenticated state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ledger.chains.base import CommittedRecord
from ledger.index.prune_orders import PruneOrder, build_prune_order
from ledger.index.relocations import Relocation, build_relocation
from ledger.index.signal_history import SignalHistory
from ledger.records.commands import Assess, Batch, Commit, Enroll, Genesis, Propose, Publish
from ledger.records.encoding import ByteReader, encode, sha256
from ledger.records.parts import BatchEntry, Decision
from ledger.records.signed import Record
from ledger.rules.context import RuleContext
from ledger.rules.state import LedgerState, StateTable

_LISTED_COMMANDS = (Genesis, Enroll, Propose, Publish, Assess)
_COUNTED_EVENTS = ("prune", "dispute", "repudiate", "recovery")

# Given record numbers and their expected digests, returns those records in the same order.
type RecordLoader = Callable[[dict[int, bytes]], list[CommittedRecord]]


class RecordRow(NamedTuple):
    """A record, its index in the history, and the number of the member who signed it."""

    number: int
    actor: int
    record: Record


def hash_record(committed: CommittedRecord) -> bytes:
    """Return the digest that covers a record and the contract's decisions on it."""
    return sha256(encode(committed, tuple[bytes, ...]))


class VerifiedRecords:
    """Run the queries that decisions depend on. `IndexReader` runs those whose results are only displayed."""

    def __init__(self, state: LedgerState, record_count: int, load_records: RecordLoader) -> None:
        self._state = state
        self._record_count = record_count
        self._load_records = load_records
        self._digests_and_actors = StateTable[int, tuple[bytes, int]](state, "record-digest", tuple[bytes, int])
        self._batch_numbers = StateTable[int, tuple[int, ...]](state, "round-batches", tuple[int, ...])
        self._counts = StateTable[str, int](state, "count", int)
        self._assessed_zero = StateTable[int, bool](state, "assessed-zero", bool)
        self._prune_orders = StateTable[int, PruneOrder](state, "prune-order", PruneOrder)
        self._relocations = StateTable[int, Relocation](state, "relocation", Relocation)
        self.signal_history = SignalHistory(state)

    @property
    def prune_count(self) -> int:
        """Return the number of rounds that votes have pruned."""
        return self._counts.get("prune") or 0

    @property
    def prune_orders(self) -> list[PruneOrder]:
        """Return the executed withdrawals and retention rules, oldest first."""
        return self._prune_orders.get_many(range(self._counts.get("prune-order") or 0))

    @property
    def relocations(self) -> list[Relocation]:
        """Return the executed changes of the evidence store, oldest first."""
        return self._relocations.get_many(range(self._counts.get("relocation") or 0))

    @property
    def has_recoveries(self) -> bool:
        """Return whether a proposal has adopted a checkpoint."""
        return bool(self._counts.get("recovery"))

    @property
    def has_disputes_or_repudiations(self) -> bool:
        """Return whether any round has been disputed or repudiated."""
        return bool(self._counts.get("dispute") or self._counts.get("repudiate"))

    def get_all(self) -> list[RecordRow]:
        """Return the whole history."""
        return self._get_rows(range(self._record_count))

    def get_by_command(self, command_type: type) -> list[RecordRow]:
        """Return the records of one of `_LISTED_COMMANDS`, oldest first."""
        return self._get_rows([number for number, _ in self._list_records(command_type)])

    def get_ids(self, command_type: type) -> list[bytes]:
        """Return the ids of the records of one of `_LISTED_COMMANDS`, oldest first."""
        return [record_id for _, record_id in self._list_records(command_type)]

    def get_batches(self, round_number: int) -> list[tuple[Batch, list[Decision]]]:
        """Return a round's batches, each with the contract's decisions."""
        batches = []
        for committed in self._load_by_number(self._batch_numbers.get(round_number) or ()):
            batch = Record.parse(committed.record).body
            assert isinstance(batch, Batch)
            decisions = ByteReader(committed.decisions)
            batches.append((batch, [decisions.read(Decision) for _ in batch.entries]))
        return batches

    def get_decisions(self, round_number: int) -> list[tuple[BatchEntry, Decision]]:
        """Return a round's entries with the contract's decisions, in enrollment order."""
        batches = self.get_batches(round_number)
        return [pair for batch, decisions in batches for pair in zip(batch.entries, decisions, strict=True)]

    def get_whitelist(self, round_number: int) -> set[int]:
        """Return the clients whose update has a nonzero weight in a round."""
        return {entry.client for entry, decision in self.get_decisions(round_number) if decision.weight}

    def find_assessed_zero(self, clients: Sequence[int]) -> list[int]:
        """Return the clients whose telemetry scored 0, with no vote or better score from the coordinator since."""
        self._assessed_zero.prefetch(clients)
        return [client for client in clients if self._assessed_zero.get(client)]

    def add_record(self, number: int, committed: CommittedRecord, record: Record, context: RuleContext) -> None:
        """Register the record `number`, which the rules have applied. The caller stores the state's changes."""
        command = record.body
        self._digests_and_actors[number] = (hash_record(committed), context.actor)
        if isinstance(command, _LISTED_COMMANDS):
            self._get_list(type(command))[self._increment_count(type(command).__name__)] = (number, context.record)
        if isinstance(command, Batch):
            self._batch_numbers[command.round] = (*(self._batch_numbers.get(command.round) or ()), number)
        elif isinstance(command, Commit):
            batches = [batch for batch, _ in self.get_batches(command.round)]
            self.signal_history.add_round(context.state.rounds[command.round].terms, batches)
        elif isinstance(command, Assess):
            self._add_assessments(command, context)
        elif order := build_prune_order(record, context.state):
            self._prune_orders[self._increment_count("prune-order")] = order
        elif relocation := build_relocation(record, context.state):
            self._relocations[self._increment_count("relocation")] = relocation
        self.signal_history.add_repudiations(context)
        for event in context.events:
            if event.kind in _COUNTED_EVENTS:
                self._increment_count(event.kind)
            elif event.kind in ("reinstate", "restore") and event.client is not None:
                self._assessed_zero[event.client] = False

    def _add_assessments(self, command: Assess, context: RuleContext) -> None:
        for assessment in command.assessments:
            # A sponsor can report its own client, and cannot clear it.
            if assessment.score == 0 or context.actor == context.state.council.coordinator:
                self._assessed_zero[assessment.client] = assessment.score == 0

    def _increment_count(self, name: str) -> int:
        """Return the count before the increment."""
        count = self._counts.get(name) or 0
        self._counts[name] = count + 1
        return count

    def _get_list(self, command_type: type) -> StateTable[int, tuple[int, bytes]]:
        assert command_type in _LISTED_COMMANDS
        return StateTable(self._state, f"list-{command_type.__name__}", tuple[int, bytes])

    def _list_records(self, command_type: type) -> list[tuple[int, bytes]]:
        return self._get_list(command_type).get_many(range(self._counts.get(command_type.__name__) or 0))

    def _load_by_number(self, numbers: Sequence[int]) -> list[CommittedRecord]:
        stored = self._digests_and_actors.get_many(numbers)
        return self._load_records({number: digest for number, (digest, _) in zip(numbers, stored, strict=True)})

    def _get_rows(self, numbers: Sequence[int]) -> list[RecordRow]:
        return [
            RecordRow(number, self._digests_and_actors[number][1], Record.parse(committed.record))
            for number, committed in zip(numbers, self._load_by_number(numbers), strict=True)
        ]
