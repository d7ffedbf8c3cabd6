"""Enroll clients in bulk, and create the request of a new member."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedledger.federation import Federation
from fedledger.files import read_request
from fedledger.governance.onboarding import parse_request, request_seat
from fl_core.aggregation.sample_caps import encode_sample_cap
from ledger.crypto.keyring import Passphrase
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256
from ledger.records.messages import ClientRequest, MemberRequest
from ledger.records.signed import parse_signed_message


class EnrolledClient(NamedTuple):
    """A client's name, sample cap and key digest."""

    name: str
    max_samples: int
    key_digest: bytes


def enroll_local_clients(federation: Federation, names: Sequence[str], max_samples: int | None) -> list[EnrolledClient]:
    """Enroll clients with keys created in the federation's home. A `max_samples` of None means no cap."""
    cap = encode_sample_cap(max_samples)
    clients = federation.enroll_many(dict.fromkeys(names, cap))
    return [EnrolledClient(client.name, cap, client.key.digest) for client in clients]


def enroll_from_files(federation: Federation, paths: Sequence[Path], max_samples: int | None) -> list[EnrolledClient]:
    """Enroll the clients that signed the requests in `paths`. A `max_samples` of None keeps the requested caps."""
    requests = federation.registry.enroll_requests(map(_read_client_request, paths), max_samples)
    return [EnrolledClient(request.name, request.max_samples, sha256(request.public_key)) for request in requests]


def write_member_request(home: Path, name: str, passphrase: Passphrase, path: Path) -> tuple[str, str]:
    """Create a key in `home` and write a signed member request to `path`. Return the key digest and account in hex."""
    data = request_seat(home, name, passphrase)
    path.write_bytes(data)
    request = parse_signed_message(data, MemberRequest)
    return request.header.signer.hex(), request.body.account.hex()


def _read_client_request(path: Path) -> bytes:
    """Read and validate a request. The registry validates it again, but its error cannot name the file."""
    data = read_request(path)
    try:
        parse_request(data, ClientRequest)
    except FedLedgerError as error:
        raise FedLedgerError(f"{path}: {error} No client was enrolled.") from error
    return data
