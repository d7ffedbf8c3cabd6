"""The rounds of one strategy run: signs the tasks for a strategy's messages, and verifies and records the replies."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from logging import INFO

from flwr.app import Message, MessageType
from flwr.common import log

from fedledger.federation import Federation
from fedledger.flower import wire
from fedledger.flower.deadline_grid import log_warning
from fedledger.flower.dispatcher import AddressedMessage, TaskDispatcher
from fedledger.flower.node_registry import ClientNode
from fedledger.flower.replies import ReplySource, build_reply
from fedledger.flower.round_config import ClientMessage, encode_round_config
from fedledger.formatting import escape_unprintable
from fl_core.aggregation.custom import Aggregator, WhitelistedUpdate, load_whitelisted_update
from fl_core.aggregation.sample_caps import get_sample_cap
from fl_core.coordinator.round import Round, RoundResult
from fl_core.forensics.stored_round import StoredRound
from fl_core.model.lineage import SourceRound
from fl_core.model.tensors import Weights
from fl_core.screening import Validation
from ledger.errors import DecodeError, FedLedgerError, SignatureError
from ledger.records.encoding import sha256
from ledger.records.messages import Acknowledgement, Evaluation, EvaluationTask, UpdateHeader
from ledger.records.signed import create_signed_message, parse_signed_message

_MAX_REPORTED_CLIENTS = 10


class StrategySession:
    """The ledger state of one run: its open round, its latest evaluation task, and whether any round was committed."""

    def __init__(self, federation: Federation, dispatcher: TaskDispatcher, weighted_by: str) -> None:
        self.federation = federation
        self.dispatcher = dispatcher
        self.round: Round | None = None
        self._weighted_by = weighted_by
        self._policy = federation.policy
        self._round_context = ExitStack()
        self._receipts: dict[int, bytes | FedLedgerError] = {}
        self._header_digests: dict[str, bytes] = {}
        self._evaluated_head = (0, b"")
        self._has_committed = False
        self._last_void_report = ""

    def close(self) -> None:
        """Void the open round, if there is one."""
        self.round = None
        self._receipts = {}
        self._round_context.close()

    def suspend(self) -> None:
        """Leave a round that is waiting for replies open for the next run if it has updates, and void any other."""
        if self.round and self.round.senders:
            self.round.suspend()
        self.close()

    def open_round(self, messages: Sequence[AddressedMessage], base: bytes, sealed: bool) -> list[Message]:
        """Open a round, and return `messages` with its task. `base` is the digest of the model that they hold."""
        self.close()
        config, is_readable = self._encode_config(messages)
        self.round = self._round_context.enter_context(self.federation.open_round(config=config, sealed=sealed))
        self._policy = self.round.policy
        if self.federation.head.model != base.hex():
            self._record_result(self.round.void("the head changed while the round was being configured"))
            self.close()
            return []
        log(INFO, "fedledger: round %d is open, and %d clients are asked to train", self.round.number, len(messages))
        return self.dispatcher.build_task_messages(
            messages,
            [self.round.task] * len(messages),
            self._weighted_by,
            config if is_readable else None,
            self.round.policy.variable_shapes,
        )

    def store_updates(self, replies: Iterable[Message]) -> None:
        """Submit the new updates in `replies` to the open round, if there is one, so that they outlast a crash."""
        if self.round is None:
            return
        envelopes: dict[int, bytes] = {}
        for reply in replies:
            node_id = reply.metadata.src_node_id
            if node_id in self.dispatcher.recipients and node_id not in self._receipts:
                with suppress(FedLedgerError):  # `collect_updates` logs it
                    envelopes[node_id] = wire.unpack_message(reply, wire.TaskReply).signed
        if envelopes:
            self._receipts.update(zip(envelopes, self.round.submit_all(envelopes.values()), strict=True))

    def collect_updates(self, replies: Iterable[Message]) -> dict[str, ReplySource]:
        """Submit the updates in `replies` to the open round, and return the source of each stored one by client."""
        assert self.round
        replies = list(replies)
        self.store_updates(replies)
        received = list(self.dispatcher.unpack_replies(replies))
        digests_by_key: dict[bytes, bytes] = {}
        for node, _ in received:
            receipt = self._receipts[node.node_id]
            if isinstance(receipt, FedLedgerError):
                self.dispatcher.record_error(node.client.name, receipt)
            else:
                self.dispatcher.queue_receipt(node.client.name, receipt)
                acknowledged = parse_signed_message(receipt, Acknowledgement).body.updates
                digests_by_key |= {item.client: item.update for item in acknowledged}
        stored = [(node, task_reply) for node, task_reply in received if node.client.key in digests_by_key]
        self._header_digests = {node.client.name: digests_by_key[node.client.key] for node, _ in stored}
        sources = {node.client.name: _get_source(node, task_reply) for node, task_reply in stored}
        # An update counts by its signature, so a client may have one although its own node delivered none.
        return dict.fromkeys(self.round.senders, ReplySource(0, "metrics", "arrays")) | sources

    def close_round(
        self, validation: Validation | None, min_updates: int, aggregator: Aggregator | None
    ) -> RoundResult:
        """Close the open round, and log its result."""
        assert self.round
        round_ = self.round
        self.round = None
        result = round_.close(validation, min_updates=min_updates, aggregator=aggregator)
        self.close()
        self._record_result(result)
        return result

    def build_accepted_replies(self, result: RoundResult, sources: dict[str, ReplySource]) -> list[Message]:
        """Return the replies of the clients that `result` accepts, without their models."""
        evidence = self.federation.ledger.evidence
        accepted = set(result.accepted)
        return [
            self._build_reply(
                node,
                sources[name],
                MessageType.TRAIN,
                parse_signed_message(evidence.get(self._header_digests[name]), UpdateHeader).body,
            )
            for node in self.dispatcher.recipients.values()
            if (name := node.client.name) in accepted and name in self._header_digests
        ]

    def load_whitelist(self, result: RoundResult) -> tuple[Weights, list[WhitelistedUpdate]]:
        """Read the base model and the whitelisted updates of the committed round `result` from the evidence."""
        ledger = self.federation.ledger
        with ledger.open_view() as view:
            stored = StoredRound(view.state, ledger.evidence, view.records.get_decisions, SourceRound(result.number))
        decoder = stored.read_base()
        base = {name: decoder.weights[name] for name in result.model}
        entries = [entry for entry, decision in stored.decided_entries if decision.weight]
        return base, [
            load_whitelisted_update(base, name, stored.read_update_header(entry), contribution)
            for name, entry, contribution in zip(
                result.accepted, entries, stored.build_whitelist(decoder).values(), strict=True
            )
        ]

    def check_any_committed(self) -> None:
        """Raise FedLedgerError if the run had rounds and all of them are void."""
        if self._last_void_report and not self._has_committed:
            raise FedLedgerError(f"No round of this run was committed. {self._last_void_report}")

    def build_evaluate_messages(self, messages: Sequence[AddressedMessage], model: bytes) -> list[Message]:
        """Return `messages`, each with a signed task to evaluate the model whose digest is `model`."""
        ledger = self.federation.ledger
        with ledger.open_view() as view:
            latest = view.state.progress.latest
        self._evaluated_head = (latest, model)
        key = self.federation.actor.get_signing_key()

        @cache
        def sign_task(config: bytes) -> bytes:
            return bytes(create_signed_message(EvaluationTask(latest, model, sha256(config)), ledger.federation, key))

        tasks = [sign_task(self._encode_message_config(message)) for _, message in messages]
        return self.dispatcher.build_task_messages(messages, tasks, self._weighted_by)

    def collect_evaluations(self, replies: Iterable[Message]) -> list[Message]:
        """Return the valid evaluations from clients that are neither blocked nor quarantined."""
        with self.federation.ledger.open_view() as view:
            view.state.key_owners.prefetch(node.client.key for node in self.dispatcher.recipients.values())
            indices = [view.state.key_owners[node.client.key].number for node in self.dispatcher.recipients.values()]
            clients = view.state.clients.get_many(indices)
        eligible_keys = {client.key for client in clients if client.effective_status in ("active", "suspicious")}
        evaluations = []
        for node, task_reply in self.dispatcher.unpack_replies(replies):
            try:
                evaluation = self._verify_evaluation(node, task_reply)
            except FedLedgerError as error:
                log_warning(node.client.name, error)
                continue
            if node.client.key in eligible_keys:
                evaluations.append(evaluation)
        return evaluations

    def _encode_config(self, messages: Sequence[AddressedMessage]) -> tuple[bytes, bool]:
        """Return the round's config, and whether it is the JSON form. A site on release 0.1.0 checks only the other."""
        if outdated := [node.client.name for node, _ in messages if not node.reads_round_config]:
            configs = {self._encode_message_config(message) for _, message in messages}
            if len(configs) == 1:
                return configs.pop(), False
            log_warning(", ".join(outdated), "Per-client config needs a later fedledger on the site.")
        by_client = {node.client.name: ClientMessage(node.client.key, message) for node, message in messages}
        return encode_round_config(by_client, self._weighted_by), True

    def _encode_message_config(self, message: Message) -> bytes:
        return wire.encode_task_config(message.metadata.message_type, message.content, self._weighted_by)

    def _record_result(self, result: RoundResult) -> None:
        if result.void:
            log_warning(f"round {result.number} is void", result.void)
            reasons = [f"{name}: {reason}" for name, reason in (result.rejected | self.dispatcher.errors).items()]
            heading = f"The last, round {result.number}, is void: {result.void}."
            self._last_void_report = "\n  ".join(map(escape_unprintable, [heading, *reasons[:_MAX_REPORTED_CLIENTS]]))
        else:
            self._has_committed = True
            log(INFO, "fedledger: round %d is committed with %d updates", result.number, len(result.accepted))
        for name, reason in result.rejected.items():
            log_warning(f"{name} is rejected", reason)
        for name, cap in result.capped.items():
            log_warning(f"{name} is capped", f"Only {cap} of its samples count. `fedledger client cap` changes that.")

    def _verify_evaluation(self, node: ClientNode, task_reply: wire.TaskReply) -> Message:
        ledger = self.federation.ledger
        signed = parse_signed_message(task_reply.signed, Evaluation)
        evaluation = signed.body
        if not signed.is_signed_by(ledger.evidence.get(node.client.key)):
            raise SignatureError("Its evaluation is not signed with its key.")
        if (signed.header.federation, evaluation.round, evaluation.model) != (ledger.federation, *self._evaluated_head):
            raise SignatureError("Its evaluation is for another federation, round or model.")
        if evaluation.samples < 1:
            raise DecodeError("Its evaluation has a sample count below 1.")
        return self._build_reply(node, _get_source(node, task_reply), MessageType.EVALUATE, evaluation)

    def _build_reply(
        self, node: ClientNode, source: ReplySource, message_type: str, signed: UpdateHeader | Evaluation
    ) -> Message:
        samples = min(signed.samples, get_sample_cap(self._policy, node.client))
        return build_reply(source, message_type, self._weighted_by, samples, signed.metrics)


def _get_source(node: ClientNode, task_reply: wire.TaskReply) -> ReplySource:
    return ReplySource(node.node_id, task_reply.metrics_name, task_reply.arrays_name)
