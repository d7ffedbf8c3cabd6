"""What each signal detects in synthetic updates, and which honest updates it leaves alone."""

from functools import partial

import numpy as np
import pytest

from fedledger import Validation
from tests.support import screening
from tests.support.screening import generate_gradients, generate_similar_updates, generate_unit_noise

measure_signals = partial(screening.measure_signals, version=2)
score_updates = partial(screening.score_updates, version=2)
list_excluded_clients = partial(screening.list_excluded_clients, version=2)


def measure_column(name, models, **options):
    return np.array([values[name] for values in measure_signals(models, **options).values])


def generate_layer_gradients(count, feature_scales=1.0, seed=0):
    """Return gradients of a 32 x 48 matrix on 6 rows each, whose input features are multiplied by `feature_scales`."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 32, 6)) @ (rng.normal(size=(count, 6, 48)) * feature_scales)


def test_scaled_update_is_clipped_and_then_excluded():
    *honest, last = generate_gradients(6)
    clipped = score_updates([*honest, 3.75 * last])[5]
    assert (clipped.score, clipped.scale) == (1000, 800_000)
    assert list_excluded_clients([*honest, 10 * last]) == [5]


def test_sample_count_explains_a_proportional_norm():
    *small, large = generate_similar_updates(4)
    result = score_updates([*small, 30 * large], samples=[100, 100, 100, 4000])[3]
    assert (result.score, result.share, result.scale) == (1000, 1000, 1_000_000)


def test_quarantined_majority_does_not_set_the_reference_norm():
    steps = generate_gradients(7)
    assert list_excluded_clients([*steps[:3], *50 * steps[3:]], quarantined={3, 4, 5, 6}) == [3, 4, 5, 6]


def test_slowly_converging_client_keeps_its_reference_norm():
    steps = generate_gradients(6)
    result = score_updates([*steps[:5] / 12, steps[5]], previous=measure_signals(steps).values)[5]
    assert (result.score, result.scale) == (1000, 1_000_000)


@pytest.mark.parametrize("client_count", [1, 2])
def test_round_of_one_or_two_updates_is_clipped_by_previous_norms(client_count):
    steps = generate_gradients(5)
    scores = score_updates([100 * steps[0], steps[1]][:client_count], previous=measure_signals(steps).values)
    assert [result.scale for result in scores] == [pytest.approx(30_000, rel=0.1), 1_000_000][:client_count]


@pytest.mark.parametrize("client_count", [1, 2])
def test_higher_learning_rate_excludes_no_client_of_a_small_round(client_count):
    steps = generate_gradients(client_count)
    assert list_excluded_clients(10 * steps, previous=measure_signals(steps).values) == []


def test_zero_first_update_does_not_clip_the_next():
    assert score_updates([np.ones(9)], previous=measure_signals([np.zeros(9)]).values)[0].scale == 1_000_000


@pytest.mark.parametrize(("variance", "step_scale", "expected"), [(2, 1, []), (2, 30, [5]), (1e6, 1, [5])])
def test_batch_norm_statistics_exclude_only_if_extreme(variance, step_scale, expected):
    models = [{"w": step, "bn.running_var": np.full(4, 0.1)} for step in generate_gradients(6)]
    models[5] = {"w": step_scale * models[5]["w"], "bn.running_var": np.full(4, float(variance))}
    assert list_excluded_clients(models) == expected


@pytest.mark.parametrize(("factor", "noise_norm"), [(1, 0), (1.3, 0), (1, 0.01), (1, 0.15)])
def test_copy_names_its_original(factor, noise_norm):
    steps = generate_gradients(9)
    models = [*steps, factor * steps[2] + noise_norm * generate_unit_noise()]
    assert measure_column("duplicate_of", models).tolist() == [-1] * 9 + [2]


def test_close_update_with_a_structured_difference_is_not_a_copy():
    steps = generate_gradients(10)
    assert list_excluded_clients([*steps[:9], steps[0] + 0.15 * steps[9]]) == []


def test_majority_of_copies_shares_one_weight_without_penalty():
    steps = generate_gradients(4)
    scores = score_updates([*steps, steps[3], steps[3], steps[3]])
    assert [(result.score, result.share) for result in scores[3:]] == [(1000, 1000)] + [(1000, 1)] * 3


def test_whiteness_separates_noise_from_gradients():
    models = [*generate_gradients(5), 2 * generate_unit_noise()]
    whiteness = measure_column("whiteness", models)
    assert whiteness[:5].max() < 500 and whiteness[5] > 950
    assert list_excluded_clients(models) == [5]


@pytest.mark.parametrize(("declared_factor", "expected"), [(1, []), (0, [5]), (0.1, [5]), (10, [5])])
def test_only_a_true_noise_declaration_avoids_exclusion(declared_factor, expected):
    *honest, last = generate_gradients(6)
    models = [*honest, last + 20 * generate_unit_noise()]
    metrics = {5: {"noise_std": round(declared_factor * 20e6 / last.size**0.5)}}
    assert list_excluded_clients(models, metrics=metrics) == expected
    assert score_updates(models, metrics=metrics)[5].scale < 200_000


def test_scaled_gradient_cannot_be_declared_as_noise():
    *honest, last = generate_gradients(6)
    assert list_excluded_clients([*honest, 20 * last], metrics={5: {"noise_std": round(20e6 / last.size**0.5)}}) == [5]


def test_round_in_which_every_client_adds_noise_has_no_penalty():
    models = [step + (5 + index) * generate_unit_noise(index) for index, step in enumerate(generate_gradients(6))]
    assert {result.score for result in score_updates(models, rounds=3)} == {1000}


def test_input_novelty_marks_features_that_peers_lack():
    is_common = np.arange(48) < 24
    models = [*generate_layer_gradients(7, is_common), *generate_layer_gradients(1, ~is_common, seed=1)]
    novelty = measure_column("input_novelty", models)
    assert novelty[:7].max() < 300 and novelty[7] > 900


def test_collusion_marks_a_minority_that_shares_a_sparse_input():
    is_trigger = np.arange(48) == 0
    models = [*generate_layer_gradients(7, ~is_trigger), *generate_layer_gradients(3, 1 + 4 * is_trigger, seed=1)]
    collusion = measure_column("collusion", models)
    assert collusion[:7].max() == 0 and collusion[7:].min() > 800


def test_distant_update_loses_weight_without_penalty():
    unrelated = 2 * generate_similar_updates(1, seed=1)[0]
    scores = score_updates([*generate_similar_updates(7, spread=0.3), unrelated])
    assert [(result.score, result.share) for result in scores] == [(1000, 1000)] * 7 + [(1000, 1)]


def test_opposition_is_positive_only_for_sign_flipped_updates():
    updates = generate_similar_updates(12)
    updates[9:] *= -1
    assert (measure_column("opposition", updates) > 0).tolist() == [False] * 9 + [True] * 3


def test_plain_loss_excludes_an_update_with_excess_loss():
    updates = 1 + 0.3 * generate_similar_updates(6)
    updates[5] *= -1
    scores = score_updates(updates, validation=Validation(loss=lambda model: np.mean((model["w"] - 1) ** 2)))
    assert [result.score for result in scores] == [1000] * 5 + [0]
    assert scores[5].reasons[0].code == "excess_loss"


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_model_with_non_finite_predictions_is_excluded(non_finite):
    labels = np.arange(20) % 2
    updates = generate_similar_updates(5)

    def predict(model):
        return np.eye(2)[labels] + (non_finite if model["w"][0] == updates[4, 0] else 0)

    assert list_excluded_clients(updates, validation=Validation(predict, labels)) == [4]
    assert list_excluded_clients(updates, validation=Validation(loss=lambda model: predict(model).mean())) == [4]


def test_single_class_validation_set_is_ignored_with_warning(caplog):
    models = generate_similar_updates(6, size=20)
    assert measure_signals(models, validation=Validation(lambda model: model["w"], [0] * 20)) == measure_signals(models)
    assert "all of one class" in caplog.text
