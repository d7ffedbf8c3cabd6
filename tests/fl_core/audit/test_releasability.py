"""Every command that reports whether a model is releasable gives the same result."""

import json
import time
from base64 import b64decode
from datetime import timedelta
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedledger import Federation, FedLedgerError, Policy, attest, audit_model, export_bundle, export_model
from fedledger.auditing import sign_history_root, verify_model
from fl_core.model.checkpoints import RECOVERY_ATTACHMENT, get_checkpoint
from fl_core.model.lineage import find_dependencies, find_dependents
from ledger.records.commands import Initialize, Publish
from ledger.records.signed import Record
from tests.fl_core.audit.test_versions import LATER_SCREENING, install_later_release
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json
from tests.support.disputes import build_attestation, send_dispute
from tests.support.malicious_coordinator import approve_proposal
from tests.support.record_builder import forge_record, read_chain_records

DAY = timedelta(days=1)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "history.zip"


def get_codes(result):
    if isinstance(result, dict):
        return [reason["code"] for reason in result["reasons"]]
    return [reason.code for reason in result.reasons]


def shift_clock(module, offset):
    """Patch the `time` module as `module` sees it."""
    now_ns = time.time_ns() + int(offset.total_seconds()) * 10**9
    return patch(f"{module}.time", **{"time_ns.return_value": now_ns})


def leave_pending(federation):
    malicious_coordinator.run_round(federation)


def finalize_rounds(federation):
    attest(federation.as_member("south"))


def dispute_an_ancestor(federation):
    malicious_coordinator.run_round(federation)
    finalize_rounds(federation)
    send_dispute(federation, "west", 1)


@pytest.mark.parametrize(
    ("prepare", "expected"), [(finalize_rounds, []), (leave_pending, ["pending"]), (dispute_an_ancestor, ["disputed"])]
)
def test_every_command_gives_the_same_reasons(federation, home, file, prepare, expected):
    prepare(federation)
    assert get_codes(run_cli_json(home, "status")["head"]["releasability"]) == expected
    assert get_codes(run_cli_json(home, "model", "export", file, "--force")["releasability"]) == expected
    assert get_codes(audit_model(federation, file).releasability) == expected
    assert get_codes(run_cli_json(home, "model", "verify", file, status=1 if expected else 0)) == expected
    outputs = [
        run_cli(home, "status").stdout,
        run_cli(home, "model", "export", file, "--force").stdout,
        run_cli(home, "audit", "model", file, status=int(expected == ["disputed"])).stdout,
        run_cli(home, "model", "verify", file, status=1 if expected else 0).stdout,
    ]
    for output in outputs:
        assert all(f"[{code}]" in output for code in expected)
    assert [("\nOK" in output) for output in outputs[2:]] == [not expected] * 2


def test_rolled_back_model_is_not_releasable_and_its_ancestor_is(federation, home, file, tmp_path):
    export_model(federation, tmp_path / "ancestor.safetensors")
    malicious_coordinator.run_round(federation)
    finalize_rounds(federation)
    export_model(federation, file)
    assert verify_model(federation, tmp_path / "ancestor.safetensors").ok
    approve_proposal(federation, federation.rollback(1, reason="drill"))
    output = run_cli(home, "audit", "model", file).stdout
    assert "NOT RELEASABLE:\n  [superseded] round 2" in output and "OK" not in output
    assert get_codes(run_cli_json(home, "model", "verify", file, status=1)) == ["superseded"]


def test_repudiated_model_is_not_releasable(federation, file):
    finalize_rounds(federation)
    export_model(federation, file)
    approve_proposal(federation, federation.council.repudiate(round=1, reason="false"))
    assert get_codes(verify_model(federation, file)) == ["repudiated", "superseded"]


def test_false_model_with_a_colluding_quorum_fails_the_audit(federation, file):
    malicious_coordinator.run_forged_model_round(federation)
    federation.as_member("south").actor.send(build_attestation(federation, 2, agrees=True))
    export_model(federation, file)
    assert get_codes(verify_model(federation, file)) == ["audit-failed"]


