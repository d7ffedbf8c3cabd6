"""Frozen tensors are neither sent nor stored again."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedledger
from fedledger import DecodeError, Policy
from fl_core.model import checkpoints, tensors
from fl_core.model.codecs import UpdateDecoder, encode_update
from fl_core.model.model_storage import ModelDelta, read_model_bytes
from ledger.records.references import get_delta_digests
from tests.support.models import (
    add_noise,
    create_federation,
    list_changed_names,
    measure_evidence_bytes,
    run_training_round,
)
from tests.support.rounds import UNSCREENED

FROZEN_BYTES = 1 << 20


def build_adapter_model():
    return {
        "frozen": add_noise(np.zeros((512, 512), "f4"), 0, 1),
        "adapter": np.zeros((4, 64), "f4"),
        "head": np.zeros(8, "f4"),
    }


def train_adapter(model, index):
    return {"adapter": add_noise(model["adapter"], [index, int(abs(model["adapter"]).sum() * 1e6)])}


def get_head_checkpoint(federation):
    with federation.ledger.open_view() as view:
        return checkpoints.get_checkpoint(view.state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "codec"),
    [
        (train_adapter, "plain"),
        (lambda model, index: model | train_adapter(model, index), "plain"),
        (lambda model, index: model | train_adapter(model, index), "int8"),
    ],
)
def test_round_adds_only_adapter_sized_evidence(tmp_path, train, codec):
    initial = build_adapter_model()
    with create_federation(tmp_path, initial, Policy(optimiser="adam")) as federation:
        initial_bytes = measure_evidence_bytes(federation)
        for _ in range(2):
            run_training_round(federation, train, codec=codec)
        assert measure_evidence_bytes(federation) - initial_bytes < FROZEN_BYTES / 16
        assert list_changed_names(initial, federation.model) == ["adapter"]
        assert federation.verify(strict=True).ok


@pytest.mark.slow
def test_delta_checkpoint_exports_and_audits_from_a_bundle(tmp_path):
    with create_federation(tmp_path / "home", build_adapter_model(), UNSCREENED) as federation:
        run_training_round(federation, train_adapter)
        model = run_training_round(federation, lambda model, index: {"head": model["head"] + index}).model
        assert list_changed_names(model, federation.model) == []
        fedledger.export_model(federation, tmp_path / "model.safetensors")
        fedledger.export_bundle(federation, tmp_path / "bundle.zip", with_updates=True)
    assert (tmp_path / "model.safetensors").read_bytes() == tensors.encode(model)
    assert (tmp_path / "bundle.zip").stat().st_size < 1.5 * FROZEN_BYTES
    assert fedledger.verify(tmp_path / "bundle.zip", strict=True).ok
    assert fedledger.verify_model(tmp_path / "bundle.zip", tmp_path / "model.safetensors").ok


def test_audit_finds_a_delta_that_is_not_the_committed_model(tmp_path, monkeypatch):
    def build_forged_delta(evidence, parent, *_):
        return ModelDelta(parent.model, tensors.encode({"head": np.ones(8, "f4")}))

    with create_federation(tmp_path, build_adapter_model(), UNSCREENED) as federation:
        with monkeypatch.context() as patch:
            patch.setattr("fl_core.model.model_storage.build_model_delta", build_forged_delta)
            run_training_round(federation, train_adapter)
        with pytest.raises(DecodeError, match="delta does not produce"):
            read_model_bytes(federation.ledger.evidence, get_head_checkpoint(federation))
        assert [(finding.round, finding.rule) for finding in federation.verify().findings] == [(1, "checkpoint")]


def test_earlier_aggregation_version_stores_whole_models_and_updates(tmp_path):
    policy = Policy(screening=False, aggregation_version=1)
    with create_federation(tmp_path, build_adapter_model(), policy, client_count=1) as federation:
        initial_bytes = measure_evidence_bytes(federation)
        run_training_round(federation, lambda model, index: model | train_adapter(model, index))
        run_training_round(federation, lambda model, index: model | train_adapter(model, index))
        assert get_delta_digests(get_head_checkpoint(federation)) is None
        assert measure_evidence_bytes(federation) - initial_bytes > 2 * FROZEN_BYTES


@pytest.mark.slow
def test_screening_rejects_a_change_to_a_frozen_tensor(tmp_path):
    initial = build_adapter_model()
    with create_federation(tmp_path, initial, client_count=5) as federation, federation.open_round() as round_:
        for index in range(5):
            weights = train_adapter(initial, index) | ({"frozen": -initial["frozen"]} if index == 4 else {})
            client = federation.signer(f"site-{index}")
            round_.submit(client.sign(round_.task, base=initial, weights=weights, samples=10))
        result = round_.close()
    assert list(result.rejected) == ["site-4"]
    assert list_changed_names(initial, result.model) == ["adapter"]


@given(st.sampled_from(["partial-plain", "partial-int8", "partial-top-k"]), st.data())
def test_damaged_partial_update_decodes_to_the_layout_or_raises_decode_error(codec, data):
    base = {"a": np.zeros(9, "f4"), "b": np.zeros(2, "c8"), "c": np.zeros(2, "i8"), "d": np.zeros(3)}
    decoder = UpdateDecoder(tensors.encode(base))
    parts = tensors.decode(encode_update(codec, base, {name: base[name] + 1 for name in "abc"}))
    name = data.draw(st.sampled_from([*parts, "exact/d", "exact/unknown", "unknown"]))
    parts.pop(name, None)
    if data.draw(st.booleans()):
        values = data.draw(st.lists(st.integers(0, 255), max_size=3))
        parts[name] = np.array(values).astype(data.draw(st.sampled_from(["u1", "i1", "f4", "f8"])))
    try:
        weights = decoder.decode(codec, tensors.encode(parts))
    except DecodeError:
        return
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in weights.items()} == {
        name: (tensor.dtype, tensor.shape) for name, tensor in base.items()
    }
