from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import trim_mean

from fedledger.simulation.baselines import RoundDeltas, aggregate_fedavg, aggregate_fltrust, aggregate_nnm
from fedledger.simulation.comparison import DEFENSES, Experiment
from fedledger.simulation.vectors import flatten_weights
from fedledger.tables.dataset import Recipe
from fedledger.tables.table import Table


def build_round(deltas, server_delta=None):
    return RoundDeltas(np.array(deltas, float), np.ones(len(deltas)), lambda: np.array(server_delta, float))


def build_experiment():
    features = np.random.default_rng(0).normal(size=(4, 300))
    table = Table.from_arrays(dict(zip("abcd", features, strict=True)) | {"y": features.sum(axis=0) > 0})
    return Experiment.from_table(table, Recipe("y"), 4, 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_nnm_matches_its_definition(seed):
    deltas = np.random.default_rng(seed).normal(size=(10, 6))
    mixed = [np.mean(sorted(deltas, key=lambda other: np.linalg.norm(other - row))[:7], axis=0) for row in deltas]
    np.testing.assert_allclose(aggregate_nnm(build_round(deltas)), trim_mean(mixed, 0.3))


def test_nnm_averages_one_or_two_clients():
    assert aggregate_nnm(build_round([[1, 2]])).tolist() == [1, 2]
    assert aggregate_nnm(build_round([[1, 2], [3, 4]])).tolist() == [2, 3]


def test_fltrust_normalizes_deltas_and_ignores_opposing_ones():
    delta = aggregate_fltrust(build_round([[100, 0], [3, 4], [-1, 5], [0, 0]], [2, 0]))
    np.testing.assert_allclose(delta, 2 * (np.array([1, 0]) + 0.6 * np.array([0.6, 0.8])) / 1.6)
    assert not aggregate_fltrust(build_round([[-1, 0]], [2, 0])).any()


@pytest.mark.parametrize("attack", ["inflated-count:0.25+backdoor:0.25", "scaling:0.25:strength=1e300"])
def test_plain_loop_trains_same_model_as_federation(attack):
    experiment = build_experiment()
    on_ledger, plain = (
        flatten_weights(experiment.train_model(defense, experiment.build_adversary(attack), 2).model)
        for defense in (DEFENSES["fedavg"], replace(DEFENSES["fedavg"], baseline_rule=aggregate_fedavg))
    )
    np.testing.assert_allclose(plain, on_ledger, atol=1e-5)


def test_fltrust_learns_under_sign_flipping():
    trial = build_experiment().run_trial(DEFENSES["fltrust"], "sign-flip:0.5:strength=10", 5)
    assert trial.test["accuracy"] > 0.85
