"""Proposals, votes and the actions that they execute."""

import numpy as np
import pytest

from fedledger import Asserted, Federation, FedLedgerError, Policy, attest, request_seat
from fl_core.model.tensors import compute_model_digest
from ledger.records.relay_file import encode_record_file
from tests.support.rounds import (
    build_constant_model,
    create_federation_with_clients,
    get_constant_value,
    run_round_with_updates,
    sign_update,
)


@pytest.fixture
def members(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path / "home", members=["x", "y", "z"], policy=Policy())
    return [federation.as_member(name) for name in "xyz"]


def test_majority_executes_ban_and_rollback_atomically_once(members):
    x, y, z = members
    run_round_with_updates(x, {"a": 1})
    proposal = x.rollback(to=0, ban="a", reason="poison")
    assert (proposal.status, proposal.waiting_for, proposal.approvals_needed) == ("pending", ["y", "z"], 1)
    assert (x.head.round, x.client("a").status) == (1, "active")
    with pytest.raises(FedLedgerError, match="already approved"):
        x.proposals.approve(proposal.id)
    assert y.proposals.approve(proposal.id[:8]).executed
    assert (x.head.round, x.client("a").status) == (0, "banned")
    with pytest.raises(FedLedgerError, match="already executed"):
        z.proposals.approve(proposal.id)
    assert x.status().rehearsal
    assert x.verify().ok


def test_only_author_can_withdraw_proposal(members):
    x, y, _ = members
    proposal = x.ban("a", reason="mistake")
    with pytest.raises(FedLedgerError, match="Only its author"):
        y.proposals.withdraw(proposal.id)
    x.proposals.withdraw(proposal.id)
    with pytest.raises(FedLedgerError, match="withdrawn"):
        y.proposals.approve(proposal.id)


def test_proposal_lapses_after_membership_change(members, tmp_path):
    x, y, z = members
    ban = x.ban("a", reason="poison")
    with z.ledger.collect_records() as vote:
        z.proposals.approve(ban.id)
    y.proposals.approve(x.council.admit(request_seat(tmp_path / "w", "w"), reason="joins").id)
    assert (x.status().quorum, x.proposals.get(ban.id).status) == (3, "lapsed")
    with pytest.raises(FedLedgerError, match="membership has changed"):
        x.ledger.relay(vote[0])


@pytest.mark.parametrize("quorum", [0, 2, 5])
def test_quorum_must_be_majority_of_members(tmp_path, quorum):
    with pytest.raises(FedLedgerError, match="more than half"):
        Federation.create(tmp_path, members=list("wxyz"), quorum=quorum)


def test_unexecutable_proposal_is_rejected_before_vote(members):
    x = members[0]
    for attempt, expected_message in [
        (lambda: x.council.set_quorum(1, reason="alone"), "more than half"),
        (lambda: x.council.remove("x", reason="leaves"), "coordinator"),
        (lambda: x.ban("a", reason=" "), "reason"),
    ]:
        with pytest.raises(FedLedgerError, match=expected_message):
            attempt()
    assert x.proposals.all() == []


def test_replacing_coordinator_voids_its_open_round(members):
    x, y, z = members
    abandoned_round = x.open_round()
    abandoned_round.submit(sign_update(x.signer("a"), abandoned_round, 9))
    with pytest.raises(FedLedgerError, match="Only the coordinator"):
        y.open_round()
    z.proposals.approve(y.council.set_coordinator("y", reason="x has gone").id)
    assert y.round(1).standing == "void"
    assert get_constant_value(run_round_with_updates(y, {"a": 1}).model) == 1
    assert abandoned_round.close().void
    z.proposals.approve(y.council.remove("x", reason="x has gone").id)
    with pytest.raises(FedLedgerError, match="holds no current key"):
        x.ban("a", reason="revenge")
    assert y.verify().ok


def test_repudiation_reverts_round_and_reputation(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy(rate=1000))
    run_round_with_updates(federation, {"a": 1})
    run_round_with_updates(federation, {"a": 2, "b": 2.5}, signals=[Asserted("slander", {1: 1000})])
    run_round_with_updates(federation, {"a": 3, "c": np.nan})
    assert federation.client("b").status == "quarantined"
    federation.council.repudiate(round=2, reason="false score")
    assert (federation.client("b").status, federation.client("b").reputation) == ("active", 1000)
    assert federation.client("c").status == "quarantined"
    assert (federation.head.round, federation.round(2).standing) == (1, "repudiated")
    with pytest.raises(FedLedgerError, match="repudiated"):
        federation.rollback(to=2, reason="back")


def test_repudiation_reverts_actions(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy())
    run_round_with_updates(federation, {"a": 1, "b": np.nan})
    federation.rollback(to=0, ban="b", reason="unfair")
    federation.council.repudiate(record=federation.log()[-1].record, reason="forged")
    assert (federation.head.round, federation.client("b").status, federation.client("b").reputation) == (
        1,
        "active",
        750,
    )


