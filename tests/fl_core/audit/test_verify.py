import _thread
import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from fedledger import Federation, FedLedgerError, Policy, Validation, attest, export_bundle, verify
from fedledger.auditing import sign_history_root
from fl_core.audit.fork_pool import can_fork
from fl_core.model.checkpoints import build_child_checkpoint, get_checkpoint
from fl_core.model.lineage import RecoveryRecipe, SourceRound
from ledger.records import actions
from ledger.records.commands import Initialize, OpenRound
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.parts import Checkpoint
from ledger.records.signed import parse_signed_message
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json
from tests.support.malicious_coordinator import (
    approve_proposal,
    get_finding_keys,
    replace_client_item,
    run_round,
    tamper_with_round,
)


def get_tensor_paths(federation, number):
    evidence = federation.ledger.evidence
    with federation.ledger.open_view() as view:
        rows = view.audit_log.query_updates(round=number)
    return [
        evidence.get_path(parse_signed_message(evidence.get(row.entry.update), UpdateHeader).body.tensors)
        for row in rows
    ]


@pytest.mark.parametrize(
    ("policy", "codec"),
    [
        (Policy(rule="median", weighting="trust"), "int8"),
        (Policy(rule="multi-krum", optimiser="momentum", observe_only=True), "top-k"),
        (Policy(rule="trimmed-mean", optimiser="adam", screening=False), "plain"),
    ],
)
def test_every_rule_and_codec_is_recomputed(tmp_path, policy, codec):
    with malicious_coordinator.create_federation(tmp_path, policy, rounds=0) as federation:
        for _ in range(2):
            run_round(federation, {"eve": 30}, Validation(loss=lambda weights: 1.0), codec=codec)
        verdict = federation.verify(strict=True)
    assert verdict.ok and verdict.rests_on.recomputed == [1, 2]


def test_honest_history_with_governance_actions_passes(federation):
    federation.ledger.chain.batch_size = 2
    with federation.open_round() as round_:
        for name in malicious_coordinator.CLIENTS:
            round_.submit(malicious_coordinator.build_envelope(federation, round_, name))
        federation.registry.suspend("bob", reason="maintenance")
        federation.registry.rotate_local("ann")
        round_.close()
    with federation.open_round() as round_:
        for name in malicious_coordinator.CLIENTS:
            round_.submit(malicious_coordinator.build_envelope(federation, round_, name))
        federation.registry.resume("bob", reason="done")
        assert "bob" in round_.close().rejected
    assert run_round(federation, dict.fromkeys(malicious_coordinator.CLIENTS, np.nan)).void
    approve_proposal(federation, federation.rollback(1, ban="eve", reason="poison"))
    federation.council.rotate_own_key()
    federation.publish("alerts", b"none")
    run_round(federation)
    federation.ledger.send(OpenRound(6), federation.actor.get_signing_key())
    verdict = federation.verify(strict=True)
    assert verdict.ok and verdict.rests_on.recomputed == [1, 2, 3, 5]


def test_uncommitted_round_is_unchecked_until_voided(federation, tmp_path):
    crash = patch("fl_core.coordinator.aggregate.compute_next_model", side_effect=OSError("the disk is full"))
    with crash, patch("fl_core.coordinator.round.Round._void_if_open"), pytest.raises(OSError, match="full"):
        run_round(federation)
    export_bundle(federation, tmp_path / "bundle", with_updates=True)
    for verdict in (federation.verify(), verify(tmp_path / "bundle")):
        assert verdict.ok and [(item.topic, item.round) for item in verdict.unchecked] == [("open", 2)]
    run_round(federation)
    assert federation.verify(strict=True, only_new=True).rests_on.recomputed == [3]
    assert federation.verify(strict=True).ok


VERIFY_WITH_WORKERS = """
import sys
from fedledger import verify
from fl_core.audit import rounds
rounds._MIN_UPDATES_FOR_WORKERS = 0
assert rounds.can_fork() or rounds.WORKER_COUNT == 1 or sys.platform != "linux"
print(verify(sys.argv[1]))
"""


@pytest.mark.parametrize("mode", ["workers", "threads"])
def test_verdict_is_identical_with_workers_or_threads(federation, tmp_path, monkeypatch, mode):
    malicious_coordinator.run_forged_model_round(federation)
    run_round(federation, {"eve": 100})
    get_tensor_paths(federation, 1)[2].unlink()
    export_bundle(federation, tmp_path / "bundle", with_updates=True)
    serial_verdict = verify(tmp_path / "bundle")
    assert get_finding_keys(serial_verdict) == {("evidence", 1, "cy"), ("aggregate", 2, None)}
    if mode == "threads":
        monkeypatch.setattr("fl_core.audit.updates._MIN_BYTES_FOR_THREADS", 0)
        monkeypatch.setattr("fl_core.aggregation.mean._MIN_BYTES_FOR_THREADS", 0)
        monkeypatch.setattr("fl_core.aggregation.mean._MIN_MODEL_BYTES", 0)
        assert verify(tmp_path / "bundle") == serial_verdict
    else:
        # In a new interpreter, because a test worker has threads and so never forks.
        command = [sys.executable, "-W", "error:This process", "-c", VERIFY_WITH_WORKERS, tmp_path / "bundle"]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
        assert (result.stdout, result.stderr) == (f"{serial_verdict}\n", "")


