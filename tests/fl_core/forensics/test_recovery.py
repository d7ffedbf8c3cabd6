import ml_dtypes
import numpy as np
import pytest

from fedledger import FedLedgerError, Policy
from fl_core.forensics.recovery import rebuild_checkpoint
from fl_core.model import checkpoints, tensors
from fl_core.model.lineage import SourceRound
from ledger.records.actions import AdoptCheckpoint
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import (
    build_constant_model,
    create_federation_with_clients,
    get_constant_value,
    run_round_with_updates,
)


def test_removing_last_round_attackers_is_exact(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd")
    run_round_with_updates(federation, {"a": 1, "b": 1})
    run_round_with_updates(federation, {"a": 1, "b": 3, "c": 1000, "d": 500})
    recovery = run_cli_json(tmp_path, "recover", "--without", "c", "d", "--ban")
    assert (recovery["exact"], recovery["parent"], recovery["head"]["round"]) == (True, 1, 3)
    assert (get_constant_value(federation.model), federation.client("d").status) == (2, "banned")
    verdict = federation.verify()
    assert (verdict.ok, verdict.unchecked) == (True, [])
    with pytest.raises(FedLedgerError, match="nothing to undo"):
        federation.forensics.recover("c")


def test_exact_recovery_restores_optimizer_state(tmp_path):
    policy = Policy(screening=False, optimiser="momentum")
    poisoned, clean = (
        create_federation_with_clients(tmp_path / name, policy=policy)[0] for name in ("poisoned", "clean")
    )
    for federation, extra in ((poisoned, {"c": 99}), (clean, {})):
        run_round_with_updates(federation, {"a": 1, "b": 2})
        run_round_with_updates(federation, {"a": 2, "b": 4} | extra)
    poisoned.forensics.recover("c")
    assert (
        run_round_with_updates(poisoned, {"a": 5}).model["w"].tobytes()
        == run_round_with_updates(clean, {"a": 5}).model["w"].tobytes()
    )


def test_multi_round_poisoning_is_removed_approximately(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, model={"w": np.zeros(2)})
    for _ in range(5):
        # Honest training moves the first weight toward 1, and leaves the second unchanged.
        backdoor_weight = federation.model["w"][1]
        honest = {"w": np.array([1 + federation.head.round / 10, backdoor_weight])}
        run_round_with_updates(federation, {"a": honest, "b": honest, "c": {"w": np.array([-5, backdoor_weight + 3])}})
    assert federation.model["w"][1] == pytest.approx(5)
    assert not federation.forensics.recover("c").exact
    np.testing.assert_allclose(federation.model["w"], [1.4, 0], atol=0.01)
    assert federation.forensics.recover("b").parent == 0
    np.testing.assert_allclose(federation.model["w"], [1.4, 0], atol=0.01)
    assert federation.verify().ok


def test_audit_reports_recovery_that_differs_from_its_recipe(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "c": 9})
    with federation.ledger.open_view() as view:
        decided_entries = [(row.entry, row.decision) for row in view.audit_log.query_updates(round=1)]
        rebuilt = rebuild_checkpoint(
            view.state, federation.ledger.evidence, lambda _: decided_entries, 0, [SourceRound(1, frozenset({2}))]
        )
    forged_model = tensors.encode(build_constant_model(7))
    forged = checkpoints.Checkpoint(
        0, "recovery/1", tensors.compute_model_digest(build_constant_model(7)), rebuilt.checkpoint.attachments
    )
    federation.proposals.propose([AdoptCheckpoint(forged)], "forged recovery", blobs=[forged_model, *rebuilt.blobs])
    assert [finding.rule for finding in federation.verify().findings] == ["recovery"]


def test_recovery_from_pruned_round_raises(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "c": 9})
    federation.council.prune(1, reason="old")
    with pytest.raises(FedLedgerError, match="pruned"):
        federation.forensics.recover("c")
    assert federation.head.round == 1


def test_recovery_after_approximate_removal_of_same_client_is_approximate(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd")
    for _ in range(2):
        run_round_with_updates(federation, {"a": 1, "c": 9})
    assert not federation.forensics.recover("c").exact
    run_round_with_updates(federation, {"a": 1, "c": 9, "d": 5})
    assert not federation.forensics.recover(["c", "d"]).exact
    run_round_with_updates(federation, {"a": 1, "b": 5})
    assert federation.forensics.recover("b").exact
    assert federation.verify().ok


@pytest.mark.parametrize("rule", ["mean", "median", "multi-krum"])
def test_audit_recomputes_recovery_for_every_tensor_dtype(tmp_path, rule):
    def build_model(seed):
        values = np.random.default_rng(seed).random(6)
        return {
            "float16": values.astype(np.float16),
            "bfloat16": values.astype(ml_dtypes.bfloat16),
            "scalar": np.array(values[0]),
            "norm.running_var": values.astype(np.float32),
            "norm.batches": np.array(seed),
        }

    federation, _ = create_federation_with_clients(
        tmp_path, "abcd", build_model(0), Policy(screening=False, rule=rule, optimiser="adam")
    )
    for start in (10, 20):
        run_round_with_updates(federation, {name: build_model(start + index) for index, name in enumerate("abcd")})
    assert not federation.forensics.recover("a").exact
    assert (federation.model["norm.batches"], federation.model["norm.running_var"].min() > 0) == (22, True)
    verdict = federation.verify()
    assert (verdict.ok, verdict.unchecked) == (True, [])


def test_recovery_requires_quorum_with_several_members(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, members=("north", "south"))
    run_round_with_updates(federation, {"a": 1, "c": 9})
    assert "Pause training" in run_cli(tmp_path, "recover", "--without", "c", "--as", "north").stdout
    assert get_constant_value(federation.model) == 5
    federation.as_member("south").proposals.approve(federation.proposals.all()[-1].id)
    assert get_constant_value(federation.model) == 1
