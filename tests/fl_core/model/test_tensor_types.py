"""Non-finite, complex and float8 tensors, through encoding, screening, aggregation, audit and recovery."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger import Policy, Validation
from fl_core.aggregation import Contribution, compute_next_model
from fl_core.model import tensors
from tests.support.models import add_noise, create_federation, list_changed_names, run_training_round
from tests.support.rounds import UNSCREENED, sign_update

FLOAT8_NAMES = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
DTYPES = [
    *map(np.dtype, ["f2", "f4", "f8", "c8", "c16", "i8", "u8", ml_dtypes.bfloat16]),
    *(np.dtype(getattr(ml_dtypes, name)) for name in FLOAT8_NAMES),
]
RULES = ["mean", "median", "trimmed-mean", "multi-krum", "krum", "bulyan"]
OPTIMIZERS = ["none", "momentum", "adam", "yogi", "adagrad"]


@st.composite
def draw_bit_patterns(draw):
    """Draw a tensor with arbitrary bits, which include NaN payloads, infinities and negative zero."""
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.sampled_from([(), (0,), (3,), (2, 2)]))
    byte_count = dtype.itemsize * int(np.prod(shape))
    element = st.sampled_from([0, 0x80, 0x7F, 0xFF, 0xF0]) | st.integers(0, 255)
    return np.frombuffer(bytes(draw(st.lists(element, min_size=byte_count, max_size=byte_count))), dtype).reshape(shape)


def aggregate(policy, base, updates):
    return compute_next_model(policy, base, [Contribution(partial(dict, update), 1) for update in updates])[0]


def build_mixed_model():
    return {
        "weight": add_noise(np.zeros((8, 8), "f4"), 0, 1),
        "mask": np.triu(np.full((4, 4), -np.inf, "f4"), 1),
        "bias": np.array([0, -np.inf, 0], "f4"),
        "spectrum": np.full((2, 3), 1 + 2j, "c8"),
        "precise": np.array(1 - 1j, "c16"),
        "narrow": np.ones(4, ml_dtypes.float8_e4m3fn),
        "sentinel": np.array([np.nan, -0.0]),
        "observer.min_val": np.array(np.inf, "f4"),
    }


def train_mixed_model(model, index):
    return model | {
        "weight": add_noise(model["weight"], index + 1),
        "bias": model["bias"] + np.float32(0.01),
        "spectrum": model["spectrum"] + np.complex64(0.01j * index),
        "precise": model["precise"] + 0.01 * index,
        "narrow": np.full(4, 1.125, ml_dtypes.float8_e4m3fn),
        "observer.min_val": np.array(-1 - index / 100, "f4"),
    }


@given(draw_bit_patterns())
def test_encoding_preserves_bits(tensor):
    data = tensors.encode({"a": tensor, "b": np.ones(1, "u1")})
    assert tensors.is_identical(tensors.decode(data)["a"], tensor)
    assert tensors.is_identical(tensors.TensorLayout(data).read(data)["a"], tensor)


@settings(max_examples=150)
@given(draw_bit_patterns(), st.sampled_from(RULES), st.sampled_from(OPTIMIZERS), st.integers(1, 1_000_000))
def test_unchanged_tensor_stays_bit_identical(constant, rule, optimizer, scale):
    policy = Policy(rule=rule, optimiser=optimizer)
    base = {"constant": constant, "trained": np.zeros(3)}
    whitelist = [
        Contribution(partial(dict, constant=constant.copy(), trained=np.full(3, index + 1.0)), 7 + index, scale)
        for index in range(3)
    ]
    assert list_changed_names(base, compute_next_model(policy, base, whitelist)[0]) == ["trained"]


def test_tensor_that_only_a_later_update_changes_is_aggregated():
    base = {"a": np.zeros(2), "b": np.zeros(2), "c": np.zeros(2)}
    model = aggregate(UNSCREENED, base, [base | {"a": np.full(2, 2.0)}, base | {"b": np.full(2, 4.0)}])
    assert [tensor.tolist() for tensor in model.values()] == [[1, 1], [2, 2], [0, 0]]


def test_momentum_does_not_move_a_tensor_after_it_is_frozen():
    policy = Policy(optimiser="momentum")
    base = {"a": np.zeros(2), "b": np.zeros(2)}
    model, state = compute_next_model(policy, base, [Contribution(partial(dict, a=np.ones(2), b=np.ones(2)), 1)])
    next_model, state = compute_next_model(policy, model, [Contribution(partial(dict, model, a=np.zeros(2)), 1)], state)
    assert list_changed_names(model, next_model) == ["a"]
    assert list(tensors.decode(state)) == ["velocity/a"]


@pytest.mark.parametrize("optimizer", ["none", "adam"])
def test_infinite_element_takes_median_of_a_finite_majority(optimizer):
    base = {"bound": np.full(3, np.inf, "f4")}
    rows = [[-1, 4, 5], [-2, 8, np.inf], [-1e30, np.inf, np.inf]]
    model = aggregate(Policy(optimiser=optimizer), base, [{"bound": np.array(row, "f4")} for row in rows])
    assert model["bound"].tolist() == [-2, 6, np.inf]


@pytest.mark.parametrize("codec", ["plain", "int8", "top-k"])
def test_mixed_model_trains_under_default_policy_and_audits(tmp_path, codec):
    initial = build_mixed_model()
    layouts = set()

    def compute_loss(weights):
        layouts.add(tuple((name, tensor.dtype, tensor.shape) for name, tensor in weights.items()))
        assert weights["mask"][0, 1] == -np.inf
        return 1.0

    with create_federation(tmp_path, initial) as federation:
        model = run_training_round(federation, train_mixed_model, Validation(loss=compute_loss), codec=codec).model
        assert federation.verify(strict=True).ok
    assert layouts == {tuple((name, tensor.dtype, tensor.shape) for name, tensor in initial.items())}
    assert set(initial) - set(list_changed_names(initial, model)) == {"mask", "sentinel"}
    assert model["bias"].tolist() == pytest.approx([0.01, -np.inf, 0.01])
    assert model["spectrum"] == pytest.approx(np.full((2, 3), 1 + 2.01j), abs=2e-3)
    assert model["precise"] == pytest.approx(1.01 - 1j, abs=2e-3)
    assert model["narrow"].tolist() == [1.125] * 4
    assert model["observer.min_val"] == np.float32(-1.01)


@pytest.mark.slow
def test_recovery_keeps_non_finite_and_frozen_tensors(tmp_path):
    initial = build_mixed_model()
    with create_federation(tmp_path, initial, UNSCREENED, client_count=4) as federation:
        for _ in range(2):
            run_training_round(federation, train_mixed_model)
        federation.forensics.recover("site-3")
        assert set(initial) - set(list_changed_names(initial, federation.model)) == {"mask", "sentinel"}
        assert federation.model["observer.min_val"] == pytest.approx(-1.01, abs=0.01)
        assert federation.verify(strict=True).ok


@pytest.mark.parametrize("mask", [[-np.inf, -np.inf], [0, np.inf], [0, np.nan]])
def test_new_non_finite_value_is_rejected(tmp_path, mask):
    with create_federation(tmp_path, {"mask": np.array([0, -np.inf])}) as federation:
        with federation.open_round() as round_:
            round_.submit(sign_update(federation.signer("site-0"), round_, {"mask": np.array(mask)}))
            assert "'mask' is not finite" in round_.close().rejected["site-0"]
        assert federation.verify(strict=True).ok


@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:])
def test_server_optimizer_averages_statistics_in_a_keras_weight_list(optimizer):
    def build_weights(kernel, mean, variance):
        vectors = [np.full(3, value, "f4") for value in (1, 0, mean, variance)]
        return tensors.to_weights([np.full((2, 3), kernel, "f4"), *vectors])

    policy = Policy(optimiser=optimizer, server_learning_rate=2.0)
    model = aggregate(policy, build_weights(0, 0, 0.05), [build_weights(0.25, -0.5, 0.01)])
    assert model["0"].min() > 0.25
    assert model["3"].tolist() == [-0.5] * 3
    assert model["4"] == pytest.approx([0.01] * 3)
