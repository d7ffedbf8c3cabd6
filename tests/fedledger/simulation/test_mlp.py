import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from fedledger.models.mlp import MLP
from fedledger.tables.rows import Rows, TaskSpec


def generate_rows(task_spec, row_count, seed):
    rng = np.random.default_rng(seed)
    shape = (task_spec.window, task_spec.features) if task_spec.window else (task_spec.features,)
    features = rng.standard_normal((row_count, *shape), np.float32)
    if task_spec.classes:
        return Rows(features, rng.integers(task_spec.classes, size=row_count))
    return Rows(features, 2 * rng.standard_normal(row_count, np.float32))  # errors on both branches of Huber's loss


def compute_reference_loss(network, rows):
    outputs = network(torch.tensor(rows.features).flatten(1))
    if rows.labels.dtype.kind == "f":
        return torch.nn.functional.huber_loss(outputs[:, 0], torch.tensor(rows.labels))
    return torch.nn.functional.cross_entropy(outputs, torch.tensor(rows.labels))


def train_reference(mlp, base, rows, seed):
    layers = [layer for sizes in pairwise(mlp.layer_widths) for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers[:-1])
    network.load_state_dict({name: torch.tensor(array) for name, array in base.items()})
    step_count = max(10, math.ceil(len(rows) / 32))
    for batch in np.resize(np.random.default_rng(seed).permutation(len(rows)), (step_count, 32)):
        network.zero_grad()
        compute_reference_loss(network, rows.take(batch)).backward()
        for parameter in network.parameters():
            parameter.data -= mlp.learning_rate * parameter.grad
    return network.requires_grad_(False)


@pytest.mark.parametrize(
    "mlp",
    [
        MLP(TaskSpec(3, 2)),
        MLP(TaskSpec(3, 7), hidden=(5, 4)),
        MLP(TaskSpec(3, 2), hidden=()),
        MLP(TaskSpec(4, 0)),
        MLP(TaskSpec(4, 0, window=5)),
        MLP(TaskSpec(900, 3)),
    ],
    ids=["binary", "two hidden layers", "linear", "regression", "window", "several stacks"],
)
def test_weights_metrics_and_predictions_match_the_torch_reference(mlp):
    base = mlp.initial_weights(0)
    clients = [generate_rows(mlp.task_spec, row_count, row_count) for row_count in (7, 500, 1, 340)]
    for seed, (weights, metrics) in enumerate(mlp.train(base, clients, range(len(clients)))):
        rows = clients[seed]
        network = train_reference(mlp, base, rows, seed)
        assert list(weights) == list(network.state_dict())
        for name, tensor in network.state_dict().items():
            np.testing.assert_allclose(weights[name], tensor.numpy(), atol=1e-5, strict=True)
        outputs = network(torch.tensor(rows.features).flatten(1)).numpy()
        np.testing.assert_allclose(mlp.predict(weights, rows.features), outputs, atol=1e-4, strict=True)
        expected = {"loss": compute_reference_loss(network, rows).item()}
        if mlp.task_spec.classes:
            expected["accuracy"] = np.mean(outputs.argmax(axis=1) == rows.labels)
        assert metrics == pytest.approx(expected, abs=1e-5)


def test_a_client_result_is_independent_of_the_other_clients():
    mlp = MLP(TaskSpec(6, 3))
    base = mlp.initial_weights(0)
    clients = [generate_rows(mlp.task_spec, row_count, row_count) for row_count in (400, 50, 900)]
    np.testing.assert_equal(mlp.train(base, clients, [1, 2, 3])[0], mlp.train(base, clients[:1], [1])[0])
    np.testing.assert_equal(base, mlp.initial_weights(0))


@pytest.mark.filterwarnings("error")
def test_overflowing_weights_give_non_finite_results_without_a_warning():
    mlp = MLP(TaskSpec(3, 2))
    base = {name: np.full_like(array, 1e30) for name, array in mlp.initial_weights(0).items()}
    rows = generate_rows(mlp.task_spec, 40, 0)
    assert not np.isfinite(mlp.predict(base, rows.features)).all()
    assert math.isnan(mlp.train(base, [rows], [0])[0][1]["loss"])
