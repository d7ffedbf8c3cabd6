import numpy as np
import pytest

from fedledger import FedLedgerError, Policy
from fl_core.coordinator import round
from fl_core.model import tensors
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates, sign_update


def test_rollback_restores_model_bytes_and_keeps_audit_log(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    models = [run_round_with_updates(federation, {"a": number / 7}).model for number in range(1, 6)]
    federation.ban("b", reason="x")
    assert federation.rollback(to=3, reason="drill").executed
    assert tensors.encode(federation.model) == tensors.encode(models[2])
    assert [federation.round(number).superseded for number in range(1, 6)] == [False] * 3 + [True] * 2
    assert [entry.round for entry in federation.log(kinds=["commit"]) if entry.superseded] == [4, 5]
    assert federation.client("b").status == "banned"
    assert run_round_with_updates(federation, {"a": 1}).number == 6
    assert federation.round(6).parent == 3
    federation.rollback(to=4, reason="the drill is over")
    assert [number for number in range(7) if federation.round(number).superseded] == [5, 6]
    assert federation.verify().ok


@pytest.mark.parametrize(("target", "message"), [(9, "no round 9"), (-1, "no round -1"), (2, "void")])
def test_invalid_rollback_target_changes_no_state(tmp_path, target, message):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1})
    run_round_with_updates(federation, {})
    before = federation.status()
    with pytest.raises(FedLedgerError, match=message):
        federation.rollback(to=target, reason="drill")
    assert federation.status() == before


def test_rollback_to_before_first_accepted_update_of_client(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    for updates in ({"a": 1}, {"a": 2, "b": np.nan}, {"a": 3, "b": 3}, {"a": 4}):
        run_round_with_updates(federation, updates)
    federation.rollback(before="b", ban="b", reason="poison")
    assert (federation.head.round, federation.client("b").status) == (2, "banned")
    with pytest.raises(FedLedgerError, match="nothing to undo"):
        federation.rollback(before="b", reason="again")


def test_a_ban_during_a_round_drops_the_client_and_a_rollback_voids_it(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path)
    round_ = federation.open_round()
    round_.submit_all([sign_update(clients["a"], round_, 1), sign_update(clients["b"], round_, 9)])
    federation.ban("b", reason="x")
    assert get_constant_value(round_.close().model) == 1
    round_ = federation.open_round()
    round_.submit(sign_update(clients["a"], round_, 5))
    federation.rollback(to=0, reason="x")
    result = round_.close()
    assert (result.void, get_constant_value(result.model)) == ("the model was rolled back", 0)
    assert federation.verify().ok


def test_a_ban_after_the_batch_voids_the_round_and_its_reputation(tmp_path, monkeypatch):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy())
    aggregate = round.compute_rule_aggregate

    def ban_during_aggregation(*arguments):
        assert federation.client("c").reputation < 1000
        federation.ban("a", reason="x")
        return aggregate(*arguments)

    monkeypatch.setattr(round, "compute_rule_aggregate", ban_during_aggregation)
    result = run_round_with_updates(federation, {"a": 1, "b": 1.5, "c": np.nan})
    assert "after its batch" in result.void
    assert (federation.head.round, federation.client("c").reputation) == (0, 1000)
    assert federation.verify().ok
