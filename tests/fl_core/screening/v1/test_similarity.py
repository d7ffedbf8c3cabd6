"""Duplicate detection and opposition, from the directions of the updates."""

import numpy as np
import pytest

from fl_core.screening.v1.similarity import MAX_ALL_PAIRS_UPDATES
from tests.support.screening import generate_similar_updates, list_excluded_clients, measure_signals, score_updates


def generate_noise(shape, noise_std):
    return np.random.default_rng(7).normal(0, noise_std, shape).astype(np.float32)


@pytest.mark.parametrize(("noise_std", "factor"), [(0, 1), (0.01, 1), (0.4, 1), (0, 1.3)])
def test_copies_are_excluded_and_original_keeps_its_weight(noise_std, factor):
    updates = generate_similar_updates(20)
    updates[[5, 11, 19]] = factor * updates[2] + generate_noise((3, 1000), noise_std)
    scores = score_updates(updates)
    assert [number for number, result in enumerate(scores) if result.score < 500] == [5, 11, 19]
    assert (scores[2].score, scores[2].share) == (1000, 1000)
    assert measure_signals(updates).values[5]["twin"] == 2


def test_copies_of_many_different_clients_are_all_excluded():
    updates = generate_similar_updates(20)
    updates[12:] = updates[:8] + generate_noise((8, 1000), 0.01)
    assert list_excluded_clients(updates) == list(range(12, 20))


def test_noisy_colluders_are_excluded_except_the_first():
    updates = generate_similar_updates(20)
    updates[14:] = updates[14] + generate_noise((6, 1000), 0.1)
    assert list_excluded_clients(updates) == [15, 16, 17, 18, 19]


def test_majority_of_copies_shares_one_weight_without_penalty():
    updates = generate_similar_updates(7)
    updates[3:] = updates[3]
    assert [(result.score, result.share) for result in score_updates(updates)] == [(1000, 1000)] * 3 + [(1000, 250)] * 4


@pytest.mark.parametrize("spread", [0.01, 0.1, 0.5])
def test_three_clusters_of_similar_clients_are_not_penalized(spread):
    updates = np.concatenate([generate_similar_updates(4, spread=spread, seed=group) for group in range(3)])
    assert {(result.score, result.share) for result in score_updates(updates, rounds=5)} == {(1000, 1000)}


def test_close_pair_with_difference_in_peer_subspace_is_not_excluded():
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(20, 12))
    coefficients[19] = coefficients[0] + 0.1 * rng.normal(size=12)
    updates = (coefficients @ rng.normal(size=(12, 1000))).astype(np.float32)
    assert measure_signals(updates).values[19]["twin_distance"] < 200
    assert list_excluded_clients(updates) == []


def test_copies_are_found_above_max_all_pairs_updates():
    updates = generate_similar_updates(MAX_ALL_PAIRS_UPDATES + 500, size=600)
    updates[-40:] = updates[:40] + generate_noise((40, 600), 0.1)
    updates[600:900] = updates[50]
    excluded = set(list_excluded_clients(updates))
    noisy_copies = set(range(len(updates) - 40, len(updates)))
    assert excluded - noisy_copies == set(range(600, 900))
    assert len(excluded & noisy_copies) >= 36


def test_sign_flipped_updates_have_positive_opposition_and_no_penalty_without_validation():
    updates = generate_similar_updates(12)
    updates[9:] *= -1
    assert [row["opposition"] > 0 for row in measure_signals(updates).values] == [False] * 9 + [True] * 3
    assert {(result.score, result.share) for result in score_updates(updates, rounds=4)} == {(1000, 1000)}
