"""Authentication of requests by a current member's ML-DSA signature.

A request signs a random challenge of this process, and is accepted once. Replay protection thus depends on no clock of
the client, and holds across restarts and between services.
"""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fedledger.service.errors import RequestError
from fedledger.service.replica import HistoryReplica
from ledger.errors import DecodeError, FedLedgerError
from ledger.remote.addresses import is_loopback_url, parse_service_url
from ledger.remote.protocol import (
    AUTHORIZATION_SCHEME,
    Challenge,
    ServiceRequest,
    blind_key_digest,
    decode_authorization,
)

# A challenge is issued for half of its lifetime, so a client has at least the other half to use it.
CHALLENGE_LIFETIME_SECONDS = 600


class AuthenticatedRequest(NamedTuple):
    """The number of the member that signed a request, and what it signed."""

    member: int
    signed: ServiceRequest


@dataclass
class _IssuedChallenge:
    created_at: float
    used_request_ids: set[bytes] = field(default_factory=set)


class ChallengeRegistry:
    """Issues challenges, and stores the ids of the requests that used each until it expires."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._challenges: dict[bytes, _IssuedChallenge] = {}

    def issue_challenge(self) -> bytes:
        """Return the current challenge."""
        with self._lock:
            self._delete_expired()
            for value, issued in self._challenges.items():
                if self._clock() - issued.created_at < CHALLENGE_LIFETIME_SECONDS / 2:
                    return value
            value = secrets.token_bytes(32)
            self._challenges[value] = _IssuedChallenge(self._clock())
            return value

    def consume_request(self, challenge: bytes, request_id: bytes) -> None:
        """Mark `request_id` as used. Raises `RequestError` if it already is, or if `challenge` is not valid."""
        with self._lock:
            self._delete_expired()
            if (issued := self._challenges.get(challenge)) is None:
                raise _build_refusal("stale_challenge", "The challenge has expired. Get one from /v1/challenge.")
            if request_id in issued.used_request_ids:
                raise _build_refusal("replayed", "This request was already received. Sign a new one.")
            issued.used_request_ids.add(request_id)

    def _delete_expired(self) -> None:
        oldest = self._clock() - CHALLENGE_LIFETIME_SECONDS
        self._challenges = {value: issued for value, issued in self._challenges.items() if issued.created_at > oldest}


class Authenticator:
    """Authenticates the requests to the service at `url`. `get_public_key` returns a key by its digest."""

    def __init__(self, replica: HistoryReplica, get_public_key: Callable[[bytes], bytes], url: str) -> None:
        self._replica = replica
        self._get_public_key = get_public_key
        self._url = url
        self._challenges = ChallengeRegistry()

    def build_challenge(self) -> Challenge:
        """Return the current challenge, with the blinded keys of the current members."""
        self._replica.refresh_unless_stale()
        challenge = self._challenges.issue_challenge()
        signers = frozenset(blind_key_digest(challenge, digest) for digest in self._replica.get_members())
        return Challenge(self._replica.federation, challenge, signers)

    def authenticate(self, authorization: str, method: str, target: str) -> AuthenticatedRequest:
        """Check the Authorization header of a request, or raise `RequestError`. The caller checks the body."""
        try:
            message = decode_authorization(authorization)
        except DecodeError as error:
            raise _build_refusal("unauthenticated", str(error)) from error
        request = message.body
        signer = message.header.signer
        self._get_member(signer)
        if not message.is_signed_by(self._get_public_key(signer)):
            raise _build_refusal("unauthenticated", "The request's signature is invalid.")
        if (message.header.federation, request.method, request.target) != (self._replica.federation, method, target):
            raise _build_refusal("unauthenticated", "The signature is for another federation, method or path.")
        if not self._is_own_url(request.url):
            raise _build_refusal("wrong_url", f"The request is signed for another URL. This service is {self._url}.")
        self._challenges.consume_request(request.challenge, message.id)
        self._replica.refresh_unless_stale()
        return AuthenticatedRequest(self._get_member(signer), request)

    def _get_member(self, key_digest: bytes) -> int:
        if (member := self._replica.get_members().get(key_digest)) is None:
            raise RequestError(403, "not_a_member", "The request is not signed with a current member's key.")
        return member

    def _is_own_url(self, url: str) -> bool:
        """Any loopback URL may be a tunnel to this service. Another host's URL means that host relayed the request."""
        try:
            return url == self._url or is_loopback_url(parse_service_url(url))
        except FedLedgerError:
            return False


def _build_refusal(code: str, detail: str) -> RequestError:
    return RequestError(401, code, detail, {"WWW-Authenticate": AUTHORIZATION_SCHEME})
