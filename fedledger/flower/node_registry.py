"""Maps Flower nodes to clients. A node is identified by the key that it proves, never by its node id."""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from flwr.app import Message, RecordDict

from fedledger.federation import Federation
from fedledger.flower import wire
from fedledger.flower.deadline_grid import DeadlineGrid, log_warning
from fedledger.formatting import escape_unprintable
from ledger.errors import FedLedgerError, SignatureError
from ledger.records.encoding import sha256
from ledger.records.messages import ChallengeResponse, ClientRequest
from ledger.records.signed import parse_signed_message
from ledger.rules.state import ClientState

# With enough clients, a round waits this long for the next challenge response. A later one applies to a later round.
GRACE_PERIOD_SECONDS = 60


class ClientNode(NamedTuple):
    """An authenticated node, its client, and the digest of the coordinator key that its site trusts."""

    node_id: int
    client: ClientState
    coordinator_digest: bytes
    reads_round_config: bool


class _NodeIdentity(NamedTuple):
    keys: list[bytes]
    coordinator_digest: bytes
    reads_round_config: bool


class NodeRegistry:
    """Authenticate nodes by challenge and response. The challenges are messages of type `message_type`."""

    def __init__(
        self, federation: Federation, grid: DeadlineGrid, message_type: str, simulation: wire.SimulationConfig | None
    ):
        self._federation = federation
        self._grid = grid
        self._message_type = message_type
        self._simulation = simulation
        self._identities: dict[int, _NodeIdentity] = {}
        self._nonces: dict[int, bytes] = {}
        self._node_by_challenge_id: dict[str, int] = {}
        self._enrollment_requests: dict[int, bytes | None] = {}
        self._unauthenticated_nodes: set[int] = set()
        self._errors: dict[int, str] = {}

    def get_client_nodes(self, *, include_blocked: bool = False) -> list[ClientNode]:
        """Return one connected, authenticated node per client. Blocked clients are omitted by default."""
        connected = self._get_connected_nodes()
        # After a restart, a site's old node stays listed for a while. The node that responded last is the live one.
        latest = {
            client.key: ClientNode(node_id, client, *self._identities[node_id][1:])
            for node_id, client in self._resolve_clients(connected).items()
            if include_blocked or not client.is_blocked
        }
        return list(latest.values())

    def set_trusted_coordinator(self, node_id: int, coordinator_digest: bytes) -> None:
        """Record the digest of the coordinator key that the node's site now trusts."""
        self._identities[node_id] = self._identities[node_id]._replace(coordinator_digest=coordinator_digest)

    def authenticate_nodes(self, has_enough: Callable[[int, int], bool], timeout: float) -> None:
        """Challenge unauthenticated nodes, and wait up to `timeout` seconds.

        The wait ends when the new nodes have responded and `has_enough(connected_count, client_count)` is true.
        """
        start = time.monotonic()
        last_activity = start
        handled: set[int] = set()
        challenged: set[int] = set()
        logged_counts = None
        # This also clears challenges that expired since the previous call, so that their nodes get new ones.
        self._process_responses()
        while True:
            connected = self._get_connected_nodes()
            new_nodes = connected - handled - self._get_pending_nodes()
            handled |= new_nodes
            challenged |= self._send_challenges(new_nodes - self._resolve_clients(new_nodes).keys())
            if self._process_responses() or new_nodes:
                last_activity = time.monotonic()
            now = time.monotonic()
            pending = self._get_pending_nodes() & connected
            # Do not wait again for a node that previously failed to prove a client's key.
            expected = (pending & challenged) - self._unauthenticated_nodes
            overdue = now - last_activity > GRACE_PERIOD_SECONDS and not self._simulation
            if not expected or overdue or now - start > timeout:
                self._handle_new_keys()
                simulation_started = self._simulation and connected
                counts = len(connected), len(self.get_client_nodes())
                if has_enough(*counts) or simulation_started or now - start > timeout:
                    break
                if connected and counts != logged_counts:
                    log_warning(
                        f"waiting up to {timeout:g} s for more",
                        "{} nodes are connected, and {} may train.".format(*counts),
                    )
                logged_counts = counts
            self._grid.sleep_poll_interval()
        self._unauthenticated_nodes = connected - self._resolve_clients(connected).keys()

    def get_common_error(self) -> str | None:
        """Return one node's error if all connected nodes failed, which indicates an error in the app."""
        connected = self._get_connected_nodes()
        return self._errors[min(connected)] if connected and connected <= self._errors.keys() else None

    def _get_connected_nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def _get_pending_nodes(self) -> set[int]:
        return set(self._node_by_challenge_id.values())

    def _resolve_clients(self, node_ids: set[int]) -> dict[int, ClientState]:
        """Map each of `node_ids` that proved a client's current key to that client, in response order."""
        proven_keys = [
            (node_id, key) for node_id, proof in self._identities.items() if node_id in node_ids for key in proof.keys
        ]
        if not proven_keys:
            return {}
        with self._federation.ledger.open_view() as view:
            state = view.state
            state.key_owners.prefetch(key for _, key in proven_keys)
            owners = filter(None, (state.key_owners.get(key) for _, key in proven_keys))
            indices = [owner.number for owner in owners if not owner.is_member]
            by_key = {client.key: client for client in state.clients.get_many(indices)}
        return {node_id: by_key[key] for node_id, key in proven_keys if key in by_key}

    def _send_challenges(self, node_ids: set[int]) -> set[int]:
        for node_id in node_ids:
            self._nonces[node_id] = secrets.token_bytes(32)
            content = RecordDict(
                {wire.RECORD_KEY: wire.pack_message(wire.ChallengeRequest(self._nonces[node_id], self._simulation))}
            )
            sent = self._grid.push_messages([Message(content, node_id, self._message_type)])
            self._node_by_challenge_id |= dict.fromkeys(sent, node_id)
        return node_ids

    def _process_responses(self) -> bool:
        replies = self._grid.pull_messages(self._node_by_challenge_id)
        for reply in replies:
            node_id = self._node_by_challenge_id.pop(reply.metadata.reply_to_message_id)
            try:
                identity: wire.ChallengeReply = wire.unpack_message(reply, wire.ChallengeReply)
                keys = [self._verify_key_proof(proof, node_id) for proof in identity.proofs[:2]]
            except FedLedgerError as error:
                self._record_error(node_id, f"Authentication failed. Is signing_mod the ClientApp's first mod? {error}")
                continue
            self._errors.pop(node_id, None)
            self._identities.pop(node_id, None)
            self._identities[node_id] = _NodeIdentity(keys, identity.follows, identity.reads_round_config)
            self._enrollment_requests[node_id] = identity.request
        return bool(replies)

    def _verify_key_proof(self, proof: wire.KeyProof, node_id: int) -> bytes:
        response = parse_signed_message(proof.answer, ChallengeResponse)
        if not response.is_signed_by(proof.public_key):
            raise SignatureError("The signature of its challenge response is invalid.")
        if response.body.challenge != wire.compute_challenge(self._nonces[node_id], node_id):
            raise SignatureError("Its response is for another challenge.")
        if response.header.federation != self._federation.ledger.federation:
            raise SignatureError("Its site has pinned another federation.")
        return sha256(proof.public_key)

    def _handle_new_keys(self) -> None:
        """Enroll the new keys in one batch in a simulation. In a deployment, log a warning for each."""
        requests = self._enrollment_requests
        self._enrollment_requests = {}
        new_nodes = requests.keys() - self._resolve_clients(set(requests)).keys()
        if self._simulation:
            new_requests = filter(None, map(requests.get, new_nodes))
            self._federation.registry.enroll_requests(sorted(new_requests, key=_get_natural_sort_key))
            return
        for node_id in new_nodes - self._unauthenticated_nodes:
            log_warning(
                f"node {node_id}", "Its key is not enrolled, so it receives no model. See `fedledger client enroll`."
            )

    def _record_error(self, node_id: int, message: str) -> None:
        if node_id not in self._errors:
            log_warning(f"node {node_id}", message)
        self._errors[node_id] = escape_unprintable(message)


def _get_natural_sort_key(request: bytes) -> tuple[int, str]:
    name = parse_signed_message(request, ClientRequest).body.name
    return len(name), name
