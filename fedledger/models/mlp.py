"""Implement the default model: a small multilayer perceptron in NumPy, trained for many clients at once.

Clients' weights are stacked, so that one batched product takes a step of plain SGD for all of them. Activations have
the shape (clients, units, rows): with rows last, reductions over a few classes vectorize.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fedledger.models.learner import TrainingResult
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.model.tensors import ReadOnlyWeights

type Floats = NDArray[np.float32]

_MAX_STACKED_PARAMETERS = 2**17  # 512 KiB, so that a stack and its gradients stay in the CPU cache


@dataclass(frozen=True)
class MLP:
    """Train and run a multilayer perceptron. A window is flattened into one row.

    The weights load into torch's `nn.Sequential(Linear, ReLU, ..., Linear)`.
    """

    task_spec: TaskSpec
    hidden: tuple[int, ...] = (64,)
    batch: int = 32
    min_steps: int = 10  # per round; a round is one epoch if that takes more steps

    @property
    def layer_widths(self) -> list[int]:
        """Return the unit count of each layer, from input to output."""
        return [self.task_spec.features * max(1, self.task_spec.window), *self.hidden, self.task_spec.output_count]

    @property
    def learning_rate(self) -> float:
        """Return a rate that is lower for wide inputs (larger gradients) and regression (higher loss curvature)."""
        return min(0.2, 16 / self.layer_widths[0]) / (1 if self.task_spec.classes else 5)

    @property
    def tensor_names(self) -> list[str]:
        """Return the names of the weight and bias tensors, in layer order."""
        return [f"{2 * layer}.{part}" for layer in range(len(self.hidden) + 1) for part in ("weight", "bias")]

    def initial_weights(self, seed: int) -> ReadOnlyWeights:
        """Return LeCun-normal weights and zero biases for `seed`."""
        rng = np.random.default_rng(seed)
        arrays = []
        for inputs, outputs in pairwise(self.layer_widths):
            arrays += [rng.normal(0, inputs**-0.5, (outputs, inputs)), np.zeros(outputs)]
        return {name: array.astype(np.float32) for name, array in zip(self.tensor_names, arrays, strict=True)}

    def train(
        self, base: ReadOnlyWeights, clients: Sequence[Rows], seeds: Sequence[int], round_number: int = 1
    ) -> list[TrainingResult]:
        """Train each client from `base`. A client's result does not depend on the other clients."""
        largest_first = sorted(range(len(clients)), key=lambda client: -len(clients[client]))
        stack_size = max(1, _MAX_STACKED_PARAMETERS // sum(base[name].size for name in self.tensor_names))
        trained: dict[int, TrainingResult] = {}
        # The products are too small for BLAS threads. A poisoned `base` may overflow, which the coordinator reports.
        with _get_thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            for group in batched(largest_first, stack_size, strict=False):
                stacked = self._run_sgd(
                    base, [clients[client] for client in group], [seeds[client] for client in group]
                )
                for index, client in enumerate(group):
                    weights = {name: stack[index] for name, stack in zip(self.tensor_names, stacked, strict=True)}
                    trained[client] = (weights, self._compute_metrics(weights, clients[client]))
        return [trained[client] for client in range(len(clients))]

    def predict(self, weights: ReadOnlyWeights, features: Floats) -> Floats:
        """Return logits (rows, classes), or for regression the standardized targets (rows, 1)."""
        inputs = np.asarray(features, np.float32).reshape(len(features), self.layer_widths[0])
        with np.errstate(all="ignore"):
            return _compute_activations([weights[name] for name in self.tensor_names], inputs)[-1].T

    def attachments(self) -> dict[str, bytes]:
        """Return no attachments: the MLP has no frozen parts."""
        return {}

    def _run_sgd(self, base: ReadOnlyWeights, clients: Sequence[Rows], seeds: Sequence[int]) -> list[Floats]:
        """Return the stacked trained parameters. `clients` are sorted largest first, so active ones are a prefix."""
        features = np.concatenate([rows.features for rows in clients], dtype=np.float32).reshape(
            -1, self.layer_widths[0]
        )
        labels = np.concatenate([rows.labels for rows in clients])
        stacked = [np.repeat(base[name][None], len(clients), axis=0) for name in self.tensor_names]
        for batches in self._build_batch_schedule([len(rows) for rows in clients], seeds):
            parameters = [stack[: len(batches)] for stack in stacked]
            activations = _compute_activations(parameters, features.take(batches, axis=0))
            step = self._compute_loss_gradient(activations.pop(), labels[batches])
            step *= self.learning_rate / self.batch
            _backpropagate(parameters, activations, step)
        return stacked

    def _build_batch_schedule(self, sizes: Sequence[int], seeds: Sequence[int]) -> list[NDArray[np.int64]]:
        """Return, for each step, the row indices (active clients, batch) to train on."""
        batches = []
        steps = []
        offset = 0
        for size, seed in zip(sizes, seeds, strict=True):
            step_count = max(self.min_steps, math.ceil(size / self.batch))
            batches.append(offset + np.resize(np.random.default_rng(seed).permutation(size), (step_count, self.batch)))
            steps.append(np.arange(step_count))
            offset += size
        step = np.concatenate(steps)
        by_step = np.concatenate(batches)[np.argsort(step, kind="stable")]
        return np.split(by_step, np.cumsum(np.bincount(step))[:-1])

    def _compute_loss_gradient(self, outputs: Floats, labels: NDArray[Any]) -> Floats:
        """Return each row's loss gradient with respect to `outputs`: cross-entropy, or Huber, which bounds the step."""
        if not self.task_spec.classes:
            return np.asarray(np.clip(outputs - labels[:, None], -1, 1, dtype=np.float32))
        gradient: Floats = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        gradient /= gradient.sum(axis=1, keepdims=True)
        gradient -= labels[:, None] == np.arange(self.task_spec.classes)[:, None]
        return gradient

    def _compute_metrics(self, weights: ReadOnlyWeights, rows: Rows) -> dict[str, float]:
        outputs = self.predict(weights, rows.features).T
        if not self.task_spec.classes:
            errors = np.abs(outputs[0] - rows.labels)
            return {"loss": float(np.where(errors < 1, errors**2 / 2, errors - 0.5).mean())}
        shifted = outputs - outputs.max(axis=0)
        losses = np.log(np.exp(shifted).sum(axis=0)) - shifted[rows.labels, np.arange(len(rows))]
        return {"loss": float(losses.mean()), "accuracy": float(np.mean(outputs.argmax(axis=0) == rows.labels))}


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _compute_activations(parameters: Sequence[Floats], inputs: Floats) -> list[Floats]:
    """Return each layer's input and then the output, as (..., units, rows), from `inputs` (..., rows, features)."""
    activations = [inputs.mT]
    for depth, (weight, bias) in enumerate(batched(parameters, 2, strict=True)):
        if depth:
            np.maximum(activations[-1], 0, out=activations[-1])
        outputs = weight @ activations[-1]
        outputs += bias[..., None]
        activations.append(outputs)
    return activations


def _backpropagate(parameters: Sequence[Floats], layer_inputs: Sequence[Floats], step: Floats) -> None:
    """Update `parameters` in place. `step` is the gradient at the output times the learning rate."""
    for depth in reversed(range(len(layer_inputs))):
        weight = parameters[2 * depth]
        bias = parameters[2 * depth + 1]
        weight_step = step @ layer_inputs[depth].mT
        bias -= np.einsum("cur->cu", step)  # faster than sum() over a short axis
        if depth:
            step = weight.mT @ step
            step *= layer_inputs[depth] > 0
        weight -= weight_step
