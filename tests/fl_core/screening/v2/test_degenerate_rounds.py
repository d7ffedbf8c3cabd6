"""Properties that hold for every round. A NumPy warning, such as one for an overflow or a NaN, fails these tests."""

import numpy as np
import pytest

from fedledger import Validation
from fl_core.screening.v2 import SIGNALS, compute_score
from fl_core.screening.validation_outputs import decode_validation_outputs
from tests.support.screening import SETTINGS, generate_gradients, measure_signals

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ARCHITECTURES = [
    {"w": ()},
    {"w": (0, 3)},
    {"w": (300,)},
    {"w": (3, 8), "empty": (4, 0), "scalar": ()},
    {"w": (16, 8), "output": (2, 16), "bn.running_var": (16,)},
    {"w": (17, 3, 3, 8)},
    {"bn.running_mean": (70,)},
]
LABELS = np.arange(6) % 3


def predict_logits(model):
    values = np.concatenate([[0], *(model[name].astype(float).ravel() for name in sorted(model))])
    return np.resize(values, (len(LABELS), 3))


VALIDATIONS = [None, Validation(predict_logits, LABELS), Validation(loss=lambda model: predict_logits(model).max())]


def generate_models(rng, shapes, dtype, client_count):
    """Return models that are zero, tiny, ordinary or at the limit of `dtype`, some of which are identical."""
    max_value = float((np.finfo if np.issubdtype(dtype, np.floating) else np.iinfo)(dtype).max)
    scales = rng.choice([0, 1e-30, 1, 1, 10, max_value], rng.integers(1, client_count + 1))
    models = [
        {name: np.asarray(scale * rng.uniform(-1, 1, shape)).astype(dtype) for name, shape in shapes.items()}
        for scale in scales
    ]
    return [models[index % len(models)] for index in range(client_count)]


def assert_values_are_valid(result):
    for values in result.values:
        assert all(type(value) is int and abs(value) <= 1_000_000 for value in values.values()), values
        score = compute_score(values, SETTINGS)
        assert 0 <= score.score <= 1000 and 1 <= score.share <= 1000 and 0 <= score.scale <= 1_000_000
    if result.logits:
        decode_validation_outputs(result.logits, len(result.values))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("seed", range(len(ARCHITECTURES) * len(VALIDATIONS)))
def test_degenerate_rounds_give_valid_values_in_any_tensor_order(seed, dtype):
    rng = np.random.default_rng([seed, np.dtype(dtype).itemsize])
    validation_index, architecture_index = divmod(seed, len(ARCHITECTURES))
    client_count = rng.choice([1, 2, 3, 4, 9])
    previous = None
    for _ in range(2):
        models = generate_models(rng, ARCHITECTURES[architecture_index], dtype, client_count)
        options = {
            "version": 2,
            "previous": previous,
            "samples": rng.choice([0, 1, 100, 2**32 - 1], client_count).tolist(),
            "quarantined": np.flatnonzero(rng.random(client_count) < 0.3),
            "metrics": {0: {"noise_std": int(rng.choice([-1, 0, 10**6, 2**62]))}},
            "validation": VALIDATIONS[validation_index],
        }
        result = measure_signals(models, **options)
        assert_values_are_valid(result)
        previous = result.values
    assert measure_signals([dict(reversed(model.items())) for model in models], **options) == result


@pytest.mark.parametrize("client_count", [1, 2, 3, 9])
@pytest.mark.parametrize("step_scale", [0, 1])
def test_identical_updates_get_full_scores(client_count, step_scale):
    models = [step_scale * generate_gradients(1)[0]] * client_count
    for values in measure_signals(models, version=2, validation=VALIDATIONS[1]).values:
        assert compute_score(values, SETTINGS) == compute_score({}, SETTINGS)


@pytest.mark.parametrize("client_count", [2, 4])
@pytest.mark.parametrize("forged_value", [-(2**63), 0, 2**63 - 1])
@pytest.mark.parametrize("name", SIGNALS)
def test_forged_previous_value_does_not_break_the_next_round(name, forged_value, client_count):
    steps = generate_gradients(client_count)
    options = {"version": 2, "validation": VALIDATIONS[1]}
    previous = measure_signals(steps, **options).values
    previous[0][name] = forged_value
    assert_values_are_valid(measure_signals(steps, previous=previous, **options))


@pytest.mark.parametrize("seed", range(5))
def test_rounding_differences_stay_within_each_signals_tolerance(seed):
    steps = generate_gradients(12, seed)
    perturbed = steps * (1 + 1e-9 * np.random.default_rng(seed).normal(size=steps.shape))
    results = [measure_signals(models, version=2, validation=VALIDATIONS[1]) for models in (steps, perturbed)]
    for stored, recomputed in zip(results[0].values, results[1].values, strict=True):
        assert [name for name in SIGNALS if abs(stored[name] - recomputed[name]) > SIGNALS[name].tolerance] == []


@pytest.mark.slow
def test_attackers_are_excluded_among_2000_clients():
    steps = generate_gradients(2000)
    steps[1500] *= 20
    steps[1999] = steps[3]
    result = measure_signals(steps, version=2, validation=VALIDATIONS[1])
    assert_values_are_valid(result)
    scores = [compute_score(values, SETTINGS).score for values in result.values]
    assert [index for index, score in enumerate(scores) if score < 500] == [1500, 1999]
