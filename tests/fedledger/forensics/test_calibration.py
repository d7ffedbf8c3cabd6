"""Recoveries that are measured on a validation set, and calibrated by the remaining clients."""

import json

import ml_dtypes
import msgspec
import numpy as np
import pytest

from fedledger import FedLedgerError, Policy, Validation, export_model
from fl_core.forensics.recipes import attach_version_2_recipe, compute_recovery
from fl_core.model import tensors
from fl_core.model.lineage import RecoveryRecipe, SourceRound
from ledger.records.actions import AdoptCheckpoint
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates
from tests.support.training import SITES, TRIGGER_FEATURE, SoftmaxTask

REMAINING_SITES = SITES[:-1]
# Predicts the one label only if the constant model's value exceeds 3.
THRESHOLD_VALIDATION = Validation(lambda weights: weights["w"][:1] - 3, [1])


def list_reason_codes(federation):
    return [reason.code for reason in federation.head.releasability.reasons]


@pytest.fixture
def federation(tmp_path):
    """The head is 5, and the model without c is 1."""
    federation, _ = create_federation_with_clients(tmp_path / "home")
    run_round_with_updates(federation, {"a": 1, "c": 9})
    return federation


def test_candidate_beyond_max_drop_is_refused_and_nothing_is_proposed(federation):
    with pytest.raises(FedLedgerError, match=r"accuracy 0\.0%, against the head's 100\.0%: 100\.0 points worse"):
        federation.forensics.recover("c", ban=True, validation=THRESHOLD_VALIDATION)
    assert (federation.proposals.all(), federation.head.round) == ([], 1)
    recovery = federation.forensics.recover("c", validation=THRESHOLD_VALIDATION, max_drop=100)
    assert (recovery.quality.drop, get_constant_value(federation.model)) == (100, 1)


def test_plain_loss_is_limited_in_percent_of_the_heads_loss(federation):
    with pytest.raises(FedLedgerError, match=r"4\.2 percent worse"):
        federation.forensics.recover("c", validation=Validation(loss=lambda weights: 101 - weights["w"][0]))
    validation = Validation(loss=lambda weights: 405 - weights["w"][0])
    assert federation.forensics.recover("c", validation=validation).quality.drop == pytest.approx(1)


def test_voters_see_the_measurement_or_its_absence(tmp_path, caplog):
    federation, _ = create_federation_with_clients(tmp_path, members=("north", "south"))
    for _ in range(2):
        run_round_with_updates(federation, {"a": 5, "c": 9})
    federation.forensics.recover("c", reason="first", validation=THRESHOLD_VALIDATION)
    assert not caplog.text
    federation.forensics.recover("c", reason="second")
    assert "can be much worse than the head" in caplog.text
    assert [proposal.reason for proposal in federation.as_member("south").proposals.all()] == [
        "first (validation accuracy 100.0%, against the head's 100.0%)",
        "second (not measured on a validation set)",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"validation": "rows.csv"},
        {"max_drop": float("nan")},
        {"max_drop": -1},
        {"calibration_rounds": True},
        {"calibration_rounds": -1},
        {"calibration_rounds": "all"},
    ],
)
def test_invalid_option_is_named(federation, options):
    with pytest.raises(FedLedgerError, match=f"^{next(iter(options))} must be"):
        federation.forensics.recover("c", **options)


def test_model_is_not_releasable_until_calibration_ends(federation, tmp_path):
    recovery = federation.forensics.recover("c", validation=THRESHOLD_VALIDATION, calibration_rounds=2)
    assert "2 calibration rounds" in recovery.proposal.actions[-1]
    assert federation.client("c").status == "banned"
    for remaining_count in (2, 1):
        assert federation.forensics.count_calibration_rounds() == remaining_count
        assert list_reason_codes(federation) == ["calibrating"]
        with pytest.raises(FedLedgerError, match=f"needs {remaining_count} more calibration"):
            export_model(federation, tmp_path / "model.safetensors")
        federation.open_round().void("a void round does not count")
        run_round_with_updates(federation, {"a": 4})
    assert export_model(federation, tmp_path / "model.safetensors").releasability.releasable
    assert federation.verify(strict=True).ok