def test_forged_attestation_does_not_count_towards_finality(federation, file):
    record = malicious_coordinator.sign_command(federation, build_attestation(federation, 1, agrees=True), "south")
    malicious_coordinator.append_unchecked(
        federation, forge_record(record, federation.as_member("south").actor.get_signing_key())
    )
    assert export_model(federation, file).standing == "final"
    result = verify_model(federation, file)
    assert get_codes(result) == ["pending", "audit-failed"]
    assert result.verdict.rests_on.forged_attestations == {1: ["south"]}


def test_bundle_without_tensors_needs_a_quorum_on_every_dependency(federation, file, bundle):
    malicious_coordinator.run_round(federation)
    federation.as_member("south").actor.send(build_attestation(federation, 2, agrees=True))
    export_model(federation, file)
    assert verify_model(federation, file).ok
    export_bundle(federation, bundle)
    assert [(reason.code, reason.rounds) for reason in verify_model(bundle, file).reasons] == [("unaudited", [1])]
    finalize_rounds(federation)
    export_bundle(federation, bundle)
    assert verify_model(bundle, file).ok


def test_unreadable_recipe_does_not_hide_a_disputed_source(federation):
    approve_proposal(federation, federation.forensics.recover("eve").proposal)
    send_dispute(federation, "west", 1)
    with federation.ledger.open_view() as view:
        federation.ledger.evidence.delete(get_checkpoint(view.state).get_attachment_digests()[RECOVERY_ATTACHMENT])
    assert federation.head.doubtful == [1]


def test_max_age_rejects_a_stale_bundle_that_hides_a_rollback(federation, home, file, bundle):
    finalize_rounds(federation)
    export_model(federation, file)
    export_bundle(federation, bundle)
    approve_proposal(federation, federation.rollback(0, reason="poison"))
    arguments = ["model", "verify", file, "--bundle", bundle]
    with shift_clock("fedledger.auditing.model_verification", 2 * DAY):
        assert run_cli_json(home, *arguments)["ok"] and run_cli_json(home, *arguments, "--max-age", "49h")["ok"]
        assert get_codes(run_cli_json(home, *arguments, "--max-age", "47h", status=1)) == ["stale"]


def test_max_age_accepts_a_fresh_signed_root_and_ignores_future_dates(federation, file, tmp_path):
    finalize_rounds(federation)
    export_model(federation, file)
    with shift_clock("ledger.records.signed", 365 * DAY):
        federation.publish("note", b"postdated")
    root_file = tmp_path / "south.root"
    with shift_clock("ledger.records.signed", 2 * DAY):
        root_file.write_bytes(sign_history_root(federation.as_member("south")))
    with shift_clock("fedledger.auditing.model_verification", 2 * DAY):
        assert get_codes(verify_model(federation, file, max_age=DAY)) == ["stale"]
        assert verify_model(federation, file, max_age=DAY, trust=root_file).ok


def test_max_age_ignores_a_record_with_a_forged_signature(federation, file):
    finalize_rounds(federation)
    export_model(federation, file)
    with shift_clock("ledger.records.signed", 2 * DAY):
        record = malicious_coordinator.sign_command(
            federation, Publish("note", federation.ledger.evidence.put(b"text"))
        )
    malicious_coordinator.append_unchecked(federation, forge_record(record, federation.actor.get_signing_key()))
    with shift_clock("fedledger.auditing.model_verification", 2 * DAY):
        assert get_codes(verify_model(federation, file, max_age=DAY)) == ["audit-failed", "stale"]


def test_model_verify_exits_1_for_a_failed_check_and_2_if_it_cannot_run(federation, home, file, bundle):
    finalize_rounds(federation)
    export_model(federation, file)
    for duration in ("", "0d", "7", "-1h", "1.5h", "9" * 30 + "w"):
        assert "such as 90m" in run_cli(home, "model", "verify", file, "--max-age", duration, status=2).stderr
    with pytest.raises(FedLedgerError, match="max_age"):
        verify_model(federation, file, max_age=3600)
    assert get_codes(run_cli_json(home, "model", "verify", file, "--trust", f"3:{'0' * 64}", status=1)) == [
        "audit-failed"
    ]
    export_bundle(federation, bundle)
    bundle.write_bytes(bundle.read_bytes()[:5000])
    assert get_codes(run_cli_json(home, "model", "verify", file, "--bundle", bundle, status=1)) == ["audit-failed"]
    safetensors.numpy.save_file({"w": np.ones(3)}, file)
    assert get_codes(run_cli_json(home, "model", "verify", file, status=1)) == ["unknown-model"]
    file.write_text("a,b\n")
    run_cli(home, "model", "verify", file, status=2)


