"""Signals from the norm of an update."""

import ml_dtypes
import numpy as np
import pytest

from fl_core.screening import Baseline, UpdateScore, summarize_update
from tests.support.screening import generate_similar_updates, list_excluded_clients, measure_signals, score_updates

FULL_SCORE = UpdateScore(1000, 1000, 1_000_000, ())


@pytest.mark.parametrize("size", [1, 4, 509, 5000])
@pytest.mark.parametrize("values", [(1,), (1, 2), (1, 2, 3), (0, 1, 2), (-1, 0.5, 2), (2, 2, 2), (0, 0, 0)])
def test_small_rounds_of_constant_updates_get_full_scores(values, size):
    assert score_updates([np.full(size, value, np.float32) for value in values]) == [FULL_SCORE] * len(values)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [(np.float16, 6e4), (ml_dtypes.bfloat16, 3e38), (np.float32, 3e38), (np.float64, 1e308)]
)
def test_max_value_of_each_dtype_is_excluded_without_overflow(dtype, max_value):
    scores = score_updates([np.full(2000, value, dtype) for value in (1, 2, 3, -max_value)])
    assert [result.score for result in scores] == [1000, 1000, 1000, 0]
    assert "times the usual size" in scores[3].reasons[0]


def test_counters_empty_tensors_and_scalars_do_not_affect_scores():
    models = [
        {"w": row, "steps": np.array(steps), "none": np.zeros((0, 3)), "on": np.ones(2, bool), "t": np.array(0.5)}
        for row, steps in zip(generate_similar_updates(3), (1, 2, 10**6), strict=True)
    ]
    assert score_updates(models) == [FULL_SCORE] * 3


def test_integer_model_is_screened():
    assert list_excluded_clients([np.full(5, value, np.uint8) for value in (1, 2, 3, 250)]) == [3]


def test_summary_preserves_norm_exactly_and_angles_approximately():
    first, second = (
        {"a": row[:70_001].reshape(-1, 1), "b": row[70_001:]} for row in generate_similar_updates(2, 200_000)
    )
    baseline = Baseline({name: np.zeros_like(tensor) for name, tensor in first.items()}, b"")
    first_summary = summarize_update(baseline, first)
    second_summary = summarize_update(baseline, second)
    assert first_summary.norm == pytest.approx(
        np.linalg.norm(generate_similar_updates(2, 200_000)[0].astype(float)), rel=1e-5
    )
    cosine = (
        first_summary.sketch
        @ second_summary.sketch
        / np.linalg.norm(first_summary.sketch)
        / np.linalg.norm(second_summary.sketch)
    )
    assert cosine == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_scaled_or_noisy_update_among_five_is_excluded(seed):
    *honest, last = generate_similar_updates(5, spread=0.3, seed=seed)
    assert list_excluded_clients([*honest, 5 * last]) == [4]
    assert list_excluded_clients([*honest, last + np.random.default_rng(99).normal(0, 5, 1000).astype(np.float32)]) == [
        4
    ]


def test_accepted_update_is_clipped():
    result = score_updates([[1.0], [1.5], [2.0], [3.0], [8.0]])[4]
    assert (result.score, result.scale) == (1000, 750_000)


def test_norm_increase_over_own_history_lowers_size_limit():
    updates = generate_similar_updates(9) * np.array([0.5, 0.6, 0.7, 1, 1, 1, 1.5, 1.8, 1], np.float32)[:, None]
    previous = measure_signals(updates).values
    updates[8] *= 5
    assert list_excluded_clients(updates) == []
    assert list_excluded_clients(updates, previous=previous) == [8]


def test_large_client_may_have_larger_norm_but_its_weight_is_capped():
    *small, large = generate_similar_updates(4)
    scores = score_updates([*small, 10 * large], samples=[100, 100, 100, 10_000])
    assert (scores[3].score, scores[3].share) == (1000, 30)
    assert scores[3].scale < 650_000


def test_declared_noise_avoids_exclusion_but_not_clipping():
    *honest, last = generate_similar_updates(6)
    updates = [*honest, last + np.random.default_rng(1).normal(0, 20, 1000).astype(np.float32)]
    assert list_excluded_clients(updates) == [5]
    result = score_updates(updates, metrics={5: {"noise_std": 20_000_000}})[5]
    assert result.score == 1000
    assert result.scale < 120_000


@pytest.mark.parametrize("claim", [{"epsilon": 1}, {"noise_std": 50_000_000}, {"noise_std": 10**18}])
def test_false_noise_declaration_does_not_avoid_exclusion(claim):
    *honest, last = generate_similar_updates(6, spread=0.3)
    assert list_excluded_clients([*honest, 50 * last], metrics={5: claim}) == [5]


def test_zero_update_loses_weight_and_is_not_excluded():
    updates = [*generate_similar_updates(5), np.zeros(1000, np.float32)]
    assert score_updates(updates)[5] == FULL_SCORE
    result = score_updates(updates, rounds=3)[5]
    assert (result.score, result.share) == (600, 10)


def test_quarantined_clients_do_not_affect_peer_median():
    updates = generate_similar_updates(7) * np.array([1, 1, 1, 50, 50, 50, 50], np.float32)[:, None]
    assert list_excluded_clients(updates, quarantined={3, 4, 5, 6}) == [3, 4, 5, 6]
