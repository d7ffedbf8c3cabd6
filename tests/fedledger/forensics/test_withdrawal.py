"""Withdrawal of a client: one proposal bans it, recovers without it, and prunes its tensors alone."""

import pytest

from fedledger import FedLedgerError, Policy, attest, export_bundle, verify
from fl_core.model import tensors
from ledger.records.encoding import sha256
from ledger.records.screening_report import decode_screening_report
from tests.support.cli import run_cli
from tests.support.rounds import (
    build_constant_model,
    create_federation_with_clients,
    list_stored_values,
    run_round_with_updates,
    sign_update,
)
from tests.support.training import SITES, SoftmaxTask

LEAVER_VALUES = [101, 103]
OTHER_VALUES = [1, 3]


def create_trained_federation(home, **options):
    federation, _ = create_federation_with_clients(home, **options)
    for value, leaver_value in zip(OTHER_VALUES, LEAVER_VALUES, strict=True):
        run_round_with_updates(federation, {"a": value, "c": leaver_value})
    return federation


def delete_constant_model(federation, value):
    federation.ledger.evidence.delete(sha256(tensors.encode(build_constant_model(value))))


def list_findings(federation):
    return [(finding.rule, finding.round, finding.client) for finding in federation.verify().findings]


def test_tensors_of_the_client_alone_are_deleted_after_calibration(tmp_path):
    federation = create_trained_federation(tmp_path / "home")
    withdrawal = federation.forensics.withdraw_client("c", calibration_rounds=2)
    assert withdrawal.proposal.actions[0] == "ban c"
    assert withdrawal.proposal.actions[2].startswith("after 2 more rounds, delete all update tensors")
    for _ in range(2):
        assert list_stored_values(federation, LEAVER_VALUES) == LEAVER_VALUES
        run_round_with_updates(federation, {"a": 7})
    assert list_stored_values(federation, OTHER_VALUES + LEAVER_VALUES) == OTHER_VALUES

    assert export_bundle(federation, tmp_path / "bundle", with_updates=True).damaged == 0
    for verdict in (federation.verify(), verify(tmp_path / "bundle")):
        assert (verdict.ok, verdict.rests_on.recomputed) == (True, [3, 4, 5])
        assert [(item.topic, item.round) for item in verdict.unchecked] == [("pruned", 1), ("pruned", 2)]
    delete_constant_model(federation, 1)
    assert list_findings(federation) == [("evidence", 1, "a")]


def test_deletion_before_calibration_ends_is_a_finding(tmp_path):
    federation = create_trained_federation(tmp_path)
    federation.forensics.withdraw_client("c")
    delete_constant_model(federation, 101)
    assert list_findings(federation) == [("evidence", 1, "c")]


def test_deletion_waits_for_the_quorum_and_for_each_rounds_attestation(tmp_path):
    federation = create_trained_federation(tmp_path, members=("north", "south"))
    south = federation.as_member("south")
    output = run_cli(tmp_path, "client", "withdraw", "c", "--as", "north").stdout
    assert "is pending" in output and "delete all update tensors" in output
    south.proposals.approve(federation.proposals.all()[-1].id)
    run_round_with_updates(federation, {"a": 7})
    assert list_stored_values(federation, LEAVER_VALUES) == LEAVER_VALUES
    assert {result.outcome for result in attest(south)} == {"co-signed"}
    assert list_stored_values(federation, LEAVER_VALUES) == []
    assert federation.verify().ok and federation.head.releasability.releasable


def test_client_that_is_not_in_the_head_is_withdrawn_without_a_recovery(tmp_path):
    federation = create_trained_federation(tmp_path)
    round_ = federation.open_round()
    round_.submit(sign_update(federation.signer("c"), round_, 105))
    round_.void("no batch records this update")
    federation.rollback(0, ban="c", reason="incident")
    assert federation.forensics.withdraw_client("c").recovery is None
    assert list_stored_values(federation, [*OTHER_VALUES, *LEAVER_VALUES, 105]) == OTHER_VALUES
    assert (federation.head.round, federation.verify().ok) == (0, True)


def test_updates_after_a_reinstatement_and_equal_updates_of_others_are_kept(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "b": 101, "c": 101})
    federation.forensics.withdraw_client("c")
    federation.council.reinstate("c", reason="returns")
    run_round_with_updates(federation, {"a": 1, "c": 103})
    assert list_stored_values(federation, LEAVER_VALUES) == LEAVER_VALUES
    delete_constant_model(federation, 103)
    assert list_findings(federation) == [("evidence", 3, "c")]


def test_second_withdrawal_needs_no_tensors_of_the_first(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    for value in (1, 3):
        run_round_with_updates(federation, {"a": value, "b": value + 50, "c": value + 101})
    for name in "cb":
        federation.forensics.withdraw_client(name, calibration_rounds=1)
        run_round_with_updates(federation, {"a": 7})
    assert list_stored_values(federation, [1, 3, 51, 53, 102, 104]) == [1, 3]
    assert federation.verify().ok


def test_repudiated_withdrawal_deletes_nothing(tmp_path):
    federation = create_trained_federation(tmp_path)
    federation.forensics.withdraw_client("c")
    federation.council.repudiate(record=federation.log(kinds=["ban"])[-1].record, reason="mistake")
    run_round_with_updates(federation, {"a": 7})
    assert list_stored_values(federation, LEAVER_VALUES) == LEAVER_VALUES


def test_printed_prune_command_deletes_the_earlier_models(tmp_path):
    federation = create_trained_federation(tmp_path)
    output = run_cli(tmp_path, "client", "withdraw", "c", "--rounds", 0).stdout
    run_cli(tmp_path, *output.rpartition("fedledger ")[2].split())
    with pytest.raises(FedLedgerError, match="prune"):
        federation.model_at(2)
    assert federation.verify().ok


def test_unknown_client_raises(tmp_path):
    with pytest.raises(FedLedgerError, match="no client named 'z'"):
        create_trained_federation(tmp_path).forensics.withdraw_client("z")


@pytest.mark.slow
def test_validation_logits_are_deleted_with_any_tensors_of_their_round(tmp_path):
    task = SoftmaxTask()
    federation = task.create_federation(tmp_path / "home", Policy())

    def list_rounds_with_logits():
        with federation.ledger.open_view() as view:
            batches = [batch for number in range(6) for batch, _ in view.records.get_batches(number)]
        evidence = federation.ledger.evidence
        reports = {
            batch.round: decode_screening_report(evidence.get(batch.notes), len(batch.entries)) for batch in batches
        }
        return [number for number, report in reports.items() if evidence.read(bytes.fromhex(report.logits))]

    task.run_rounds(federation, 2, SITES[:-1], task.validation)
    task.run_rounds(federation, 1, SITES, task.validation)
    assert list_rounds_with_logits() == [1, 2, 3]
    federation.forensics.withdraw_client("leaver", calibration_rounds=1)
    task.run_rounds(federation, 1, SITES[:-1], task.validation)
    assert list_rounds_with_logits() == [1, 2, 5]
    federation.council.prune(1, reason="old")
    assert list_rounds_with_logits() == [2, 5]
    assert export_bundle(federation, tmp_path / "bundle", with_updates=True).damaged == 0
    assert federation.verify().ok and verify(tmp_path / "bundle").ok
    assert federation.forensics.trace(task.validation, round=3).skipped == [1]
