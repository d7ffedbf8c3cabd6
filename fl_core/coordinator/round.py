"""The coordinator's round: open, receive updates, screen, record, aggregate the contract's whitelist, commit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import TracebackType
from typing import Literal, Self

import msgspec

from fl_core.aggregation.custom import AggregationFunction, Aggregator, check_aggregator
from fl_core.aggregation.errors import AggregationError
from fl_core.aggregation.sample_caps import compute_aggregation_weight, get_sample_cap, is_sample_cap_binding
from fl_core.aggregation.variable_shapes import create_decoder
from fl_core.coordinator.aggregate import Aggregate, compute_custom_aggregate, compute_rule_aggregate
from fl_core.coordinator.batches import build_batches, skip_recorded_batches
from fl_core.coordinator.journal import RoundJournal
from fl_core.coordinator.opening import acquire_round_lock, find_open_journal, open_next_round
from fl_core.coordinator.receiver import UpdateReceiver
from fl_core.coordinator.scoring import ReceivedUpdate, ScoredRound, build_contribution, score_round
from fl_core.coordinator.telemetry_holds import build_hold_signals
from fl_core.model import checkpoints
from fl_core.model.model_storage import read_model_bytes, store_model
from fl_core.model.snapshot import ModelSnapshot
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from fl_core.screening import Baseline, Signal, Validation
from ledger.crypto.keys import SigningKey
from ledger.crypto.merkle import compute_merkle_root
from ledger.errors import DecodeError, FedLedgerError, MissingEvidenceError, RuleViolationError
from ledger.index.signal_history import SignalHistory
from ledger.ledger import Ledger
from ledger.records.commands import Batch, Command, Commit, VoidRound
from ledger.records.parts import Checkpoint
from ledger.records.screening_report import ScreeningReport
from ledger.rules.rounds import get_open_round
from ledger.rules.state import RoundPhase

_MAX_REASON_LENGTH = 400


@dataclass(frozen=True)
class RoundResult:
    """The result of a round. `model` is the head after it, and `void` is the reason if the round is void.

    `capped` has the sample cap of each accepted client that claimed more samples than its cap.
    """

    number: int
    model: Weights
    accepted: list[str]
    rejected: dict[str, str]
    void: str | None = None
    capped: dict[str, int] = field(default_factory=dict)


class Round:
    """An open round. Leaving its `with` block without calling `close` voids it, as does opening the next round."""

    def __init__(
        self,
        ledger: Ledger,
        key: SigningKey,
        *,
        config: bytes = b"",
        sealed: bool = False,
        journal: RoundJournal | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """Open the next round, or continue the round of `journal`, whose task `key` signed.

        `on_end` is called once the round is committed or void.
        """
        self.load_default_validation: Callable[[], Validation | None] = lambda: None
        """Returns the validation set that `close` uses if it is given none."""
        self._on_end = on_end
        self._ledger = ledger
        self._key = key
        self._finished = False
        self._report_version: Literal[1, 2] = 1
        self._round_lock = acquire_round_lock(ledger.home)
        try:
            self._journal = journal or open_next_round(ledger, key, self._send_command, config, sealed)
            self._load_round()
        except BaseException:
            self._round_lock.release(force=True)
            raise

    @classmethod
    def resume(cls, ledger: Ledger, on_end: Callable[[], None] | None = None) -> Self | None:
        """Return the round that the home of `ledger` left open, or None if there is none."""
        with ExitStack() as cleanup:
            cleanup.callback(acquire_round_lock(ledger.home).release)
            if (journal := find_open_journal(ledger)) is None:
                return None
            cleanup.callback(journal.close, delete=False)
            key = ledger.home.keys.get(journal.opening.parse_task().header.signer)
            round_ = cls(ledger, key, journal=journal, on_end=on_end)
            cleanup.pop_all()
            return round_

    @property
    def model(self) -> Weights:
        """A new copy of the model to train from. It remains a valid `base` after it is trained in place."""
        return self._snapshot.copy_weights()

    @cached_property
    def _snapshot(self) -> ModelSnapshot:
        return ModelSnapshot(self._decoder, self._parent.model, list(self._baseline.weights))

    @property
    def senders(self) -> list[str]:
        """The names of the clients whose update has been received."""
        return [self._clients[index].name for index in self._receiver.list_senders()]

    def submit(self, envelope: bytes) -> bytes:
        """Store one envelope durably, and return the signed acknowledgement.

        Raises FedLedgerError if `envelope` is not authentic, is for another round or is its client's second update.
        """
        return self._receiver.submit(envelope)

    def submit_all(self, envelopes: Iterable[bytes]) -> list[bytes | FedLedgerError]:
        """Submit `envelopes` in parallel, and return for each its acknowledgement or the error that rejected it."""
        return self._receiver.submit_all(envelopes)

    def close(
        self,
        validation: Validation | None = None,
        *,
        signals: Sequence[Signal] = (),
        min_updates: int = 0,
        aggregator: Aggregator | AggregationFunction | None = None,
    ) -> RoundResult:
        """Screen and record the received updates, then aggregate and commit the whitelisted ones.

        With fewer than `min_updates` updates the round is void. They are still recorded, because their senders have
        spent privacy budget. If screening raises, nothing is recorded, and `close` can be called again.
        `aggregator` computes the model if the policy's rule is `custom`. If it raises, the round is void.
        """
        self._require_unfinished()
        if validation is not None and not isinstance(validation, Validation):
            raise FedLedgerError(f"validation must be a Validation(predict, labels), got {type(validation).__name__}.")
        if aggregator is not None and not isinstance(aggregator, Aggregator):
            aggregator = Aggregator(aggregator)
        check_aggregator(self.policy, aggregator)
        validation = validation or self.load_default_validation()
        received = self._receiver.close()
        batches = self._build_unrecorded_batches(received, validation, signals)
        with self:
            try:
                for batch, report in batches:
                    self._send_command(batch, [report])
                if len(received) < min_updates:
                    self._void_if_open(f"only {len(received)} of the {min_updates} updates needed arrived")
                    return self._build_result()
                return self._commit_aggregate(received, validation, aggregator)
            except RuleViolationError:
                # A concurrent ban, rollback or coordinator change may have voided the round.
                if self._is_open():
                    raise
                return self._build_result()

    def void(self, reason: str) -> RoundResult:
        """End the round with no change to the model or to any reputation."""
        self._require_unfinished()
        with self:
            self._void_if_open(reason)
            return self._build_result()

    def suspend(self) -> None:
        """Stop using this object, and leave the round open for `Federation.resume_round` in any process."""
        self._require_unfinished()
        self._receiver.close()
        self._release(is_resumable=True)

    def __enter__(self) -> Round:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._finished:
            return
        is_resumable = True  # if the disk or the chain has failed, the round stays open
        try:
            with suppress(FedLedgerError, OSError):
                self._void_if_open("the coordinator stopped before the round closed")
                is_resumable = False
        finally:
            self._release(is_resumable)
        if self._on_end and not (is_resumable or error_type):
            self._on_end()

    def _release(self, is_resumable: bool) -> None:
        self._finished = True
        self._receiver.release()
        with suppress(OSError):  # the next round deletes the journal
            self._journal.close(delete=not is_resumable)
        with suppress(FedLedgerError, OSError), self._ledger.open_view() as view:
            if view.state.progress.latest > self.number and get_open_round(view.state):
                return  # a later round of this process now owns the lock
        self._round_lock.release(force=True)

    def _load_round(self) -> None:
        evidence = self._ledger.evidence
        opening = self._journal.opening
        self.number = opening.parse_task().body.round
        self.task = opening.task
        self.config = opening.config
        self._clients = opening.clients
        with self._ledger.open_view() as view:
            round_ = view.state.rounds[self.number]
            self._parent = checkpoints.get_checkpoint(view.state, round_.parent)
            self._recorded_batches = [batch for batch, _ in view.records.get_batches(self.number)]
        self.policy = Policy.from_on_chain(round_.terms)
        self._parent_round = round_.parent
        self._decoder = create_decoder(self.policy, read_model_bytes(evidence, self._parent))
        ordered_weights = checkpoints.restore_tensor_order(evidence, self._parent, self._decoder.weights)
        self._baseline = Baseline(ordered_weights, self._parent.model)
        baseline = self._baseline if self.policy.screening else None
        self._receiver = UpdateReceiver(self._journal, self._key, self._decoder, evidence, baseline)
        if self._recorded_batches:  # their scores depend on the set of updates
            self._receiver.close()

    def _score_updates(
        self, received: Sequence[ReceivedUpdate], validation: Validation | None, signals: Sequence[Signal]
    ) -> ScoredRound:
        senders = [item.client for item in received]
        with self._ledger.open_view() as view:
            current_clients = view.state.clients.get_many(senders)
            signals = [*signals, *build_hold_signals(view, senders)]
            usable = [
                item.client
                for item, client in zip(received, current_clients, strict=True)
                if item.summary is not None and not client.is_blocked and not self._clients[item.client].is_blocked
            ]
            previous = self._read_previous_signals(view.records.signal_history, usable)
        clients = {index: self._clients[index] for index in senders}
        # Blocking a client applies immediately. Unblocking applies from the next round.
        blocked = {
            index: client.effective_status
            for index, client in [*clients.items(), *zip(senders, current_clients, strict=True)]
            if client.is_blocked
        }
        try:
            return score_round(received, clients, blocked, previous, self._baseline, self.policy, validation, signals)
        except OverflowError as error:
            if not previous:
                raise
            raise FedLedgerError(
                f"Screening overflowed ({error}). An earlier round's stored signals may be forged: run "
                "`fedledger audit verify`, and repudiate the round that it names."
            ) from error

    def _read_previous_signals(self, history: SignalHistory, clients: Sequence[int]) -> dict[int, Mapping[str, int]]:
        invalidated = history.find_invalidated(clients)
        # Version 1 wherever the two are equivalent, because members who run an earlier release read only that.
        self._report_version = 2 if invalidated else 1
        valid = [client for client in clients if client not in invalidated]
        try:
            return history.read_signals(self._ledger.evidence, valid, self.policy.screening_version)
        except (DecodeError, MissingEvidenceError) as error:
            raise type(error)(f"{error} If that is not possible, run `fedledger repudiate` on that round.") from error

    def _build_unrecorded_batches(
        self, received: Sequence[ReceivedUpdate], validation: Validation | None, signals: Sequence[Signal]
    ) -> list[tuple[Batch, bytes]]:
        recorded = [entry.update for batch in self._recorded_batches for entry in batch.entries]
        if recorded and recorded == [item.digest for item in received]:
            return []
        scored = self._score_updates(received, validation, signals)
        report = ScreeningReport(
            self._report_version,
            scored.signals,
            validation.digest.hex() if validation else None,
            tuple(scored.notes),
            self._ledger.evidence.put(scored.logits).hex() if scored.logits else None,
            self.config,
        )
        batches = build_batches(self.number, scored.entries, report, self._ledger.chain.batch_size)
        return skip_recorded_batches(batches, self._recorded_batches)

    def _commit_aggregate(
        self, received: Sequence[ReceivedUpdate], validation: Validation | None, aggregator: Aggregator | None
    ) -> RoundResult:
        ledger = self._ledger
        updates = {item.client: item for item in received}
        with ledger.open_view() as view:
            decisions = view.records.get_decisions(self.number)
        whitelist = {
            entry.client: build_contribution(
                updates[entry.client].load,
                entry,
                compute_aggregation_weight(self.policy, self._clients[entry.client], entry, decision),
                self.policy,
            )
            for entry, decision in decisions
            if decision.weight
        }
        if not whitelist:
            self._void_if_open("no usable update")
            return self._build_result()
        base = checkpoints.restore_tensor_order(ledger.evidence, self._parent, self._decoder.weights)
        try:
            if aggregator:
                inputs = [(self._clients[index].name, updates[index].update, item) for index, item in whitelist.items()]
                aggregate = compute_custom_aggregate(self.policy, aggregator, base, inputs)
            else:
                state = checkpoints.load_attachment(ledger.evidence, self._parent, checkpoints.OPTIMIZER_ATTACHMENT)
                aggregate = compute_rule_aggregate(self.policy, base, list(whitelist.values()), state)
        except AggregationError as error:
            self._void_if_open(str(error)[:_MAX_REASON_LENGTH])
            return self._build_result()
        checkpoint = self._store_checkpoint(aggregate, validation)
        updates_root = compute_merkle_root(
            checkpoints.encode_update_leaf(entry, decision) for entry, decision in decisions
        )
        ledger.evidence.flush()
        with ledger.open_view() as view:
            whitelist_digest = view.state.rounds[self.number].whitelist
            self._send_command(Commit(self.number, whitelist_digest, updates_root, view.history, checkpoint))
        accepted = [(self._clients[entry.client], entry) for entry, decision in decisions if decision.weight]
        capped = {
            client.name: get_sample_cap(self.policy, client)
            for client, entry in accepted
            if is_sample_cap_binding(self.policy, client, entry)
        }
        return replace(self._build_result(aggregate.model, list(whitelist)), capped=capped)

    def _store_checkpoint(self, aggregate: Aggregate, validation: Validation | None) -> Checkpoint:
        evidence = self._ledger.evidence
        model = aggregate.model
        attachments = {name: evidence.put(data) for name, data in aggregate.attachments.items()}
        as_delta = self.policy.rule_version >= 3
        digest, model_attachments = store_model(evidence, self._parent, self._decoder.weights, model, as_delta)
        attachments |= model_attachments
        if validation:
            attachments[checkpoints.QUALITY_ATTACHMENT] = evidence.put(msgspec.json.encode(validation.quality(model)))
        return checkpoints.build_child_checkpoint(self._parent_round, self._parent, aggregate.rule, digest, attachments)

    def _build_result(self, model: Weights | None = None, accepted: Sequence[int] = ()) -> RoundResult:
        with self._ledger.open_view() as view:
            events = view.audit_log.query_events(round=self.number, kinds=("reject", "void"))
            head = checkpoints.get_checkpoint(view.state)
        rejected = {self._clients[event.client].name: event.detail for event in events if event.client is not None}
        if model is not None:
            return RoundResult(self.number, model, [self._clients[index].name for index in accepted], rejected)
        reason = next(event.detail for event in events if event.kind == "void")
        rejected = dict.fromkeys(self.senders, f"the round is void: {reason}") | rejected
        return RoundResult(self.number, checkpoints.load_model(self._ledger.evidence, head), [], rejected, reason)

    def _is_open(self) -> bool:
        with self._ledger.open_view() as view:
            return view.state.rounds[self.number].phase == RoundPhase.OPEN

    def _void_if_open(self, reason: str) -> None:
        with self._ledger.open_view() as view:
            if view.state.rounds[self.number].phase == RoundPhase.OPEN:
                self._send_command(VoidRound(self.number, reason))

    def _send_command(self, command: Command, blobs: Sequence[bytes] = ()) -> None:
        """Sign `command` with the coordinator's current key, which may have been rotated since the round opened."""
        keys = self._ledger.home.keys
        with self._ledger.open_view() as view:
            current_key = view.state.members[view.state.key_owners[self._key.digest].number].key
            self._ledger.send(command, keys.get(current_key) if current_key in keys else self._key, blobs=blobs)

    def _require_unfinished(self) -> None:
        if self._finished:
            raise FedLedgerError(f"Round {self.number} is already closed. Open the next one.")
