"""Linear algebra on the input side of weight deltas: whitening, principal directions and sparse approximation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fl_core.screening.summary import BoolArray

type Float32Array = NDArray[np.float32]
type IndexArray = NDArray[np.intp]

EPSILON = 1e-12
_POWER_ITERATION_COUNT = 10
_MIN_SPARSE_COLUMN_COUNT = 5
_MAX_SINGLE_COLUMN_SPARSITY = 0.6


@dataclass(frozen=True)
class DeltaBatch:
    """Hold one layer's weight deltas, each of unit norm, with the round and the client of each.

    `deltas` has the shape (updates, outputs, inputs). Updates are in round order.
    """

    rounds: IndexArray
    clients: IndexArray
    deltas: Float32Array

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return the updates of all `batches`, in order."""
        return cls(
            np.concatenate([batch.rounds for batch in batches]),
            np.concatenate([batch.clients for batch in batches]),
            np.concatenate([batch.deltas for batch in batches]),
        )

    def select_updates(self, mask: BoolArray) -> Self:
        """Return the updates for which `mask` is true."""
        return type(self)(self.rounds[mask], self.clients[mask], self.deltas[mask])

    def compute_energies(self, direction: Float32Array) -> Float32Array:
        """Return each delta's energy along `direction`: the squared norm of `delta @ direction`."""
        return np.asarray(np.square(self.deltas @ direction).sum(axis=1))

    def compute_covariance(self) -> Float32Array:
        """Return the input-side covariance: the mean of `delta.T @ delta`."""
        rows = self.deltas.reshape(-1, self.deltas.shape[-1])
        return np.asarray(rows.T @ rows / len(self.deltas))


class ExcessDirection(NamedTuple):
    """Hold the input direction in which some deltas most exceed a reference covariance.

    The reference has an energy of at most 1 along `direction`. `sparse_residual` is the fraction of the whitened
    pattern that a few input columns leave unexplained, and `single_residual` the fraction that one column does.
    """

    direction: Float32Array
    sparse_residual: float
    single_residual: float

    def compute_sparsity(self, client_count: int) -> float:
        """Return the negative logarithm of `sparse_residual`, for a direction that `client_count` clients share.

        For one client, the strongest column's part is capped: one rare value in honest data produces such a column.
        """
        excess = max(0.0, -np.log(self.single_residual) - _MAX_SINGLE_COLUMN_SPARSITY) if client_count == 1 else 0.0
        return float(-np.log(self.sparse_residual) - excess)


def compute_whitener(covariance: Float32Array, ridge: float) -> Float32Array:
    """Return the inverse square root of `covariance`, with `ridge` times the mean eigenvalue added to each."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvalues = np.abs(eigenvalues)  # an element-wise median of covariances can be indefinite
    return np.asarray(eigenvectors / np.sqrt(eigenvalues + ridge * eigenvalues.mean() + EPSILON) @ eigenvectors.T)


def compute_principal_directions(matrices: Float32Array) -> Float32Array:
    """Return the first right singular vector of each matrix, by power iteration from its largest row."""
    largest_rows = np.linalg.norm(matrices, axis=2).argmax(axis=1)
    vectors = matrices[np.arange(len(matrices)), largest_rows][..., None]
    for _ in range(_POWER_ITERATION_COUNT):
        vectors = matrices.mT @ (matrices @ vectors)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + EPSILON
    return np.asarray(vectors[..., 0])


def find_excess_direction(deltas: Float32Array, whitener: Float32Array) -> ExcessDirection:
    """Return the principal direction of `deltas` after whitening, and measure its sparsity."""
    pattern = compute_principal_directions(deltas.reshape(1, -1, len(whitener)) @ whitener)[0]
    residuals = _compute_sparse_residuals(pattern, whitener)
    return ExcessDirection(whitener @ pattern, residuals[-1], residuals[0])


def _compute_sparse_residuals(pattern: Float32Array, whitener: Float32Array) -> list[float]:
    """Return the squared residual of the unit `pattern` after each step of orthogonal matching pursuit.

    The atoms are the whitened input columns. It selects a tenth of them, at least 5 and at most a third.
    """
    column_count = len(whitener)
    atoms = whitener / np.linalg.norm(whitener, axis=0)
    selected: list[int] = []
    residual = pattern
    residuals = []
    for _ in range(max(1, min(max(_MIN_SPARSE_COLUMN_COUNT, column_count // 10), column_count // 3))):
        selected.append(int(np.abs(residual @ atoms).argmax()))
        basis = np.linalg.qr(atoms[:, selected]).Q
        residual = pattern - basis @ (pattern @ basis)
        residuals.append(float(residual @ residual) + EPSILON)
    return residuals
