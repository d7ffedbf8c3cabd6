"""Screening against a client's own history: honest outliers are kept, and attackers that imitate them are excluded."""

import numpy as np
import pytest

from fl_core.screening.v1 import compute_score
from fl_core.screening.v1.sign_correlation import MIN_TRAINED_SIGN_CORRELATION, compute_sign_correlation
from tests.support.screening import (
    SETTINGS,
    generate_gradients,
    generate_similar_updates,
    generate_unit_noise,
    list_excluded_clients,
    measure_signals,
    score_updates,
)


def score_last_round(*rounds, **options):
    values = None
    for updates in rounds:
        values = measure_signals(list(updates), previous=values, **options).values
    return [compute_score(row, SETTINGS) for row in values]


@pytest.mark.parametrize("seed", range(20))
def test_gradient_has_sign_correlation_and_noise_has_none(seed):
    step = generate_gradients(1, seed)[0]
    assert compute_sign_correlation([step]) >= MIN_TRAINED_SIGN_CORRELATION
    assert (
        compute_sign_correlation([generate_unit_noise(seed)])
        == compute_sign_correlation([generate_unit_noise(seed) * step])
        == compute_sign_correlation([generate_unit_noise(seed) * (step > 0.02)])
        == 0
    )


def test_slowly_converging_client_is_clipped_without_penalty():
    steps = generate_gradients(6)
    last = score_last_round(steps, [*steps[:5] / 3, steps[5]], [*steps[:5] / 12, steps[5]])[5]
    assert (last.score, last.scale) == (1000, pytest.approx(250_000, abs=10))


def test_noise_with_previously_typical_norm_is_excluded():
    steps = generate_gradients(5)
    assert score_last_round([*steps, generate_unit_noise()], [*steps / 12, generate_unit_noise()])[5].score == 0


def test_scaled_updates_are_excluded_after_being_a_majority():
    steps = generate_gradients(7) * np.array([1, 1, 1, 1, 1, 10, 10])[:, None, None]
    previous = [*measure_signals(list(steps[:4])).values, *measure_signals(list(steps[4:])).values]
    assert list_excluded_clients(list(steps), previous=previous) == [5, 6]


def test_client_that_was_always_clipped_is_excluded():
    steps = generate_gradients(6) * np.array([1, 1, 1, 1, 1, 10])[:, None, None]
    assert score_last_round(steps, steps / 5, steps / 20)[5].score == 0


@pytest.mark.parametrize("rounds", [1, 2, 5])
def test_scaling_to_an_earlier_norm_is_excluded_in_every_round(rounds):
    steps = generate_gradients(6)
    assert score_last_round(steps, steps / 10, *[[*steps[:5] / 10, steps[5]]] * rounds)[5].score == 0


@pytest.mark.parametrize(("variance", "step", "expected"), [(20, 1, []), (20, 30, [5]), (1e6, 1, [5])])
def test_large_batch_norm_statistics_are_clipped_and_excluded_only_if_extreme(variance, step, expected):
    models = [{"w": row, "bn.running_var": np.full(4, 0.1)} for row in generate_gradients(6)]
    models[5] = {"w": step * models[5]["w"], "bn.running_var": np.full(4, variance / 2)}
    assert list_excluded_clients(models) == expected
    assert score_updates(models)[5].scale < 200_000


@pytest.mark.parametrize("seed", range(5))
def test_sign_correlation_separates_close_client_from_noisy_copy(seed):
    steps = generate_gradients(20, seed)
    assert list_excluded_clients([*steps[:19], steps[0] + 0.15 * steps[19]]) == []
    assert list_excluded_clients([*steps[:19], steps[0] + 0.15 * generate_unit_noise()]) == [19]
    assert list_excluded_clients([*steps[:19], 2 * steps[0] * (1 + 7 * generate_unit_noise())]) == [19]


def test_copy_with_sparse_noise_is_excluded():
    steps = generate_gradients(19)
    assert list_excluded_clients(
        [*steps, steps[0] + 0.4 * generate_unit_noise() * (np.random.default_rng(1).random((40, 50)) < 0.1)]
    ) == [19]


@pytest.mark.parametrize("client_count", [1, 2])
def test_round_of_one_or_two_updates_is_clipped_by_previous_norms(client_count):
    updates = generate_similar_updates(5)
    previous = measure_signals(updates).values
    small_round = [1000 * updates[0], updates[1]][:client_count]
    scores = score_updates(small_round, previous=previous)
    assert scores[0].scale == pytest.approx(3000, rel=0.1)
    assert [result.scale for result in scores[1:]] == [1_000_000] * (client_count - 1)
    assert {result.scale for result in score_updates(updates[:client_count], previous=previous)} == {1_000_000}


@pytest.mark.parametrize("client_count", [2, 5])
@pytest.mark.parametrize("repeats", [1, 3])
def test_update_with_zero_clip_factor_does_not_raise_small_round_bound(client_count, repeats):
    updates = generate_similar_updates(client_count)
    oversized_rounds = [[1e15 * updates[0], *updates[1:]]] * repeats
    scores = score_last_round(updates, *oversized_rounds, [1000 * updates[0], updates[1]])
    assert [result.scale for result in scores] == [pytest.approx(3000, rel=0.1), 1_000_000]


def test_large_update_does_not_mark_the_only_peer_idle():
    updates = generate_similar_updates(2)
    honest = score_last_round(updates, *[[1000 * updates[0], updates[1]]] * 3)[1]
    assert (honest.score, honest.share, honest.reasons) == (1000, 1000, ())


def test_update_with_underflowing_norm_is_not_excluded():
    models = [
        {"w": step * row, "bn.running_var": np.zeros(4)}
        for step, row in zip([0, 0, 1e-30], generate_similar_updates(3), strict=True)
    ]
    assert list_excluded_clients(models) == []


def test_scaled_update_is_excluded_when_statistics_dominate_the_norm():
    models = [{"w": row, "bn.running_var": np.full(4, 20.0)} for row in generate_gradients(6)]
    models[5] = {name: 10 * tensor for name, tensor in models[5].items()}
    assert list_excluded_clients(models) == [5]


def test_zero_first_update_does_not_clip_the_next():
    assert score_last_round([np.zeros(9)], [np.ones(9)])[0].scale == 1_000_000
