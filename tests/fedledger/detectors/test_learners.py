import json

import numpy as np
import pytest
import torch

from fedledger.detectors import build_learner, restore_learner
from fedledger.detectors.class_balance import ClassBalancer
from fedledger.tables.rows import Rows, TaskSpec
from ledger.errors import FedLedgerError

FLOWS = TaskSpec(4, 3)
STREAMS = TaskSpec(4, 3, window=7)
LIFE = TaskSpec(4, 0, window=7)
MODEL_CASES = [
    ("cnn-lstm", FLOWS),
    ("cnn-lstm-transformer", STREAMS),
    ("hybrid", FLOWS),
    ("hybrid", STREAMS),
    ("life-lstm", LIFE),
    ("life-transformer", LIFE),
]


def generate_rows(task_spec, row_count, seed):
    shape = (row_count, task_spec.window, 4) if task_spec.window else (row_count, 4)
    features = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    signal = features[:, -1, 0] if task_spec.window else features[:, 0]
    return Rows(features, np.digitize(signal, [-0.5, 0.5]) if task_spec.classes else signal)


@pytest.mark.parametrize(("name", "task_spec"), MODEL_CASES)
def test_restored_learner_trains_identically(name, task_spec):
    original = build_learner(name, task_spec, generate_rows(task_spec, 16, 0))
    attachments = original.attachments()
    site = restore_learner(name, task_spec, attachments.__getitem__)
    rows = generate_rows(task_spec, 200, 1)
    initial_weights = original.initial_weights(0)

    [(weights, initial_metrics)] = original.train(initial_weights, [rows], [5])
    [(site_weights, _)] = site.train(initial_weights, [rows], [5])
    assert all(np.array_equal(weights[tensor], site_weights[tensor]) for tensor in initial_weights)
    assert np.array_equal(original.predict(weights, rows.features), site.build_predictor(weights)(rows.features))

    for seed in range(4):
        [(weights, final_metrics)] = original.train(weights, [rows], [seed])
    assert final_metrics["loss"] < 0.8 * initial_metrics["loss"]
    assert original.attachments() == attachments


def test_hybrid_weights_contain_only_adapters_and_fusion():
    learner = build_learner("hybrid", FLOWS, generate_rows(FLOWS, 16, 0))
    names = list(learner.initial_weights(0))
    assert names and all(name.endswith((".up", ".down")) or name.startswith("fusion.") for name in names)
    card = json.loads(learner.attachments()["detector.json"])
    assert (card["fitted_on"], card["rows"]) == ("the coordinator's own reference rows", 16)


def test_predictor_is_unaffected_by_later_training():
    rows = generate_rows(FLOWS, 16, 0)
    learner = build_learner("cnn-lstm", FLOWS, rows)
    predict = learner.build_predictor(learner.initial_weights(0))
    before = predict(rows.features)
    learner.train(learner.initial_weights(1), [rows.take(slice(1))], [0])
    assert np.array_equal(predict(rows.features), before)


@pytest.mark.parametrize(
    ("name", "task_spec", "rows", "message"),
    [
        ("resnet", FLOWS, 9, "Choose from"),
        ("life-lstm", FLOWS, 9, "--regression and --window"),
        ("hybrid", LIFE, 9, "predicts classes"),
        ("hybrid", FLOWS, 0, "there are none"),
    ],
)
def test_unsupported_model_or_task_raises(name, task_spec, rows, message):
    with pytest.raises(FedLedgerError, match=message):
        build_learner(name, task_spec, generate_rows(task_spec, rows, 0))


def test_weights_and_attachments_of_another_model_are_rejected():
    rows = generate_rows(FLOWS, 16, 0)
    learner = build_learner("cnn-lstm", FLOWS, rows)
    with pytest.raises(FedLedgerError, match="another model"):
        learner.predict({"w": np.zeros(1)}, rows.features)
    with pytest.raises(FedLedgerError, match="holds cnn-lstm, not hybrid"):
        restore_learner("hybrid", FLOWS, learner.attachments().__getitem__)
    with pytest.raises(FedLedgerError, match=r"no attachment 'detector\.json'"):
        restore_learner("cnn-lstm", FLOWS, {}.get)


def test_rare_classes_are_upweighted_and_oversampled():
    labels = np.repeat([0, 1, 2], [6000, 3990, 10])
    balancer = ClassBalancer.fit(labels, 3)
    assert balancer.class_weights.tolist() == [1, 1, 2]
    assert np.bincount(labels[balancer.resample(labels, np.random.default_rng(0))]) == pytest.approx(
        [6000, 3990, 20], abs=1
    )


@pytest.mark.parametrize(("majority_count", "expected_scale"), [(100, 1), (160, 0.25)])
def test_single_class_client_learning_rate_scales_with_class_imbalance(majority_count, expected_scale):
    rows = Rows(generate_rows(FLOWS, 200, 0).features, (np.arange(200) >= majority_count).astype(np.int64))
    learner = build_learner("cnn-lstm", TaskSpec(4, 2), rows)
    initial_weights = learner.initial_weights(0)
    trained = learner.train(initial_weights, [rows, rows.take(slice(majority_count))], [0, 0])
    mixed, single = (
        max(np.abs(weights[name] - initial_weights[name]).max() for name in initial_weights) for weights, _ in trained
    )
    assert single / mixed == pytest.approx(expected_scale, rel=0.4)


@pytest.mark.parametrize(("name", "task_spec"), MODEL_CASES)
def test_network_moves_all_tensors_to_device(name, task_spec):
    """The meta device substitutes for an accelerator: it computes nothing, and raises on tensors of other devices."""
    network = build_learner(name, task_spec, generate_rows(task_spec, 16, 0)).network.to("meta")
    shape = generate_rows(task_spec, 2, 0).features.shape
    if name == "hybrid":
        shape = (2, task_spec.features * (4 if task_spec.window else 1) + task_spec.classes)
    outputs = network(torch.empty(shape, device="meta"))
    assert (outputs.device.type, outputs.shape) == ("meta", (2, task_spec.output_count))


@pytest.mark.parametrize("attachment_name", ["detector.json", "detector.safetensors", "specialist.ubj"])
def test_corrupted_attachment_raises(attachment_name):
    attachments = build_learner("hybrid", FLOWS, generate_rows(FLOWS, 2, 0)).attachments()
    with pytest.raises(FedLedgerError, match="cannot"):
        restore_learner("hybrid", FLOWS, (attachments | {attachment_name: b"{nonsense"}).get)


def test_invalid_rows_raise():
    rows = generate_rows(FLOWS, 16, 0)
    learner = build_learner("cnn-lstm", FLOWS, rows)
    for invalid_rows, message in [
        (Rows(rows.features[:, :3], rows.labels), "float32"),
        (Rows(rows.features, rows.labels + 0.5), "int64"),
        (Rows(rows.features, rows.labels + 1), "from 0 to 2"),
    ]:
        with pytest.raises(FedLedgerError, match=message):
            learner.train(learner.initial_weights(0), [invalid_rows], [0])
