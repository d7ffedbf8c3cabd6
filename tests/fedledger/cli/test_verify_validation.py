"""`audit verify --validation`, which checks the stored validation logits against the updates."""

import numpy as np
import pytest

from fedledger import Policy, Validation, export_bundle
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

pytestmark = pytest.mark.slow

FEATURES = np.random.default_rng(0).normal(size=(400, 4)).round(2).astype(np.float32)
LABELS = (FEATURES.sum(axis=1) > 0).astype(int)


def predict(weights, features):
    return features @ weights["w"]


def predict_negated(weights, features):
    return -predict(weights, features)


def write_table(path, rows=slice(None)):
    np.savetxt(path, np.column_stack([FEATURES, LABELS])[rows], "%g", ",", header="a,b,c,d,y", comments="")
    return path


@pytest.mark.parametrize("features", [FEATURES, None], ids=["features-pinned", "labels-pinned"])
def test_logits_are_checked_with_a_prediction_function(tmp_path, features):
    home = tmp_path / "home"
    federation, _ = create_federation_with_clients(home, "abcd", policy=Policy())
    steps = np.random.default_rng(1).normal(1, 0.3, (4, 4)).astype(np.float32)
    validation = Validation(lambda weights: predict(weights, FEATURES), LABELS, features=features)
    run_round_with_updates(
        federation, {name: {"w": step} for name, step in zip("abcd", steps, strict=True)}, validation
    )
    export_bundle(federation, tmp_path / "history.zip", with_updates=True)
    command = home, "audit", "verify", "--label", "y", "--validation"
    table = write_table(tmp_path / "rows.csv")
    assert run_cli_json(*command, table, "--predict", f"{__name__}:predict", tmp_path / "history.zip")["ok"]
    verdict = run_cli_json(*command, table, "--predict", f"{__name__}:predict_negated", status=1)
    assert {finding["rule"] for finding in verdict["findings"]} == {"logits"}
    other_table = write_table(tmp_path / "other.csv", slice(100))
    assert "No round used" in run_cli(*command, other_table, "--predict", f"{__name__}:predict", status=2).stderr


def test_validation_rows_are_derived_from_the_table_of_a_run(tmp_path):
    home = tmp_path / "home"
    table = write_table(tmp_path / "table.csv")
    run_cli(home, "deploy")
    run_cli(home, "run", "--data", table, "--label", "y", "--clients", 4, "--rounds", 1)
    assert run_cli_json(home, "audit", "verify", "--validation", table)["ok"]
    other_table = write_table(tmp_path / "other.csv", slice(300))
    assert "differ" in run_cli(home, "audit", "verify", "--validation", other_table, status=2).stderr
    assert "go with --validation" in run_cli(home, "audit", "verify", "--label", "y", status=2).stderr
