"""Homes that a release's `fedledger run` trained give the same predictions, verify and continue training."""

import pytest

import fedledger
from tests.compat.observations import describe_home, run_command

HOMES = [("run", "home"), ("run", "private"), ("detector", "cnn-lstm"), ("detector", "hybrid")]


@pytest.mark.parametrize(("fixture_name", "home"), HOMES)
def test_home_verifies_and_predicts_as_released(fixture_name, home, release, working_directory):
    expected = release.extract_fixture(fixture_name, working_directory)[home]
    actual = describe_home(home, expected["last_round"])
    assert actual == {key: expected[key] for key in actual}
    prediction = run_command(home, "predict", "new.csv")
    assert prediction["model"] == expected["prediction"]["model"]
    for row, expected_row in zip(prediction["predictions"], expected["prediction"]["predictions"], strict=True):
        assert {key: row[key] for key in expected_row} == pytest.approx(expected_row, abs=2e-4)


@pytest.mark.parametrize(
    ("fixture_name", "home"), [HOMES[0], *(pytest.param(*home, marks=pytest.mark.slow) for home in HOMES[1:])]
)
def test_run_continues_home(fixture_name, home, release, working_directory):
    expected = release.extract_fixture(fixture_name, working_directory)[home]
    run_command(home, *expected["arguments"], "--rounds", 1)
    verdict = fedledger.verify(home, trust=expected["verdict"]["history"])
    assert verdict.ok
    assert verdict.rests_on.recomputed == [*expected["verdict"]["recomputed"], expected["last_round"] + 1]
    accuracy = run_command(home, "predict", "new.csv")["test"]["accuracy"]
    assert accuracy >= expected["prediction"]["test"]["accuracy"] - 0.1


@pytest.mark.parametrize("home", ["cnn-lstm", "hybrid"])
def test_published_alerts_are_listed_and_reproduced(home, release, working_directory):
    expected_alerts = release.extract_fixture("detector", working_directory)[home]["alerts"]
    for alert, expected in zip(run_command(home, "audit", "alerts")["alerts"], expected_alerts, strict=True):
        assert {key: alert[key] for key in expected} == expected
    new_alerts = run_command(home, "detect", "new.csv", "--floor", "0.4")["alerts"]
    assert [alert["row"] for alert in new_alerts] == [alert["row"] for alert in expected_alerts]
