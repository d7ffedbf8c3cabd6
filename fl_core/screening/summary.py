"""Update summaries: the norm of an update's difference from the base model, and small projections of it."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model.finite_view import FiniteView
from fl_core.model.tensors import ReadOnlyWeights, is_statistic
from fl_core.screening.matrix_samples import MatrixSample, MatrixSampler

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

# A prime, so that the columns of a weight matrix do not line up with the sketch's.
SKETCH_WIDTH = 509
_CHUNK_SIZE = 128 * SKETCH_WIDTH
# Differences are clamped to this magnitude, so that sums of their squares stay finite.
_MAX_DELTA = 1e100


@dataclass(frozen=True, slots=True)
class UpdateSummary:
    """Hold the norms and the projections of one update."""

    norm: float
    """The Euclidean norm of the update minus the base model."""
    sketch: FloatArray
    """A linear projection of that difference, which approximately preserves distances and angles."""
    parameter_norm: float
    parameter_sketch: FloatArray
    """`norm` and `sketch` without normalization statistics, such as BatchNorm's."""
    statistics_norm: float
    matrices: tuple[MatrixSample, ...]
    """Samples of the difference in the largest weight matrices."""


class Baseline:
    """Hold a round's base model, and the random projection that all of the round's sketches share.

    `weights` is the model in `view`, where every value is real and finite.
    """

    def __init__(self, base_weights: ReadOnlyWeights, seed: bytes) -> None:
        self.view = FiniteView(base_weights)
        base_weights = self.view.project(base_weights)
        self.weights = base_weights
        self.seed = seed
        # In a model with float tensors, integer tensors are counters, such as BatchNorm's, and not trained values.
        float_names = [name for name in sorted(base_weights) if base_weights[name].dtype.kind not in "iub"]
        self.flat_weights = {name: base_weights[name].reshape(-1) for name in float_names or sorted(base_weights)}
        self.parameter_count = sum(tensor.size for tensor in self.flat_weights.values())
        self.projection_factors = {
            name: self.generate_random_factors(name, tensor.size // SKETCH_WIDTH + 1)
            for name, tensor in self.flat_weights.items()
        }
        # Each tensor starts at the column where the previous one ended, which spreads small tensors over all columns.
        starts = np.cumsum([0, *(tensor.size for tensor in self.flat_weights.values())])[:-1, None]
        row_offsets = SKETCH_WIDTH * np.arange(len(starts))[:, None]
        self.rotation_indices = row_offsets + (np.arange(SKETCH_WIDTH) - starts) % SKETCH_WIDTH
        self.is_parameter = np.array([not is_statistic(name) for name in self.flat_weights], bool)
        self.matrix_sampler = MatrixSampler(
            {name: base_weights[name] for name in self.flat_weights}, self.generate_random_factors
        )

    def generate_random_factors(self, purpose: str, count: int) -> NDArray[np.float32]:
        """Return `count` signed powers of two, derived from the seed and `purpose`.

        Products with them are exact, so a sketch is bit-identical on every machine.
        """
        stream = hashlib.shake_128(self.seed + purpose.encode()).digest(count)
        return np.array([1, -1, 0.5, -0.5], np.float32)[np.frombuffer(stream, np.uint8) % 4]


def summarize_update(baseline: Baseline, weights: ReadOnlyWeights) -> UpdateSummary:
    """Compute the norm and the sketch of `weights` in one pass, in cache-sized chunks. Thread-safe."""
    weights = baseline.view.project(weights)
    with np.errstate(over="ignore", invalid="ignore"):
        summary = _compute_summary(baseline, weights, use_float64=False)
        return summary if summary.norm < 1e15 else _compute_summary(baseline, weights, use_float64=True)


def _compute_summary(baseline: Baseline, weights: ReadOnlyWeights, use_float64: bool) -> UpdateSummary:
    # Each NumPy call releases the GIL, which costs more than a small call itself, so the calls are kept few.
    squared_norm = 0.0
    squared_statistics_norm = 0.0
    squared_parameter_norm = 0.0
    tensor_sketches = np.zeros((len(baseline.flat_weights), SKETCH_WIDTH))
    for tensor_sketch, (name, base) in zip(tensor_sketches, baseline.flat_weights.items(), strict=True):
        if weights[name] is baseline.weights[name]:  # omitted from a partial update
            continue
        tensor = weights[name].reshape(-1)
        dtype = np.float64 if use_float64 or base.itemsize > 4 else np.float32
        for start in range(0, base.size, _CHUNK_SIZE):
            delta = np.subtract(tensor[start : start + _CHUNK_SIZE], base[start : start + _CHUNK_SIZE], dtype=dtype)
            if use_float64:
                np.clip(delta, -_MAX_DELTA, _MAX_DELTA, out=delta)
            squared_chunk_norm = float(np.dot(delta, delta))
            squared_norm += squared_chunk_norm
            if is_statistic(name):
                squared_statistics_norm += squared_chunk_norm
            else:
                squared_parameter_norm += squared_chunk_norm
            _add_projection(delta, baseline.projection_factors[name][start // SKETCH_WIDTH :], tensor_sketch)
    rotated_sketches = tensor_sketches.reshape(-1)[baseline.rotation_indices]
    sketch = rotated_sketches.sum(axis=0)
    return UpdateSummary(
        math.sqrt(squared_norm),
        sketch,
        math.sqrt(squared_parameter_norm),
        sketch if baseline.is_parameter.all() else rotated_sketches[baseline.is_parameter].sum(axis=0),
        math.sqrt(squared_statistics_norm),
        baseline.matrix_sampler.sample_update(weights),
    )


def _add_projection(delta: NDArray[Any], factors: NDArray[np.float32], output: FloatArray) -> None:
    """Split `delta` into rows and add each, times its factor, to `output`. Unlike BLAS, einsum has a fixed order."""
    row_count, remainder = divmod(delta.size, SKETCH_WIDTH)
    if row_count:
        output += np.einsum(
            "r,rc->c", factors[:row_count], delta[: delta.size - remainder].reshape(row_count, SKETCH_WIDTH)
        )
    if remainder:
        output[:remainder] += factors[row_count] * delta[-remainder:]
