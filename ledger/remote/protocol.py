"""The messages that a service and its clients exchange. docs/service.md specifies the protocol."""

from base64 import b64decode, b64encode
from typing import Annotated

import msgspec
from msgspec import Struct

from ledger.crypto.keys import ACCOUNT_SIGNATURE_BYTES, SigningKey
from ledger.errors import DecodeError
from ledger.records.encoding import U64, Digest, Name, Text, sha256
from ledger.records.signed import MAX_SIGNED_BYTES, SignedMessage, create_signed_message, parse_signed_message

AUTHORIZATION_SCHEME = "FedLedger"
MAX_RECORD_BYTES = MAX_SIGNED_BYTES + ACCOUNT_SIGNATURE_BYTES
MAX_PAGE_BYTES = 4 << 20
# A page ends after the record that exceeds MAX_PAGE_BYTES, and Base64 adds a third.
MAX_JSON_BYTES = 16 << 20

_DigestBytes = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
CURSOR_PATTERN = r"^([0-9]{1,18}:[0-9a-f]{64})?$"


class ServiceRequest(Struct, frozen=True, tag=96):
    """What a member signs for one HTTP request. `url` is the service's, and `target` is the path with the query."""

    challenge: Digest
    url: Text
    method: Name
    target: Text
    content_length: U64
    content_digest: Digest


class ServiceAnnouncement(Struct, frozen=True, tag=97):
    """A member's statement that its service is at `url`."""

    url: Name


class Challenge(Struct, frozen=True):
    """The value that requests must sign. `signers` has `blind_key_digest` of each current member's key."""

    federation: _DigestBytes
    challenge: _DigestBytes
    signers: frozenset[bytes]


class ChainDescription(Struct, frozen=True):
    """The properties of the chain behind a service. `code` is the kind and deployed version of its contract."""

    identity: _DigestBytes
    batch_size: _Count
    enrollment_size: _Count
    code: tuple[str, int, int] | None


class RecordsResponse(Struct, frozen=True):
    """Consecutive records, each with the contract's decisions. `cursor` is the history root after the last one."""

    chain: ChainDescription
    records: list[tuple[bytes, bytes]]
    cursor: Annotated[str, msgspec.Meta(pattern=CURSOR_PATTERN)]
    has_more: bool


class ErrorResponse(Struct, frozen=True):
    """The body of an error. `code` is stable, and `detail` is text for display."""

    code: str
    detail: str


def blind_key_digest(challenge: bytes, key_digest: bytes) -> bytes:
    """Return a value by which only a party that already knows the key can recognize it."""
    return sha256(challenge + key_digest)


def encode_authorization(request: ServiceRequest, federation: bytes, key: SigningKey) -> str:
    """Sign `request` with `key`, and return the value of the Authorization header."""
    return f"{AUTHORIZATION_SCHEME} {b64encode(bytes(create_signed_message(request, federation, key))).decode()}"


def decode_authorization(header: str) -> SignedMessage[ServiceRequest]:
    """Parse an Authorization header without verifying it. Raises `DecodeError` if it is malformed."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() != AUTHORIZATION_SCHEME.lower():
        raise DecodeError(f"The request needs an Authorization header with the scheme {AUTHORIZATION_SCHEME}.")
    try:
        data = b64decode(credentials, validate=True)
    except ValueError as error:
        raise DecodeError("The Authorization header is not Base64.") from error
    return parse_signed_message(data, ServiceRequest)
