"""Small samples of an update's weight matrices, which show the input directions that its training data excited."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_core.model.tensors import ReadOnlyWeights

_MAX_HIDDEN_MATRICES = 2
_MAX_ROWS = 32
_MAX_COLUMNS = 64
_MIN_COLUMNS = 8
MIN_HIDDEN_ROWS = 16
"""A matrix with fewer rows is treated as an output layer. The largest such matrix is sampled, after the others."""
_MAX_MAGNITUDE = 1e30

MatrixSample = NDArray[np.float32]


class _SampledMatrix(NamedTuple):
    name: str
    row_step: int
    base_rows: NDArray[Any]
    column_signs: NDArray[np.float32]


class MatrixSampler:
    """Sample evenly spaced rows of the largest matrices of `base`, and fold their columns under random signs."""

    def __init__(self, base: ReadOnlyWeights, generate_factors: Callable[[str, int], NDArray[np.float32]]) -> None:
        names = sorted(
            (
                name
                for name, tensor in base.items()
                if tensor.ndim > 1 and tensor.size >= _MIN_COLUMNS * len(tensor) > 0
            ),
            key=lambda name: (-base[name].size, name),
        )
        hidden_names = [name for name in names if len(base[name]) >= MIN_HIDDEN_ROWS]
        output_names = [name for name in names if len(base[name]) < MIN_HIDDEN_ROWS]
        self._matrices = []
        for name in hidden_names[:_MAX_HIDDEN_MATRICES] + output_names[:1]:
            row_step = math.ceil(len(base[name]) / _MAX_ROWS)
            rows = _select_rows(base, name, row_step)
            rows = rows.astype(np.float64 if rows.itemsize > 4 else np.float32)
            signs = np.sign(generate_factors(f"columns {name}", rows.shape[1]))
            self._matrices.append(_SampledMatrix(name, row_step, rows, signs))

    def sample_update(self, weights: ReadOnlyWeights) -> tuple[MatrixSample, ...]:
        """Return each sampled matrix of `weights` minus the base model's, with at most 32 rows and 64 columns."""
        samples = []
        for name, row_step, base_rows, column_signs in self._matrices:
            delta = np.subtract(_select_rows(weights, name, row_step), base_rows, dtype=base_rows.dtype)
            if delta.shape[1] > _MAX_COLUMNS:
                delta *= column_signs
                folded_count = delta.shape[1] - delta.shape[1] % _MAX_COLUMNS
                remainder = delta[:, folded_count:]
                delta = np.einsum("rbc->rc", delta[:, :folded_count].reshape(len(delta), -1, _MAX_COLUMNS))
                delta[:, : remainder.shape[1]] += remainder
            # Unlike `clip`, these also replace NaN, which an overflow can produce.
            samples.append(np.fmax(np.fmin(delta, _MAX_MAGNITUDE), -_MAX_MAGNITUDE).astype(np.float32))
        return tuple(samples)


def _select_rows(weights: ReadOnlyWeights, name: str, row_step: int) -> NDArray[Any]:
    rows = weights[name][::row_step]
    return rows.reshape(len(rows), -1)
