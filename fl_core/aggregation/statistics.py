"""Aggregation version 3: the tensors that are measured and not trained, which a server optimizer must not step."""

from typing import Any

from numpy.typing import NDArray

from fl_core.model.extra_state import EXTRA_STATE_SUFFIX
from fl_core.model.tensors import Weights, is_float, is_statistic

_OBSERVER_BOUNDS = ("activation_post_process.min_val", "activation_post_process.max_val")


def find_statistic_names(base: Weights, aggregate: Weights) -> set[str]:
    """Return the names of normalization statistics, quantization observers and extra state."""
    names = {name for name in base if _has_statistic_name(name, base)}
    for name in base:
        if _may_be_unnamed_variance(name, base, aggregate):
            names |= {name, str(int(name) - 1)}
    return names


def _has_statistic_name(name: str, base: Weights) -> bool:
    attribute = name.rpartition(".")[2]
    return (
        is_statistic(name.removesuffix(":0"))  # TensorFlow's suffix
        or attribute in ("min_val", "max_val")
        # A fake quantizer derives its scale from its observer's bounds.
        or (attribute == "scale" and any(name.removesuffix("scale") + bound in base for bound in _OBSERVER_BOUNDS))
        or attribute.startswith(EXTRA_STATE_SUFFIX)
    )


def _may_be_unnamed_variance(name: str, base: Weights, aggregate: Weights) -> bool:
    """In a list of weights, as Keras has, a moving variance is a nonnegative vector after its mean, of equal length."""
    if not (name.isascii() and name.isdigit() and len(name) < 10 and int(name) > 0):
        return False
    tensor = base[name]
    previous = base.get(str(int(name) - 1), tensor)  # absent if no update changed it
    return previous.shape == tensor.shape and _is_nonnegative_vector(tensor) and _is_nonnegative_vector(aggregate[name])


def _is_nonnegative_vector(tensor: NDArray[Any]) -> bool:
    return tensor.ndim == 1 and is_float(tensor) and bool((tensor >= 0).all() and tensor.any())
