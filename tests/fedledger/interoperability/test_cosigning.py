"""C2SP checkpoints, verified by tlog-scales, which shares no code with fedledger."""

import json
from base64 import b64encode
from dataclasses import replace

import pytest
from tlog_scales.signing import Vkey, VkeySet
from tlog_scales.tlog import Checkpoint, InclusionProof

from fedledger import cosign_history, export_bundle, read_history_checkpoint, verify
from fedledger.auditing.source import read_source
from ledger.crypto.merkle import build_inclusion_proof, hash_leaf
from ledger.crypto.signed_note import COSIGNATURE_TOPIC
from ledger.records.commands import Publish
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json
from tests.support.record_builder import forge_record


def count_valid_cosignatures(checkpoint, verifier_keys):
    return len(VkeySet(*map(Vkey.from_string, verifier_keys)).verify(checkpoint.signatures, checkpoint))


def test_independent_implementation_verifies_checkpoint(federation, home, tmp_path):
    file = tmp_path / "checkpoint"
    root = federation.status().history
    assert run_cli_json(home, "audit", "cosign")["cosigned"] == [root]
    assert "No quorum" in run_cli(home, "audit", "checkpoint", file, status=2).stderr
    assert not file.exists()
    run_cli(home, "audit", "cosign", "--as", "west")
    assert "Cosigned by north, west" in run_cli(home, "audit", "checkpoint", file).stdout

    checkpoint = Checkpoint.from_text(file.read_text("utf-8"))
    keys = (tmp_path / "checkpoint.vkeys").read_text().splitlines()
    assert checkpoint.serialize() == file.read_text("utf-8")
    assert checkpoint.origin == f"fedledger/{federation.id}"
    assert f"{checkpoint.size}:{checkpoint.root_hash.hex()}" == root
    assert count_valid_cosignatures(checkpoint, keys) == 2
    for key in map(Vkey.from_string, keys):
        assert Vkey(key.name, None, key.sig_type, key.pubkey).key_id == key.key_id
    for changes in ({"size": checkpoint.size + 1}, {"root_hash": bytes(32)}, {"origin": "other"}):
        assert count_valid_cosignatures(replace(checkpoint, **changes), keys) == 0
    leaves = [committed.record for committed in read_source(federation).records[: checkpoint.size]]
    InclusionProof(2, checkpoint.size, build_inclusion_proof(leaves, 2)).check(
        hash_leaf(leaves[2]), checkpoint.root_hash
    )


def test_root_reaches_quorum_while_history_grows(federation):
    (first_root,) = cosign_history(federation)
    federation.publish("note", b"text")
    roots = cosign_history(federation.as_member("south"))
    assert roots[0] == first_root == read_history_checkpoint(federation).history
    assert cosign_history(federation) == roots[1:]
    assert read_history_checkpoint(federation).history == roots[1]
    history = federation.status().history
    assert cosign_history(federation) == cosign_history(federation.as_member("south")) == []
    assert federation.status().history == history


def test_invalid_statements_and_forged_records_do_not_count(federation):
    south = federation.as_member("south")
    cosign_history(federation)
    north_payload = federation.statements(COSIGNATURE_TOPIC)[0].payload
    for payload in (b"\xff", north_payload, json.dumps(json.loads(north_payload) | {"public_key": ""}).encode()):
        south.publish(COSIGNATURE_TOPIC, payload)
    with federation.ledger.collect_records() as unsent:
        cosign_history(south)
    command = Publish(COSIGNATURE_TOPIC, federation.ledger.evidence.put(unsent[0].blobs[0]))
    record = malicious_coordinator.sign_command(federation, command, "south")
    malicious_coordinator.append_unchecked(federation, forge_record(record, south.actor.get_signing_key()))
    assert read_history_checkpoint(federation) is None
    cosign_history(federation.as_member("west"))
    assert list(read_history_checkpoint(federation).verifier_keys) == ["north", "west"]


def test_cosignature_of_removed_member_does_not_count(federation, home):
    cosign_history(federation)
    cosign_history(federation.as_member("west"))
    proposal = run_cli_json(home, "member", "remove", "west", "--reason", "left")
    federation.as_member("south").proposals.approve(proposal["id"])
    assert read_history_checkpoint(federation) is None


@pytest.mark.slow
def test_checkpoint_is_in_every_bundle_and_serves_as_trusted_root(federation, home, tmp_path):
    file = tmp_path / "checkpoint"
    export_bundle(federation, tmp_path / "old.zip")
    federation.enroll("late")
    cosign_history(federation)
    cosign_history(federation.as_member("south"))
    export_bundle(federation, tmp_path / "new.zip", with_updates=True)
    run_cli(home, "audit", "checkpoint", file, "--bundle", tmp_path / "new.zip")
    assert verify(tmp_path / "new.zip", trust=file, strict=True).ok
    assert [finding.rule for finding in verify(tmp_path / "old.zip", trust=file).findings] == ["trusted-root"]
    file.write_bytes(file.read_bytes()[:90])
    assert "not a history root" in run_cli(home, "audit", "verify", "--trust", file, status=2).stderr


@pytest.mark.slow
def test_trusted_checkpoint_has_its_cosignatures_verified(federation, tmp_path):
    file = tmp_path / "checkpoint"
    older_root = bytes.fromhex(federation.status().history.partition(":")[2])
    federation.enroll("late")
    cosign_history(federation)
    cosign_history(federation.as_member("south"))
    note = read_history_checkpoint(federation).note

    def verify_with_note(text):
        file.write_text(text, "utf-8")
        return verify(federation, trust=file)

    verdict = verify_with_note(f"{note}— witness.example AAAAAAAA\n")
    assert verdict.ok
    assert "cosigned by north, south" in verdict.rests_on.trusted[0]
    origin, size, _, remainder = note.split("\n", 3)
    altered_note = "\n".join([origin, str(int(size) - 1), b64encode(older_root).decode(), remainder])
    (finding,) = verify_with_note(altered_note).findings
    assert finding.rule == "trusted-root"
    assert "the cosignature is invalid" in finding.detail
