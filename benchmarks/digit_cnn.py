"""A small convolutional network for 8x8 images, which trains all clients in one batched computation."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fedledger.models.learner import TrainingResult
from fedledger.tables.rows import Rows
from fl_core.model.tensors import ReadOnlyWeights

_WEIGHT_SHAPES = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "output": (10, 64)}
_STEP_COUNT = 8
_BATCH_SIZE = 12
_LEARNING_RATE = 0.15


class DigitCnn:
    """Train and run two convolutions and a linear layer. Inputs are 64 pixels from `-pixel_range` to `pixel_range`."""

    def __init__(self, pixel_range: float) -> None:
        self._pixel_range = pixel_range
        torch.set_num_threads(1)

    def initial_weights(self, seed: int) -> ReadOnlyWeights:
        """Return He-normal weights and zero biases for `seed`."""
        rng = np.random.default_rng(seed)
        weights = {}
        for layer, shape in _WEIGHT_SHAPES.items():
            weights[f"{layer}.weight"] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
            weights[f"{layer}.bias"] = np.zeros(shape[0], np.float32)
        return weights

    def train(
        self, base: ReadOnlyWeights, clients: Sequence[Rows], seeds: Sequence[int], round_number: int = 1
    ) -> list[TrainingResult]:
        """Take the same number of SGD steps for each client, from `base`."""
        samples = [
            rows.take(np.resize(np.random.default_rng(seed).permutation(len(rows)), (_STEP_COUNT, _BATCH_SIZE)))
            for rows, seed in zip(clients, seeds, strict=True)
        ]
        features = torch.from_numpy(np.stack([rows.features for rows in samples], axis=2))
        labels = torch.from_numpy(np.stack([rows.labels for rows in samples], axis=2))
        stacked = {name: tensor.requires_grad_() for name, tensor in _stack_weights(base, len(clients)).items()}
        for batch_features, batch_labels in zip(features, labels, strict=True):
            logits = self._compute_logits(stacked, batch_features)
            loss = functional.cross_entropy(logits.flatten(0, 1), batch_labels.flatten(), reduction="sum")
            gradients = torch.autograd.grad(loss, list(stacked.values()))
            with torch.no_grad():
                for tensor, gradient in zip(stacked.values(), gradients, strict=True):
                    tensor.sub_(gradient, alpha=_LEARNING_RATE / _BATCH_SIZE)
        arrays = {name: tensor.detach().numpy() for name, tensor in stacked.items()}
        return [({name: array[index] for name, array in arrays.items()}, {}) for index in range(len(clients))]

    def predict(self, weights: ReadOnlyWeights, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return logits of shape (rows, classes)."""
        return self._compute_logits(_stack_weights(weights, 1), torch.tensor(features)[:, None])[:, 0].numpy()

    def attachments(self) -> dict[str, bytes]:
        """Return no attachments: the network has no frozen parts."""
        return {}

    def _compute_logits(self, stacked: Mapping[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """Map `features` (rows, clients, 64) to logits (rows, clients, classes). Each client is a convolution group."""
        row_count, client_count, _ = features.shape
        maps = features.reshape(row_count, client_count, 8, 8) / self._pixel_range
        for layer, padding in (("conv1", 1), ("conv2", 0)):
            weight = stacked[f"{layer}.weight"].flatten(0, 1)
            bias = stacked[f"{layer}.bias"].flatten()
            maps = functional.conv2d(
                maps, weight, bias, stride=1 + padding, padding=padding, groups=client_count
            ).relu()
        hidden = maps.reshape(row_count, client_count, -1)
        return torch.einsum("rch,coh->rco", hidden, stacked["output.weight"]) + stacked["output.bias"]


def _stack_weights(weights: ReadOnlyWeights, count: int) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.repeat(tensor[None], count, axis=0)) for name, tensor in weights.items()}