def test_process_with_native_thread_does_not_fork():
    lock = _thread.allocate_lock()
    with lock:
        _thread.start_new_thread(lock.acquire, ())  # unknown to the threading module
        assert not can_fork()


def test_federation_without_model_passes(tmp_path):
    with Federation.create(tmp_path) as federation:
        assert federation.verify(strict=True).ok and attest(federation) == []


@pytest.mark.parametrize("model", [b"\xff" * 30, safetensors.numpy.save({"w": np.ones(2)}, {"hidden": "text"})])
def test_non_canonical_initial_model_is_a_finding(tmp_path, model):
    with Federation.create(tmp_path) as federation:
        federation.actor.send(Initialize(Checkpoint(0, "initial/1", federation.ledger.evidence.put(model))))
        assert get_finding_keys(federation.verify()) == {("checkpoint", 0, None)}


def test_index_is_never_read(home):
    (index,) = home.glob("index*.sqlite")
    index.write_bytes(b"corrupt")
    assert run_cli_json(home, "audit", "verify")["ok"] and index.read_bytes() == b"corrupt"


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")])
def test_every_evidence_blob_is_checked(federation, damage):
    for path in list(federation.ledger.evidence.directory.iterdir()):
        original = path.read_bytes()
        damage(path)
        assert {finding.rule for finding in federation.verify().findings} == {"evidence"}
        path.write_bytes(original)
    assert federation.verify().ok


def test_pruned_tensors_are_unchecked_and_missing_tensors_fail(federation, home, tmp_path):
    run_round(federation)
    attest(federation.as_member("south"))
    approve_proposal(federation, federation.council.prune(1, reason="space"))
    export_bundle(federation, tmp_path / "bundle", with_updates=True)
    for verdict in (federation.verify(), verify(tmp_path / "bundle")):
        assert verdict.ok and [(item.topic, item.round) for item in verdict.unchecked] == [("pruned", 1)]
        assert (verdict.rests_on.recomputed, verdict.rests_on.attested_only) == ([2], {1: ["north", "south"]})
    assert "Rounds only attested: 1 by north, south" in run_cli(home, "audit", "verify", "--strict", status=1).stdout
    get_tensor_paths(federation, 2)[1].unlink()
    assert get_finding_keys(federation.verify()) == {("evidence", 2, "bob")}


def test_altered_tensors_in_a_pruned_round_are_a_finding_until_deleted(federation):
    attest(federation.as_member("south"))
    approve_proposal(federation, federation.council.prune(1, reason="space"))
    get_tensor_paths(federation, 1)[0].write_bytes(b"altered")
    assert get_finding_keys(federation.verify()) == {("evidence", 1, "ann")}
    get_tensor_paths(federation, 1)[0].unlink()
    assert federation.verify().ok


def test_adopted_model_is_unchecked(federation):
    approve_proposal(
        federation,
        federation.council.adopt({"w": np.ones(malicious_coordinator.MODEL_SIZE, np.float32)}, reason="repaired"),
    )
    run_round(federation)
    verdict = federation.verify()
    assert verdict.ok and [(item.topic, item.round) for item in verdict.unchecked] == [("adopted", 2)]


def test_recovery_is_recomputed_until_its_sources_are_pruned(federation):
    run_round(federation)
    federation.forensics.recover("eve", reason="poison")
    approve_proposal(federation, federation.proposals.all()[-1])
    assert federation.verify(strict=True).rests_on.recomputed == [1, 2, 3]
    deleted_path = get_tensor_paths(federation, 1)[0]
    data = deleted_path.read_bytes()
    deleted_path.unlink()
    assert get_finding_keys(federation.verify()) == {("evidence", 1, "ann"), ("evidence", 3, None)}
    deleted_path.write_bytes(data)
    attest(federation.as_member("south"))
    approve_proposal(federation, federation.council.prune(1, reason="space"))
    verdict = federation.verify()
    assert verdict.ok and [(item.topic, item.round) for item in verdict.unchecked] == [("pruned", 1), ("pruned", 3)]


