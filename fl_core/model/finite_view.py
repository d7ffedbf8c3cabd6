"""A view of a model in which every value is real and finite, as screening and the aggregation rules require."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model.tensors import ReadOnlyWeights, Weights, is_float


class FiniteView:
    """Project models that have the layout of `base`. If `base` is real and finite, projection changes nothing.

    A complex tensor gains a last axis with its real and imaginary parts. An element that is not finite in `base` is 0
    in every projected model, so that it contributes no delta.
    """

    def __init__(self, base: ReadOnlyWeights) -> None:
        self._base = base
        self.masks: dict[str, NDArray[np.bool_]] = {
            name: ~np.isfinite(to_real(tensor))
            for name, tensor in base.items()
            if is_float(tensor) and not np.isfinite(tensor).all()
        }
        """For each tensor that has any, the projected positions of the base model's non-finite elements."""
        self._projected_base = {
            name: self._project_tensor(name, tensor)
            for name, tensor in base.items()
            if name in self.masks or tensor.dtype.kind == "c"
        }

    @property
    def is_identity(self) -> bool:
        """Return whether the base model is already real and finite."""
        return not self._projected_base

    def project(self, weights: ReadOnlyWeights) -> ReadOnlyWeights:
        """Return `weights` in this view. Projecting twice gives the same result."""
        if self.is_identity:
            return weights
        return dict(weights) | {
            name: projected if weights[name] is self._base[name] else self._project_tensor(name, weights[name])
            for name, projected in self._projected_base.items()
        }

    def restore(self, weights: ReadOnlyWeights) -> Weights:
        """Return the projected `weights` in the base model's layout, with its non-finite elements."""
        restored = dict(weights)
        for name in self._projected_base:
            base = self._base[name]
            values = np.array(weights[name], to_real(base).dtype, order="C")
            if name in self.masks:
                np.copyto(values, to_real(base), where=self.masks[name])
            restored[name] = values.view(base.dtype).reshape(base.shape)
        return restored

    def _project_tensor(self, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
        values = to_real(tensor)
        if name not in self.masks:
            return values
        # Zero bits are a finite value in every floating-point type, including those that cannot represent 0.
        return np.where(self.masks[name], np.zeros((), values.dtype), values)


def to_real(tensor: NDArray[Any]) -> NDArray[Any]:
    """Return a complex `tensor` as a real view with a last axis of length 2, and any other tensor unchanged."""
    return tensor[..., None].view(tensor.real.dtype) if tensor.dtype.kind == "c" else tensor
