"""A client converts or rejects its tensors before it signs them."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

from fedledger import FedLedgerError
from fl_core.client.conformance import conform_weights
from fl_core.model.tensors import to_weights
from tests.support.models import add_noise, create_federation, list_changed_names, run_training_round
from tests.support.rounds import UNSCREENED, build_constant_model, get_constant_value

BASE = {"block.weight": np.full((2, 2), 0.1, "f4"), "block.count": np.array(0), "block.mask": np.full(2, -3e38, "f4")}


@pytest.mark.parametrize(
    "name",
    [
        "module.block.weight",
        "_module.block.weight",
        "_orig_mod.block.weight",
        "_orig_mod.module._module.block.weight",
        "block._fsdp_wrapped_module.weight",
    ],
)
def test_wrapper_names_are_removed_or_added(name):
    tensor = np.ones((2, 2), "f4")
    assert list(conform_weights(BASE, {name: tensor})) == ["block.weight"]
    assert list(conform_weights({name: tensor}, {"block.weight": tensor})) == [name]


def test_layer_named_module_keeps_its_name():
    base = {"weight": np.zeros(1), "module.weight": np.zeros(2), "bias": np.zeros(1)}
    assert list(conform_weights(base, {f"_orig_mod.{name}": tensor for name, tensor in base.items()})) == list(base)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ml_dtypes.float8_e5m2])
def test_frozen_tensors_in_another_width_stay_identical(dtype):
    with np.errstate(over="ignore"):
        weights = {name: tensor.astype(dtype) for name, tensor in BASE.items()}
    assert list_changed_names(BASE, conform_weights(BASE, weights)) == []


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "no tensors"),
        ({"other.weight": np.ones((2, 2))}, "has no tensor 'other.weight'"),
        ({"block.weight": np.ones(4)}, r"shape \(4,\), and the round's model has \(2, 2\)"),
        ({"block.weight": np.full((2, 2), 1e300)}, "whose range its values exceed"),
        ({"block.weight": np.ones((2, 2), "c8")}, "dtype complex64"),
        ({"block.weight": np.ones((2, 2), "i1")}, "dtype int8"),
        ({"block.count": np.array(0.5)}, "cannot represent"),
        ({"block.count": np.array(1), "module.block.count": np.array(2)}, "another tensor"),
    ],
)
def test_unconvertible_weights_are_rejected(weights, message):
    with pytest.raises(FedLedgerError, match=message):
        conform_weights(BASE, weights)


def test_extra_state_with_other_strings_is_omitted(caplog):
    base = to_weights({"w": np.zeros(1), "_extra_state": {"device": "cpu", "steps": 0}})
    weights = to_weights({"w": np.ones(1), "_extra_state": {"device": "cuda", "steps": 1}})
    assert list(conform_weights(base, weights)) == ["w"]
    assert "'_extra_state' has other keys" in caplog.text


def test_integer_replaces_a_float_in_extra_state():
    conformed = conform_weights(to_weights({"_extra_state": 0.5}), to_weights({"_extra_state": 0}))["_extra_state/0"]
    assert (conformed.dtype, conformed.item()) == (np.float64, 0)


def test_formatting_costs_no_reputation(tmp_path):
    def train(model, index):
        prefix, dtype = [("module.", "f8"), ("_orig_mod.", "f2"), ("_module.", "f4")][index]
        return {prefix + "w": add_noise(model["w"], index, 0.1).astype(dtype)}

    with create_federation(tmp_path, {"w": np.zeros((8, 8), "f4")}) as federation:
        model = run_training_round(federation, train).model
        assert [client.reputation for client in federation.clients()] == [1000] * 3
    assert model["w"].dtype == np.float32
    assert model["w"].any()


@pytest.mark.parametrize("codec", ["plain", "int8"])
def test_training_in_place_affects_no_other_client(tmp_path, codec):
    with create_federation(tmp_path, build_constant_model(0), UNSCREENED) as federation:
        with federation.open_round() as round_:
            for index in range(3):
                model = round_.model
                model["w"] += 127 * index
                client = federation.signer(f"site-{index}")
                round_.submit(client.sign(round_.task, base=model, weights=model, samples=1, codec=codec))
            assert get_constant_value(round_.close().model) == 127
        assert type(pickle.loads(pickle.dumps(model))) is type(copy.deepcopy(model)) is dict


def test_modified_or_stale_base_is_rejected_before_signing(tmp_path):
    with create_federation(tmp_path, build_constant_model(0), UNSCREENED) as federation:
        with federation.open_round() as round_:
            stale = round_.model
        run_training_round(federation, lambda model, index: build_constant_model(1))
        with federation.open_round() as round_:
            for base in (stale, build_constant_model(2)):
                with pytest.raises(FedLedgerError, match="base is not the model that the task names"):
                    federation.signer("site-0").sign(round_.task, base=base, weights=base, samples=1)
