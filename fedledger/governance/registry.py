"""The operations of a sponsor that need no vote: enrollment, suspension, key rotation and assessment."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fedledger.governance.actor import Actor, get_client_number
from fedledger.governance.onboarding import build_client_welcome, parse_request
from fl_core.aggregation.sample_caps import encode_sample_cap
from fl_core.client.signer import Client
from fl_core.client.site import sign_key_change
from fl_core.parallel import map_parallel
from fl_core.policy import supports_partial_updates
from ledger.crypto.keys import SigningKey
from ledger.crypto.signatures import check_key_rotation, check_readings
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.commands import Assess, Enroll, RotateClientKey, Suspend
from ledger.records.encoding import encode, sha256
from ledger.records.messages import ClientRequest, KeyChange
from ledger.records.names import check_name
from ledger.records.parts import Assessment, Enrollment
from ledger.records.signed import parse_signed_message
from ledger.records.welcome import Welcome
from ledger.rules.clients import enroll_clients
from ledger.rules.context import RuleContext
from ledger.rules.state import LedgerState


class DeviceScore(NamedTuple):
    """A `score` from 0 to 1000 that is applied `steps` times, with the signed `readings` that it is based on."""

    client: str
    score: int
    steps: int
    readings: bytes


class Registry:
    """The client operations that one member performs alone."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ledger = actor.ledger

    def enroll_local(self, caps: Mapping[str, int | None]) -> list[Client]:
        """Enroll a client for each name and sample cap in `caps`, generating its key in this home."""
        if not isinstance(caps, Mapping):
            raise FedLedgerError("The clients must be a mapping from name to sample cap.")
        keys = list(map_parallel(lambda _: SigningKey(), caps))
        self._enroll_clients(
            [
                ClientRequest(name, key.public_key, encode_sample_cap(cap))
                for (name, cap), key in zip(caps.items(), keys, strict=True)
            ],
            keys,
        )
        return self._create_signers(dict(zip(caps, keys, strict=True)))

    def enroll_requests(self, requests: Iterable[bytes], max_samples: int | None = None) -> list[ClientRequest]:
        """Enroll remote clients idempotently. `max_samples` overrides the caps in their `requests`."""
        parsed = [parse_request(data, ClientRequest) for data in requests]
        if max_samples is not None:
            parsed = [replace(request, max_samples=max_samples) for request in parsed]
        with self._ledger.open_view() as view:
            existing_caps = {request: _get_enrolled_cap(view.state, request) for request in parsed}
        for request, cap in existing_caps.items():
            if max_samples is not None and cap not in (None, max_samples):
                raise FedLedgerError(
                    f"{request.name} is already enrolled with a cap of {cap}. Change it with `fedledger client cap`."
                )
        self._enroll_clients([request for request, cap in existing_caps.items() if cap is None], [])
        return [replace(request, max_samples=cap or request.max_samples) for request, cap in existing_caps.items()]

    def welcome(self, keys: Sequence[bytes] = ()) -> Welcome:
        """Return the welcome for remote clients: the genesis, and the enrolled key digests `keys`."""
        return build_client_welcome(self._ledger, keys)

    def signer(self, name: str) -> Client:
        """Return the enrolled client `name`, whose key must be in this home."""
        with self._ledger.open_view() as view:
            client = view.state.clients[get_client_number(view.state, name)]
        if client.key not in self._ledger.home.keys:
            raise FedLedgerError(f"The key of {name!r} is not in this home. Sign where that client keeps it.")
        return self._create_signers({client.name: self._ledger.home.keys.get(client.key)})[0]

    def suspend(self, name: str, *, reason: str) -> None:
        """Suspend the client `name`, which this member must sponsor."""
        self._actor.send(Suspend(self._get_client_number(name), True, reason))

    def resume(self, name: str, *, reason: str) -> None:
        """End the suspension of the client `name`."""
        self._actor.send(Suspend(self._get_client_number(name), False, reason))

    def rotate_local(self, name: str) -> Client:
        """Rotate the key of the local client `name`. The new key is valid from the next round."""
        client = self.signer(name)
        new_key = SigningKey()
        self._ledger.home.keys.add([new_key])
        self.accept_key_change(sign_key_change(client.federation, client.key, new_key))
        return self._create_signers({client.name: new_key})[0]

    def accept_key_change(self, request: bytes) -> tuple[str, bytes]:
        """Record a `request` that a client signed with both keys. Return its name and the new key's digest."""
        try:
            change = parse_signed_message(request, KeyChange)
        except DecodeError as error:
            raise DecodeError(f"This is not a file that `fedledger client new-key` wrote. {error}") from error
        with self._ledger.open_view() as view:
            owner = view.state.key_owners.get(change.header.signer)
            if owner is None or owner.is_member:
                raise FedLedgerError("The key change is not from a client of this federation.")
            command = RotateClientKey(owner.number, sha256(change.body.public_key), sha256(request))
            client = view.state.clients[owner.number]
            if client.key == command.key:  # already recorded; the caller may still need to write the welcome
                return client.name, client.key
            check_key_rotation(
                view.state,
                command,
                lambda digest: request if digest == command.request else self._ledger.evidence.get(digest),
            )
        self._actor.send(command, blobs=[request, change.body.public_key])
        return client.name, command.key

    def assess(self, scores: Sequence[DeviceScore], *, reason: str) -> None:
        """Update reputations with `scores` that were asserted outside a round."""
        blobs = {sha256(score.readings): score.readings for score in scores}
        with self._ledger.open_view() as view:
            state = view.state
            assessments = [
                Assessment(get_client_number(state, item.client), item.score, item.steps, sha256(item.readings))
                for item in scores
            ]
            for assessment in assessments:
                check_readings(state, assessment, lambda digest: blobs.get(digest) or self._ledger.evidence.get(digest))
        chunk_size = self._ledger.chain.enrollment_size
        for start in range(0, len(assessments), chunk_size):
            chunk = tuple(assessments[start : start + chunk_size])
            self._actor.send(Assess(reason, chunk), blobs=[blobs[assessment.readings] for assessment in chunk])

    def _get_client_number(self, name: str) -> int:
        with self._ledger.open_view() as view:
            return get_client_number(view.state, name)

    def _create_signers(self, keys: Mapping[str, SigningKey]) -> list[Client]:
        with self._ledger.open_view() as view:
            prefer_partial = supports_partial_updates(view.state.council.terms)
        return [Client(name, key, self._ledger.federation, prefer_partial) for name, key in keys.items()]

    def _enroll_clients(self, requests: Sequence[ClientRequest], local_keys: Sequence[SigningKey]) -> None:
        if not requests:
            return
        for request in requests:
            check_name(request.name)
        enrollments = tuple(
            Enrollment(request.name, sha256(request.public_key), request.max_samples) for request in requests
        )
        # A long list needs several records. Validate all of it first, so that one invalid name enrolls no client.
        encode(Enroll(enrollments))
        with self._ledger.open_view() as view:
            enroll_clients(RuleContext(view.state, b"", self._actor.get_member_number(view.state)), Enroll(enrollments))
        self._ledger.home.keys.add(local_keys)
        chunk_size = self._ledger.chain.enrollment_size
        for start in range(0, len(requests), chunk_size):
            blobs = [request.public_key for request in requests[start : start + chunk_size]]
            self._actor.send(Enroll(enrollments[start : start + chunk_size]), blobs=blobs)


def _get_enrolled_cap(state: LedgerState, request: ClientRequest) -> int | None:
    """Return the client's sample cap if `request` is already granted and the client is not banned."""
    number = state.client_numbers.get(request.name)
    if number is None:
        return None
    client = state.clients[number]
    return client.max_samples if client.key == sha256(request.public_key) and not client.banned else None
