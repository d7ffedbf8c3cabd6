"""The attestations in a model's in-toto statement."""

import hashlib
import json
from base64 import b64decode, b64encode
from pathlib import Path

import pytest
from dilithium_py.ml_dsa import ML_DSA_65

from fedledger import DecodeError, FedLedgerError, SignatureError, export_model, verify_attestations
from tests.support import malicious_coordinator
from tests.support.disputes import build_attestation
from tests.support.record_builder import forge_record


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def keys(federation):
    return [member.key for member in federation.status().members]


def read_attestations(file):
    envelope = json.loads(Path(f"{file}.intoto.json").read_text())
    return json.loads(b64decode(envelope["payload"]))["predicate"]["attestations"]


def write_attestations(file, attestations):
    payload = json.dumps({"predicate": {"attestations": attestations}}).encode()
    Path(f"{file}.intoto.json").write_text(json.dumps({"payload": b64encode(payload).decode()}))


def split_record(encoded):
    """Return the message and the first signature of a record in base64, as docs/formats.md specifies them."""
    record = b64decode(encoded)
    end = 4 + int.from_bytes(record[:4])
    return record[4:end], record[end + 4 : end + 4 + 3309]


def test_statement_carries_approvals_that_dilithium_py_verifies(federation, file, keys):
    assert export_model(federation, file).attested_by == ["north"]
    with pytest.raises(SignatureError, match="1 of the trusted keys"):
        verify_attestations(file, keys, 2)
    federation.as_member("west").actor.send(build_attestation(federation, 1, agrees=True))
    assert export_model(federation, file).attested_by == ["north", "west"]
    assert verify_attestations(file, keys, 2) == sorted([keys[0], keys[2]])

    attestations = read_attestations(file)
    commit, _ = split_record(attestations["commit"])
    assert hashlib.sha256(file.read_bytes()).digest() in commit
    for approval, key in zip(attestations["approvals"], keys[::2], strict=True):
        public_key = b64decode(approval["public_key"])
        message, signature = split_record(approval["record"])
        assert hashlib.sha256(public_key).hexdigest() == approval["key"] == key
        assert ML_DSA_65.verify(public_key, message, signature)
        assert message == commit or message[95:128] == hashlib.sha256(commit).digest() + b"\1"


def test_exporter_cannot_claim_approvals(federation, file, keys):
    federation.as_member("south").actor.send(build_attestation(federation, 1, agrees=True))
    export_model(federation, file)
    other_approval = read_attestations(file)["approvals"][1]
    malicious_coordinator.run_round(federation)
    south = federation.as_member("south").actor
    dispute = malicious_coordinator.sign_command(federation, build_attestation(federation, 2, agrees=False), "south")
    approval = malicious_coordinator.sign_command(federation, build_attestation(federation, 2, agrees=True), "south")
    forged = forge_record(approval, south.get_signing_key())
    malicious_coordinator.append_unchecked(federation, forged)
    assert export_model(federation, file).attested_by == ["north"]

    attestations = read_attestations(file)
    attestations["approvals"] += [attestations["approvals"][0], other_approval]
    attestations["approvals"] += [other_approval | {"record": b64encode(bytes(r)).decode()} for r in (dispute, forged)]
    write_attestations(file, attestations)
    assert verify_attestations(file, keys, 1) == keys[:1]
    with pytest.raises(SignatureError, match="0 of the trusted keys"):
        verify_attestations(file, keys[1:], 1)
    file.write_bytes(file.read_bytes() + b" ")
    with pytest.raises(SignatureError, match="0 of the trusted keys"):
        verify_attestations(file, keys, 1)


def test_votes_attest_a_recovered_model(federation, file, keys):
    malicious_coordinator.approve_proposal(federation, federation.forensics.recover("ann").proposal)
    federation.as_member("west").actor.send(build_attestation(federation, 2, agrees=True))
    assert export_model(federation, file).attested_by == ["north", "south", "west"]
    assert verify_attestations(file, keys, 3) == sorted(keys)


def test_invalid_arguments_and_statements_are_rejected(federation, file, keys):
    export_model(federation, file, round=0)
    assert verify_attestations(file, [key.upper() for key in keys], 1) == keys[:1]
    for arguments in ((keys, 0), (keys, 4), (keys, True), (keys[0], 1), ([], 1)):
        with pytest.raises(FedLedgerError, match="must be"):
            verify_attestations(file, *arguments)
    for attestations in (None, read_attestations(file) | {"commit": "AAAA"}):
        write_attestations(file, attestations)
        with pytest.raises(DecodeError):
            verify_attestations(file, keys, 1)