def test_repudiated_attestation_or_vote_is_not_counted(members):
    x, y, z = members
    run_round_with_updates(x, {"a": 1})
    attest(y)
    assert x.head.standing == "final"
    z.proposals.approve(x.council.repudiate(record=x.log(kinds=["attest"])[-1].record, reason="never checked").id)
    assert (x.head.standing, x.round(1).attested_by) == ("pending", ["x"])
    ban = y.ban("a", reason="forged")
    z.proposals.approve(x.council.repudiate(record=x.log()[-1].record, reason="not y's").id)
    assert x.proposals.get(ban.id).status == "lapsed"
    assert x.verify().ok


def test_adopted_model_gets_next_round_number(members):
    x, y, _ = members
    run_round_with_updates(x, {"a": 1})
    with pytest.raises(FedLedgerError, match="does not fit"):
        x.council.adopt(build_constant_model(7, np.float64), reason="repair")
    y.proposals.approve(x.council.adopt(build_constant_model(7), parent=0, reason="repair").id)
    assert (x.head.round, x.head.standing, get_constant_value(x.model), x.round(1).superseded) == (2, "final", 7, True)


def test_pruning_deletes_only_unreferenced_update_tensors(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "b": 2, "c": 3})
    run_round_with_updates(federation, {"a": 3, "b": 5})
    federation.council.prune(1, reason="retention")
    stored_values = [
        value
        for value in (1, 2, 3, 5)
        if federation.ledger.evidence.read(compute_model_digest(build_constant_model(value)))
    ]
    assert stored_values == [2, 3, 5]
    assert federation.verify().ok


def test_pruning_deletes_unrecorded_updates(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    for values in ((1, 2, 3), (3, 4, 5)):
        with federation.open_round() as round_:
            for name, value in zip("abc", values, strict=True):
                round_.submit(sign_update(federation.signer(name), round_, value))
    run_round_with_updates(federation, {"a": 2})
    (federation.ledger.evidence.directory / "notes.txt").write_text("not evidence")
    federation.council.prune(1, reason="retention")
    stored_values = [
        value
        for value in (1, 2, 3, 4)
        if federation.ledger.evidence.read(compute_model_digest(build_constant_model(value)))
    ]
    assert stored_values == [2, 3, 4]
    assert federation.verify().ok


def test_unreadable_file_in_store_blocks_neither_pruning_nor_rounds(tmp_path, caplog):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "b": 3})
    federation.ledger.evidence.get_path(bytes(32)).mkdir()
    federation.council.prune(1, reason="retention")
    assert "no record names" in caplog.text
    assert federation.ledger.evidence.read(compute_model_digest(build_constant_model(1))) is None
    assert run_round_with_updates(federation, {"a": 5}).accepted == ["a"]


def test_pending_round_cannot_be_pruned(members):
    run_round_with_updates(members[0], {"a": 1})
    with pytest.raises(FedLedgerError, match="final"):
        members[0].council.prune(1, reason="hide it")


def test_default_quorum_adjusts_when_member_is_removed(tmp_path):
    for quorum, expected_quorum in [(3, 2), (4, 3)]:
        federation = Federation.create(tmp_path / str(quorum), members=list("wxyz"), quorum=quorum)
        assert federation.council.remove("z", reason="leaves").actions[1] == f"set the quorum to {expected_quorum}"


def test_relay_continues_after_rejected_record(members):
    x, y, _ = members
    first = x.ban("a", reason="mistake")
    second = x.ban("b", reason="poison")
    with y.ledger.collect_records() as votes:
        y.proposals.approve(first.id)
        y.proposals.approve(second.id)
    x.proposals.withdraw(first.id)
    with pytest.raises(FedLedgerError, match=r"1 of 2 .* withdrawn"):
        x.proposals.relay(encode_record_file(votes))
    assert [client.status for client in x.clients()] == ["active", "banned", "active"]


def test_coordinator_can_rotate_key_during_round(members):
    x = members[0]
    round_ = x.open_round()
    receipt = round_.submit(sign_update(x.signer("a"), round_, 1))
    x.council.rotate_own_key()
    assert round_.close().accepted == ["a"]
    assert x.verify(receipts=[round_.task, receipt]).ok


def test_repudiation_rolls_back_past_repudiated_parent(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    for value in (1, 2, 3):
        run_round_with_updates(federation, {"a": value})
    federation.council.repudiate(round=2, reason="false")
    federation.rollback(to=3, reason="second thoughts")
    federation.council.repudiate(round=3, reason="false too")
    assert federation.head.round == 1


def test_policy_changes_are_selected_by_action_type_and_outcome(members):
    x, y, _ = members
    x.enroll("policy")
    y.proposals.approve(x.ban("policy", reason="policy").id)
    executed = y.proposals.approve(x.set_policy(Policy(rate=400), reason="executed").id)
    x.set_policy(Policy(rate=500), reason="pending")
    assert x.proposals.list_policy_changes() == [executed]
