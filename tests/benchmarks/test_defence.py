import json

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import defence
from benchmarks.defence_parts import PARTS
from benchmarks.defence_splits import SOURCES, build_experiment, list_splits


def test_every_split_has_its_own_seed():
    seeds = [split.seed for repetition in range(3) for split in list_splits(0, repetition)]
    assert seeds == list(range(len(seeds)))


@pytest.mark.parametrize("part", PARTS)
def test_every_case_has_trials_and_data_filter_keeps_their_seeds(part):
    plan = defence.plan_part(PARTS[part], list(SOURCES), 0, 1)
    filtered = defence.plan_part(PARTS[part], ["digits"], 0, 1)
    for case, trials in plan.items():
        assert len(trials) >= 2
        assert filtered[case] == [trial for trial in trials if trial.split.data == "digits"]


@pytest.mark.slow
def test_inverted_site_is_in_validation_only_if_covered():
    splits = [split for split in list_splits(0, 0) if split.data == "digits" and "inverted" in split.layout]
    for split, expected_fraction in zip(splits, (1 / 8, 0), strict=True):
        experiment = build_experiment(split)
        # The top left pixel of every digit is blank.
        is_inverted = [bool((rows.features[:, 0] > 0).all()) for rows in experiment.clients.values()]
        assert is_inverted == [True] + [False] * 7
        assert np.mean(experiment.dataset.validation.features[:, 0] > 0) == pytest.approx(expected_fraction, abs=0.01)


@pytest.mark.slow
def test_resume_file_supplies_the_report(tmp_path):
    plan = defence.plan_part(PARTS["targeted"], ["digits"], 0, 1)
    trial = next(trial for trial in defence.list_trials({"targeted": plan}) if trial.defence == "fedavg")
    path = tmp_path / "trials.jsonl"
    outcomes = defence.run_trials([trial._replace(defence="screening"), trial], 1, path)
    assert defence.read_outcomes(path) == outcomes
    arguments = ["--part", "targeted", "--data", "digits", "--resume", str(path), "--report-only"]
    screening, fedavg = outcomes.values()
    table = CliRunner().invoke(defence.main, arguments).output
    assert f"| `targeted-flip` | screening | 1 | {screening.loss:z.1f} / {screening.loss:z.1f} |" in table
    assert f"| {fedavg.loss:z.1f} / {fedavg.loss:z.1f} |" in table
    assert len(json.loads(CliRunner().invoke(defence.main, [*arguments, "--json"]).output)["trials"]) == 2