def test_exact_recovery_needs_no_calibration(federation):
    assert federation.forensics.recover("c", calibration_rounds="auto").calibration_rounds == 0
    assert list_reason_codes(federation) == []


def test_recovery_version_1_has_no_calibration(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy(screening=False, recovery_version=1))
    run_round_with_updates(federation, {"a": 1, "c": 9})
    with pytest.raises(FedLedgerError, match="fedledger upgrade"):
        federation.forensics.recover("c", calibration_rounds=1)
    with pytest.raises(FedLedgerError, match="fedledger upgrade"):
        federation.forensics.withdraw_client("c")


@pytest.mark.slow
def test_calibration_approaches_retraining_and_removes_the_backdoor(tmp_path):
    task = SoftmaxTask(has_backdoor=True)
    federation = task.create_federation(tmp_path / "recovered")
    task.run_rounds(federation, 8)
    assert federation.model["w"][TRIGGER_FEATURE, 0] > 0.1
    recovery = federation.forensics.recover("leaver", calibration_rounds="auto")
    assert (recovery.method, recovery.calibration_rounds, recovery.exact) == ("projection", 2, False)
    task.run_rounds(federation, 2, REMAINING_SITES)

    retrained = task.create_federation(tmp_path / "retrained")
    task.run_rounds(retrained, 8, REMAINING_SITES)
    assert task.compute_accuracy(federation.model) >= task.compute_accuracy(retrained.model) - 0.02
    assert not federation.model["w"][TRIGGER_FEATURE].any()
    assert federation.verify(strict=True).rests_on.recomputed == list(range(1, 12))


def test_calibration_recovers_across_pruned_rounds_and_models(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1})
    for value in (2, 3, 4):
        run_round_with_updates(federation, {"a": value, "c": 10 * value})
    federation.council.prune(2, reason="old", keep_every=100)
    recovery = federation.forensics.recover("c", calibration_rounds="auto")
    assert (recovery.parent, recovery.rounds, recovery.calibration_rounds) == (0, [3, 4], 1)
    verdict = federation.verify()
    assert (verdict.ok, verdict.rests_on.recomputed) == (True, [3, 4, 5])


def test_projection_handles_every_kind_of_tensor(tmp_path):
    def build_model(seed):
        values = np.random.default_rng(seed).random(70_000)
        return {
            "large": values.astype(np.float32),
            "bfloat16": values[:6].astype(ml_dtypes.bfloat16),
            "complex": (values[:3] + 1j * values[3:6]).astype(np.complex64),
            "scalar": np.array(values[0]),
            "mask": np.array([0, -np.inf], np.float32),
            "norm.running_var": values[:6].astype(np.float32),
            "norm.batches": np.array(seed),
        }

    federation, _ = create_federation_with_clients(tmp_path, model=build_model(0))
    for start in (10, 20):
        run_round_with_updates(federation, {name: build_model(start + index) for index, name in enumerate("abc")})
    assert federation.forensics.recover("b", calibration_rounds=1).method == "projection"
    model = federation.model
    expected_variance = (build_model(20)["norm.running_var"] + build_model(22)["norm.running_var"]) / 2
    np.testing.assert_allclose(model["norm.running_var"], expected_variance, rtol=1e-6)
    assert (model["norm.batches"], model["mask"].tolist()) == (21, [0, -np.inf])
    assert (model["complex"].imag != build_model(0)["complex"].imag).all()
    assert federation.verify(strict=True).ok
    # Version 2 is frozen: a different digest means that stored recoveries would fail their audits.
    assert federation.head.model == "59b8cca93b6c2dff7a9981017c7cc0f6e3dedf531bb88f32abb53af672dfc97f"


