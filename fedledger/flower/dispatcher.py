"""Builds the messages to the sites, attaching each site's pending receipts and any change of coordinator."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flwr.app import Message, RecordDict

from fedledger.federation import Federation
from fedledger.flower import wire
from fedledger.flower.deadline_grid import log_warning
from fedledger.flower.node_registry import ClientNode, NodeRegistry
from fl_core.client.coordinator_history import CoordinatorHistory
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger


class AddressedMessage(NamedTuple):
    """A strategy's message, and the authenticated node that it is for."""

    node: ClientNode
    message: Message


class TaskDispatcher:
    """Build messages and match their replies. `recipients` maps node ids to the clients of the latest messages."""

    def __init__(
        self, federation: Federation, registry: NodeRegistry, simulation: wire.SimulationConfig | None
    ) -> None:
        self._federation = federation
        self._registry = registry
        self._simulation = simulation
        self._pending_receipts: dict[str, list[bytes]] = {}
        self._histories: dict[bytes, wire.CoordinatorHistory] = {}
        self._coordinator_digest = b""
        self.recipients: dict[int, ClientNode] = {}
        self.errors: dict[str, str] = {}

    def queue_receipt(self, name: str, receipt: bytes) -> None:
        """Attach `receipt` to the messages to client `name` until it replies to a task."""
        self._pending_receipts.setdefault(name, []).append(receipt)

    def record_error(self, name: str, error: object) -> None:
        """Log why client `name` has no valid reply to the latest messages, and keep the reason in `errors`."""
        self.errors[name] = str(error)
        log_warning(name, error)

    def build_task_messages(
        self,
        messages: Sequence[AddressedMessage],
        tasks: Sequence[bytes],
        weighted_by: str,
        config: bytes | None = None,
        variable_shapes: bool = False,
    ) -> list[Message]:
        """Return a copy of each of the strategy's `messages` with its signed task. See `wire.TaskRequest`."""
        self._set_recipients([node for node, _ in messages])
        task_messages = []
        for (node, message), task in zip(messages, tasks, strict=True):
            delivery = self._build_delivery(node)
            request = wire.TaskRequest(task, node.client.key, weighted_by, delivery, config, variable_shapes)
            content = RecordDict({**message.content, wire.RECORD_KEY: wire.pack_message(request)})
            metadata = message.metadata
            task_messages.append(Message(content, node.node_id, metadata.message_type, group_id=metadata.group_id))
        return task_messages

    def build_receipt_messages(self, message_type: str) -> list[Message]:
        """Return messages that deliver the pending receipts at the end of a run, also to banned clients."""
        nodes = [
            node
            for node in self._registry.get_client_nodes(include_blocked=True)
            if node.client.name in self._pending_receipts
        ]
        self._set_recipients(nodes)
        return [
            Message(
                RecordDict({wire.RECORD_KEY: wire.pack_message(self._build_delivery(node))}), node.node_id, message_type
            )
            for node in nodes
        ]

    def unpack_replies(self, replies: Iterable[Message]) -> Iterator[tuple[ClientNode, wire.TaskReply]]:
        """Yield the node and `TaskReply` of each valid reply. Log a warning for each invalid or missing reply."""
        unanswered = dict(self.recipients)
        for reply in replies:
            node = unanswered.pop(reply.metadata.src_node_id)
            try:
                task_reply: wire.TaskReply = wire.unpack_message(reply, wire.TaskReply)
            except FedLedgerError as error:
                self.record_error(node.client.name, error)
                continue
            self._pending_receipts.pop(node.client.name, None)
            self._registry.set_trusted_coordinator(node.node_id, self._coordinator_digest)
            yield node, task_reply
        for node in unanswered.values():
            self.record_error(node.client.name, "No reply was received.")

    def _set_recipients(self, nodes: Sequence[ClientNode]) -> None:
        self.recipients = {node.node_id: node for node in nodes}
        self.errors = {}
        self._coordinator_digest = self._federation.actor.get_signing_key().digest

    def _build_delivery(self, node: ClientNode) -> wire.SiteSync:
        history = None
        if node.coordinator_digest != self._coordinator_digest:
            if self._coordinator_digest not in self._histories:
                self._histories = {self._coordinator_digest: build_coordinator_history(self._federation.ledger)}
            history = self._histories[self._coordinator_digest]
        receipts = self._pending_receipts.get(node.client.name, [])
        return wire.SiteSync(receipts=receipts, history=history, simulation=self._simulation)


def build_coordinator_history(ledger: Ledger) -> wire.CoordinatorHistory:
    """Return the records up to the last change of coordinator, with the public keys that verify them."""
    with ledger.open_view() as view:
        records = [row.record for row in view.records.get_all()]
    history = CoordinatorHistory.from_records(records, ledger.evidence.get)
    return wire.CoordinatorHistory(history.records, history.public_keys)
