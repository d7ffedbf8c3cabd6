"""Convert between a model's tensors and one vector of its floating-point parameters."""

import numpy as np
from numpy.typing import NDArray

from fl_core.model.tensors import ReadOnlyWeights

type Vector = NDArray[np.float64]


def list_float_tensors(weights: ReadOnlyWeights) -> list[str]:
    """Return the names of the floating-point tensors of `weights`, in the order in which they are flattened."""
    return [name for name in sorted(weights) if weights[name].dtype.kind not in "iub"]


def flatten_weights(weights: ReadOnlyWeights) -> Vector:
    """Concatenate the floating-point tensors of `weights` into one vector."""
    return np.concatenate([weights[name].reshape(-1) for name in list_float_tensors(weights)], dtype=np.float64)


def add_delta(base: ReadOnlyWeights, delta: Vector) -> ReadOnlyWeights:
    """Return the floating-point tensors of `base` plus the flattened `delta`, in their original dtypes."""
    weights = {}
    offset = 0
    for name in list_float_tensors(base):
        tensor = base[name]
        with np.errstate(over="ignore"):
            weights[name] = np.asarray(
                tensor + delta[offset : offset + tensor.size].reshape(tensor.shape), tensor.dtype
            )
        offset += tensor.size
    return weights


def normalize_vector(vector: Vector) -> Vector:
    """Return `vector` scaled to norm 1. The zero vector is returned unchanged."""
    return vector / (float(np.linalg.norm(vector)) or 1.0)