@pytest.mark.parametrize(("source", "rule"), [(1, "recovery"), (7, "checkpoint"), (-1, "checkpoint")])
def test_forged_recovery_is_a_finding(federation, source, rule):
    recipe = msgspec.json.encode(RecoveryRecipe(1, (SourceRound(source, frozenset([4])),), True))
    with federation.ledger.open_view() as view:
        first = get_checkpoint(view.state, 0)
        with_eve = get_checkpoint(view.state, 1).model
    forged = build_child_checkpoint(0, first, "recovery/1", with_eve, {"recovery": sha256(recipe)})
    approve_proposal(
        federation, federation.proposals.propose([actions.AdoptCheckpoint(forged)], "forged recovery", blobs=[recipe])
    )
    assert get_finding_keys(federation.verify()) == {(rule, 2, None)}


def test_repudiated_round_is_resolved(federation):
    with tamper_with_round(federation, entries=lambda entries: replace_client_item(entries, "bob", score=0)):
        run_round(federation)
    proposal = federation.council.repudiate(round=2, reason="false score")
    assert not federation.verify().ok
    approve_proposal(federation, proposal)
    run_round(federation)
    verdict = federation.verify()
    assert verdict.ok and [(finding.rule, finding.client) for finding in verdict.resolved] == [("score", "bob")]


def test_repudiation_without_reputation_reversal_resolves_nothing(federation):
    with tamper_with_round(federation, entries=lambda entries: replace_client_item(entries, "bob", score=0)):
        run_round(federation)
    approve_proposal(
        federation, federation.proposals.propose([actions.RepudiateRound(2), actions.Rollback(1)], "in part")
    )
    assert get_finding_keys(federation.verify()) == {("score", 2, "bob")}


def test_repudiation_resolves_nothing_while_head_descends_from_round(federation):
    malicious_coordinator.run_forged_model_round(federation)
    run_round(federation)
    approve_proposal(federation, federation.council.repudiate(round=2, reason="false model"))
    assert federation.verify().ok
    approve_proposal(federation, federation.rollback(3, reason="back again"))
    assert get_finding_keys(federation.verify()) == {("aggregate", 2, None)}


def test_repudiated_record_is_resolved(federation):
    federation.publish("alerts", b"lost")
    federation.ledger.evidence.delete(federation.ledger.evidence.put(b"lost"))
    (finding,) = federation.verify().findings
    approve_proposal(federation, federation.council.repudiate(record=finding.record, reason="permanently lost"))
    verdict = federation.verify()
    assert verdict.ok and verdict.resolved == [finding]


def test_trusted_root_detects_truncated_forked_or_replaced_history(federation, template, tmp_path):
    run_round(federation)
    root = federation.verify().rests_on.history
    file = tmp_path / "south.root"
    file.write_bytes(sign_history_root(federation.as_member("south")))
    assert "signed by south" in federation.verify(trust=file).rests_on.trusted[0]
    with Federation.open(shutil.copytree(template, tmp_path / "copy")) as copy:
        assert "truncated" in copy.verify(trust=root).findings[0].detail
        run_round(copy)
        assert "forked" in copy.verify(trust=file).findings[0].detail
    with malicious_coordinator.create_federation(tmp_path / "other", rounds=2) as other:
        assert get_finding_keys(other.verify(trust=file)) == {("trusted-root", None, None)}


@pytest.mark.parametrize("root", ["", "12", "0:" + "0" * 64, "5:abc", "\0", "x" * 5000])
def test_malformed_root_is_rejected(home, root):
    with pytest.raises(FedLedgerError, match="is not a history root"):
        verify(home, trust=[root])


def test_home_trusts_its_last_verified_root(home, template):
    with Federation.open(home) as federation:
        run_round(federation)
        assert federation.verify().ok
    shutil.rmtree(home / "chain")
    shutil.copytree(template / "chain", home / "chain")
    assert run_cli_json(home, "audit", "verify", status=1)["findings"][0]["rule"] == "trusted-root"


def test_incremental_audit_checks_new_rounds_and_full_audit_checks_all(federation, home):
    root = federation.verify().rests_on.history
    run_round(federation)
    get_tensor_paths(federation, 1)[0].unlink()
    for options in (["--since", root], ["--new"]):
        verdict = run_cli_json(home, "audit", "verify", "--strict", *options)
        assert (verdict["rests_on"]["recomputed"], verdict["rests_on"]["verified_before"]) == ([2], root)
    assert get_finding_keys(federation.verify()) == {("evidence", 1, "ann")}
    malicious_coordinator.run_forged_model_round(federation)
    assert get_finding_keys(federation.verify(only_new=True)) == {("aggregate", 3, None)}


def test_incremental_audit_does_not_start_from_failed_audit(federation):
    malicious_coordinator.run_forged_model_round(federation)
    assert not federation.verify().ok and not federation.verify(only_new=True).ok
