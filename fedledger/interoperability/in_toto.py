"""A model's in-toto statement, in a DSSE envelope."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedledger.interoperability.attestations import ModelAttestations, list_approving_keys
from ledger.crypto.keys import SigningKey
from ledger.errors import DecodeError, FedLedgerError, SignatureError
from ledger.records.json_limits import decode_json
from ledger.storage.files import read_file_limited, write_private_file
from ledger.storage.home import StrPath

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
PREDICATE_TYPE = "urn:fedledger:model-provenance:1"
STATEMENT_SUFFIX = ".intoto.json"
MAX_STATEMENT_BYTES = 1 << 28


def write_statement(model_path: Path, digest: str, predicate: Mapping[str, Any], key: SigningKey) -> tuple[str, str]:
    """Sign `predicate` about the model with `digest`, and return the paths of the statement and of the public key."""
    from securesystemslib.dsse import Envelope
    from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]  # no __all__

    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": model_path.name, "digest": {"sha256": digest}}],
        "predicateType": PREDICATE_TYPE,
        "predicate": predicate,
    }
    private_key = load_pem_private_key(key.to_pem(), None)
    # `keyid` is the key's fingerprint on the ledger, which binds the statement to a member.
    public_key = SSlibKey.from_crypto(private_key.public_key(), keyid=key.digest.hex())
    envelope = Envelope(msgspec.json.encode(statement), PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(private_key, public_key))
    statement_file = f"{model_path}{STATEMENT_SUFFIX}"
    key_file = f"{model_path}.key.json"
    write_private_file(Path(statement_file), json.dumps(envelope.to_dict()).encode())
    write_private_file(Path(key_file), json.dumps({"keyid": public_key.keyid, **public_key.to_dict()}).encode())
    return statement_file, key_file


class _Envelope(msgspec.Struct):
    payload: bytes


class _Predicate(msgspec.Struct):
    attestations: ModelAttestations


class _Statement(msgspec.Struct):
    predicate: _Predicate


def verify_attestations(file: StrPath, keys: Collection[str], quorum: int) -> list[str]:
    """Check that `quorum` of `keys` approved the model `file`, from FILE.intoto.json alone, and return those keys.

    The exporter's signature is not relied on. A later dispute or rollback is only in the history: see `verify_model`.

    Args:
        file: A model file that `export_model` wrote.
        keys: One trusted key fingerprint per member, in hex.
        quorum: The number of `keys` that must have approved.

    Raises:
        DecodeError: The statement is malformed, or has no attestations.
        SignatureError: Fewer than `quorum` of `keys` approved the model.
    """
    if isinstance(keys, str) or not all(isinstance(key, str) for key in keys):
        raise FedLedgerError(f"keys must be a collection of key fingerprints in hex, got {keys!r}.")
    trusted_keys = {key.lower() for key in keys}
    if type(quorum) is not int or not 1 <= quorum <= len(trusted_keys):
        raise FedLedgerError(f"quorum must be an integer from 1 to the {len(trusted_keys)} keys, got {quorum!r}.")
    with Path(file).open("rb") as model:
        digest = hashlib.file_digest(model, "sha256").digest()
    path = Path(f"{file}{STATEMENT_SUFFIX}")
    try:
        envelope = decode_json(read_file_limited(path, MAX_STATEMENT_BYTES), _Envelope)
        attestations = decode_json(envelope.payload, _Statement).predicate.attestations
    except msgspec.DecodeError as error:
        raise DecodeError(f"{path} is not a statement with attestations: {error}. Export the model again.") from error
    approving_keys = sorted(list_approving_keys(attestations, digest) & trusted_keys)
    if len(approving_keys) < quorum:
        raise SignatureError(
            f"{len(approving_keys)} of the trusted keys approved the model {digest.hex()}, and quorum is {quorum}."
        )
    return approving_keys