@pytest.mark.parametrize(
    ("recovery_version", "forgery", "rule"),
    [(2, "model", "recovery"), (2, "target", "checkpoint"), (1, "version", "checkpoint")],
)
def test_audit_reports_forged_projection(tmp_path, recovery_version, forgery, rule):
    policy = Policy(screening=False, recovery_version=recovery_version)
    federation, _ = create_federation_with_clients(tmp_path, policy=policy)
    run_round_with_updates(federation, {"a": 1, "c": 9})
    recipe = RecoveryRecipe(2, (SourceRound(1, frozenset({2})),), exact=False, target=1)
    with federation.ledger.open_view() as view:
        rebuilt = compute_recovery(view.state, federation.ledger.evidence, view.records.get_decisions, 0, recipe)
    if forgery == "target":
        rebuilt = attach_version_2_recipe(rebuilt, msgspec.structs.replace(recipe, target=2))
    checkpoint = rebuilt.checkpoint
    if forgery == "model":
        checkpoint = msgspec.structs.replace(checkpoint, model=tensors.compute_model_digest(federation.model_at(0)))
    federation.proposals.propose([AdoptCheckpoint(checkpoint)], "forged", blobs=rebuilt.blobs)
    assert [finding.rule for finding in federation.verify().findings] == [rule]


@pytest.fixture
def simulated_home(tmp_path):
    """Only the site "rare" has the class 2."""
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    rows = [
        f"{'rare' if label == 2 else f'site-{rng.integers(3)}'},{x:.3f},{y:.3f},{label}"
        for label, (x, y) in zip(labels, rng.normal(2 * np.eye(3)[labels, :2], 0.6), strict=True)
    ]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["site,x,y,label", *rows]))
    home = tmp_path / "home"
    run_cli(home, "deploy")
    run_cli(
        home, "run", "--data", table, "--label", "label", "--client-column", "site", "--rounds", 8, "--no-screening"
    )
    return home


@pytest.mark.slow
def test_cli_measures_and_calibrates_with_the_last_runs_table(simulated_home):
    assert "Nothing was proposed" in run_cli(simulated_home, "recover", "--without", "rare", status=2).stderr
    result = run_cli_json(simulated_home, "client", "withdraw", "site-0")
    assert (result["calibration"]["simulated_rounds"], result["calibration"]["remaining_rounds"]) == (2, 0)
    assert result["head"]["round"] == 11
    assert "validation accuracy" in result["proposal"]["reason"]
    verdict = run_cli_json(simulated_home, "audit", "verify")
    assert [(item["topic"], item["round"]) for item in verdict["unchecked"] if item["topic"] != "asserted"] == [
        ("pruned", number) for number in range(1, 9)
    ]
    output = run_cli(simulated_home, "recover", "--without", "rare", "--calibrate", "--rounds", 1).stdout
    assert "After 1 simulated calibration round(s)" in output


@pytest.mark.slow
def test_cli_applies_only_an_explicit_limit_to_banned_clients(simulated_home):
    run_cli(simulated_home, "client", "ban", "rare", "--reason", "poisoning")
    run_cli(simulated_home, "recover", "--without", "rare", "--max-drop", 2, status=2)
    assert "That is a large drop" in run_cli(simulated_home, "recover", "--without", "rare").stdout


@pytest.mark.slow
def test_cli_warns_of_a_moved_table_and_takes_validation_rows(simulated_home, tmp_path):
    table = (tmp_path / "table.csv").rename(tmp_path / "moved.csv")
    result = run_cli(simulated_home, "recover", "--without", "rare", "--data", table, status=2)
    assert "table.csv is not a file" in result.stderr and "Nothing was proposed" in result.stderr
    result = run_cli(simulated_home, "recover", "--without", "rare", "--calibrate", "--json")
    assert json.loads(result.stdout)["calibration"] == {"simulated_rounds": 0, "quality": None, "remaining_rounds": 2}


@pytest.mark.slow
def test_cli_measures_a_constant_offset_in_a_regression_model(tmp_path):
    """The feature is noise, so removing the site "high" changes the offset of the errors, and not their variance."""
    rng = np.random.default_rng(0)
    rows = [f"{site},{rng.normal():.3f},{rng.normal(mean):.3f}" for site, mean in [("low", -5), ("high", 5)] * 200]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["site,x,target", *rows]))
    home = tmp_path / "home"
    run_cli(home, "deploy")
    options = ["--label", "target", "--regression", "--client-column", "site", "--rounds", 1]
    run_cli(home, "run", "--data", table, *options)
    for data_options in ([], ["--data", table]):
        assert "Nothing was proposed" in run_cli(home, "recover", "--without", "high", *data_options, status=2).stderr
    assert run_cli_json(home, "audit", "verify", "--validation", table)["ok"]
