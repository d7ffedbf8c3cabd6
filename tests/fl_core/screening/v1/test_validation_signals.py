"""Version 1's signals from a validation set, and its custom signals."""

import numpy as np
import pytest

from fedledger import Asserted, Validation
from fl_core.screening.v1 import BUILT_IN_SIGNALS, compute_score
from tests.support.screening import (
    SETTINGS,
    generate_similar_updates,
    list_excluded_clients,
    measure_signals,
    score_updates,
)


def build_task(classes, rows=300):
    """Return a linear classifier's validation set, a partly trained base model, and an honest training step."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 0.35, (classes, 40))
    labels = np.arange(rows) % classes
    features = centers[labels] + rng.normal(size=(rows, 40))
    validation = Validation(lambda model: features @ model["w"].T + model["b"], labels)
    return validation, {"w": 0.5 * centers, "b": np.zeros(classes)}, 0.3 * centers


def build_trained_models(base, steps, bias=0.0):
    rng = np.random.default_rng(1)
    return [
        {"w": base["w"] + step + rng.normal(0, 0.03, step.shape), "b": rng.normal(0, bias, len(step))} for step in steps
    ]


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_flipped_labels_are_excluded_and_skewed_labels_are_not(classes):
    validation, base, step = build_task(classes)
    models = build_trained_models(base, [step] * 7 + [np.roll(step, 1, axis=0) - step] * 3, bias=0.5)
    assert list_excluded_clients(models, base, validation=validation, rounds=3) == [7, 8, 9]


def test_bias_shift_does_not_change_skew_corrected_signals():
    validation, base, step = build_task(3)
    models = [model | {"pad": np.full(1, 50.0 + n)} for n, model in enumerate(build_trained_models(base, [step] * 5))]
    base |= {"pad": np.zeros(1)}
    before = measure_signals(models, base, validation=validation).values[0]
    models[0]["b"] = np.array([30.0, 0, -30])
    after = measure_signals(models, base, validation=validation).values[0]
    assert validation.quality(models[0])["accuracy"] == 333_333
    for name in ("harm", "erosion", "margin_lost", "setback"):
        assert after[name] == before[name]


def test_small_sign_flipped_step_reduces_share_without_penalty():
    validation, base, step = build_task(3)
    scores = score_updates(
        build_trained_models(base, [step] * 7 + [-0.3 * step]), base, validation=validation, rounds=4
    )
    assert [result.share for result in scores] == [1000] * 7 + [50]
    assert scores[7].score == 1000


def test_single_class_validation_set_is_ignored_with_warning(caplog):
    models = generate_similar_updates(6, size=20)
    rows = np.random.default_rng(0).normal(size=(50, 20))
    one_class = Validation(lambda weights: rows @ weights["w"], np.zeros(50))
    assert measure_signals(models, validation=one_class) == measure_signals(models)
    assert "all of one class" in caplog.text


def test_plain_loss_excludes_sign_flipped_update():
    validation = Validation(loss=lambda model: np.mean((model["w"] - 1) ** 2))
    updates = 1 + 0.3 * generate_similar_updates(6)
    updates[5] *= -1
    assert list_excluded_clients(updates) == []
    assert list_excluded_clients(updates, validation=validation) == [5]
    assert validation.quality({"w": np.full(3, 3.0)}) == {"loss": 4_000_000}


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_model_with_non_finite_predictions_is_excluded(non_finite):
    labels = np.arange(20) % 2
    updates = generate_similar_updates(5)

    def predict(model):
        return np.eye(2)[labels] + (non_finite if model["w"][0] == updates[4, 0] else 0)

    assert list_excluded_clients(updates, validation=Validation(predict, labels), rounds=2) == [4]
    assert list_excluded_clients(updates, validation=Validation(loss=lambda model: predict(model).mean())) == [4]


def test_recomputable_values_ignore_validation_and_custom_signals():
    validation, base, step = build_task(3)
    models = build_trained_models(base, [step] * 5 + [-step])
    full = None
    for _ in range(3):
        previous = full and full.values
        full = measure_signals(models, base, previous=previous, validation=validation, extra=[Asserted("x", {1: 900})])
        recomputable = measure_signals(models, base, previous=previous)
        assert recomputable.signals == [signal for signal in full.signals if signal.recomputable]
        assert all(
            row.items() <= full_row.items() for row, full_row in zip(recomputable.values, full.values, strict=True)
        )


def test_omitting_asserted_signals_never_lowers_score_or_share():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        values = {name: int(rng.integers(-1000, 9000) // rng.choice([1, 10, 100])) for name in BUILT_IN_SIGNALS}
        values["copy"] = int(rng.random() < 0.1)
        recomputable = {name: value for name, value in values.items() if BUILT_IN_SIGNALS[name].recomputable}
        with_all = compute_score(values, SETTINGS)
        without = compute_score(recomputable, SETTINGS)
        assert 0 <= with_all.score <= without.score <= 1000
        assert 1 <= with_all.share <= without.share <= 1000


def test_custom_signal_is_recorded_and_scored_from_stored_value():
    screening = measure_signals(generate_similar_updates(3), extra=[Asserted("device-health", {1: 800}, version=3)])
    assert vars(screening.signals[-1]) == {
        "name": "custom.device-health",
        "version": 3,
        "recomputable": False,
        "tolerance": 0,
    }
    result = compute_score(screening.values[1], SETTINGS)
    assert (result.score, result.reasons) == (200, ("flagged by the signal device-health",))


def test_batch_norm_statistics_are_evaluated_at_one_tenth():
    evaluated = []
    validation = Validation(loss=lambda model: evaluated.append((model["w"][0], model["bn.running_var"][0])) or 0)
    base = {"w": np.zeros(1), "bn.running_var": np.ones(1)}
    measure_signals([{"w": np.ones(1), "bn.running_var": np.full(1, 11.0)}] * 3, base, validation=validation)
    assert evaluated == [(1, pytest.approx(2))] * 3