def test_approximate_recovery_is_named_for_voters_auditors_and_descendants(federation, home, file):
    malicious_coordinator.run_round(federation)
    proposal = federation.forensics.recover("eve", ban=True, reason="cleanup").proposal
    for arguments in (["proposal", "show", proposal.id], ["status"]):
        assert "an approximate recovery that removes eve from rounds 1-2" in run_cli(home, *arguments).stdout
    approve_proposal(federation, proposal)
    assert "approximate, without eve" in run_cli(home, "audit", "round", 3).stdout
    malicious_coordinator.run_round(federation)
    for number in (3, 4):
        assert "approximate" in run_cli(home, "model", "export", file, "--round", number).stdout
        output = run_cli(home, "audit", "model", file, "--client", "eve").stdout
        assert "The removal of eve is approximate" in output and "No update of eve" not in output
        contribution = audit_model(federation, file, client="eve").client
        assert (contribution.included, contribution.approximate) == (None, True)
        envelope = json.loads(file.with_name(f"{file.name}.intoto.json").read_text())
        predicate = json.loads(b64decode(envelope["payload"]))["predicate"]
        assert predicate["approximate"]
        assert predicate["lineage"][1]["recovery"] == {"exact": False, "removed": ["eve"], "replayed_rounds": [1, 2]}


def test_exact_recovery_removes_the_client(federation, home, file):
    proposal = federation.forensics.recover("eve").proposal
    assert "an exact recovery that removes eve" in proposal.actions[0]
    approve_proposal(federation, proposal)
    assert not export_model(federation, file).approximate
    assert "No update of eve is in it." in run_cli(home, "audit", "model", file, "--client", "eve").stdout


def test_find_dependents_is_the_inverse_of_find_dependencies(federation):
    malicious_coordinator.run_round(federation)
    approve_proposal(federation, federation.forensics.recover("eve").proposal)
    malicious_coordinator.run_round(federation)
    approve_proposal(federation, federation.rollback(1, reason="drill"))
    malicious_coordinator.run_round(federation)
    evidence = federation.ledger.evidence

    @given(st.sets(st.integers(0, 5)))
    def check_inverse(rounds):
        expected = {number for number in range(6) if find_dependencies(view.state, evidence, number) & rounds}
        assert find_dependents(view.state, evidence, rounds) == expected

    with federation.ledger.open_view() as view:
        check_inverse()


def test_commands_stay_usable_under_an_unknown_policy_version(federation, home, file, tmp_path):
    finalize_rounds(federation)
    with install_later_release():
        approve_proposal(federation, federation.set_policy(Policy(screening_version=LATER_SCREENING), reason="upgrade"))
        malicious_coordinator.run_round(federation)
        finalize_rounds(federation)
        federation.set_policy(Policy(screening_version=LATER_SCREENING, rate=300), reason="pending")
    assert "needs a later release" in run_cli(home, "status").stdout
    assert "share unknown" in run_cli(home, "audit", "round", 2).stdout
    run_cli(home, "model", "export", file)
    run_cli(home, "report", tmp_path / "report.html")
    audit = run_cli_json(home, "audit", "model", file)
    assert audit["checkpoint"]["policy"] is None and get_codes(audit["releasability"]) == ["unaudited"]
    assert "Upgrade fedledger" in run_cli(home, "model", "verify", file, status=1).stdout


def test_repudiated_initial_model_is_not_releasable_and_its_replacement_is(tmp_path, file):
    federation = Federation.create(tmp_path / "home", {"w": np.zeros(4)})
    export_model(federation, file)
    assert verify_model(federation, file).ok
    commands = [type(Record.parse(committed.record).body) for committed in read_chain_records(federation.ledger.chain)]
    federation.council.repudiate(record=commands.index(Initialize), reason="false")
    federation.council.adopt({"w": np.ones(4)}, parent=0, reason="replacement")
    assert get_codes(verify_model(federation, file)) == ["repudiated"]
    export_model(federation, file)
    assert verify_model(federation, file).ok
