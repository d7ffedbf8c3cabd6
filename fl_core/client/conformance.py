"""Converts a client's tensors to the names, shapes and dtypes of the round's model, or rejects them before signing."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model.extra_state import get_entry_name, is_structure
from fl_core.model.tensors import Weights, is_float, is_identical
from ledger.errors import FedLedgerError

# The name components that DataParallel and DDP, Opacus, torch.compile, FSDP and activation checkpointing insert.
_WRAPPER_NAMES = frozenset({"module", "_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})

_log = logging.getLogger("fedledger")


def conform_weights(base: Weights, weights: Weights) -> Weights:
    """Return `weights`, which may be a subset of the model, with the names, shapes and dtypes of `base`.

    Raises `FedLedgerError` if a tensor has no counterpart in `base`, or cannot be converted without changing its value
    by more than rounding.
    """
    if not weights:
        raise FedLedgerError("weights has no tensors. Pass the trained tensors, such as model.state_dict().")
    renamed = _drop_restructured_states(base, _match_names(base, weights))
    if unknown_names := renamed.keys() - base.keys():
        raise FedLedgerError(
            f"The round's model has no tensor {min(unknown_names)!r}. Its names are like {next(iter(base), '')!r}. "
            "Omit tensors that stay local from weights."
        )
    return {name: _conform_tensor(name, base[name], tensor) for name, tensor in renamed.items()}


def strip_wrapper_names(name: str) -> str:
    """Return the tensor name `name` without the components that module wrappers insert."""
    *modules, attribute = name.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), attribute])


def _match_names(base: Weights, weights: Weights) -> Weights:
    if weights.keys() <= base.keys():
        return weights
    # Remove an outer wrapper by itself first, because the model itself may have a layer named "module".
    prefix = next(iter(weights)).partition(".")[0]
    if prefix in _WRAPPER_NAMES and all(name.startswith(f"{prefix}.") for name in weights):
        return _match_names(base, {name.removeprefix(f"{prefix}."): tensor for name, tensor in weights.items()})
    counts = Counter(map(strip_wrapper_names, base))
    base_names = {stripped: name for name in base if counts[stripped := strip_wrapper_names(name)] == 1}
    renamed = {}
    for name, tensor in weights.items():
        base_name = name if name in base else base_names.get(strip_wrapper_names(name), strip_wrapper_names(name))
        if base_name in renamed:
            raise FedLedgerError(f"weights has {name!r} and another tensor for the model's {base_name!r}. Pass one.")
        renamed[base_name] = tensor
    return renamed


def _drop_restructured_states(base: Weights, weights: Weights) -> Weights:
    """Omit each extra state whose keys or strings differ from the base model's, because they cannot be averaged."""
    entries = {
        get_entry_name(name)
        for name, tensor in weights.items()
        if is_structure(name) and name in base and not is_identical(tensor, base[name])
    }
    for entry in sorted(entries):
        _log.warning("%r has other keys, lengths or strings than in the round's model, so it is not sent.", entry)
    return {name: tensor for name, tensor in weights.items() if get_entry_name(name) not in entries}


def _conform_tensor(name: str, base: NDArray[Any], tensor: NDArray[Any]) -> NDArray[Any]:
    if tensor.shape != base.shape:
        # np.ascontiguousarray turns a scalar into a vector.
        if tensor.size != 1 or base.size != 1:
            raise FedLedgerError(
                f"The tensor {name!r} has shape {tensor.shape}, and the round's model has {base.shape}. If a layer "
                "sets its shape on first use, run one forward pass before creating the federation."
            )
        tensor = tensor.reshape(base.shape)
    return tensor if tensor.dtype == base.dtype else _convert_dtype(name, base, tensor)


@np.errstate(all="ignore")
def _convert_dtype(name: str, base: NDArray[Any], tensor: NDArray[Any]) -> NDArray[Any]:
    description = f"The tensor {name!r} has dtype {tensor.dtype}, and the round's model has {base.dtype}"
    # Integers for a float tensor are probably quantized weights. In extra state they are Python numbers.
    is_quantized = is_float(base) and not is_float(tensor) and get_entry_name(name) == name
    if is_quantized or (tensor.dtype.kind == "c") != (base.dtype.kind == "c"):
        raise FedLedgerError(f"{description}. Convert it.")
    if not (is_float(base) and is_float(tensor)):
        converted = tensor.astype(base.dtype)
        if not np.array_equal(converted, tensor):
            raise FedLedgerError(f"{description}, which cannot represent its values.")
        return converted
    # A frozen tensor that was loaded into a narrower type differs from the base model's only by that rounding.
    if is_identical(_cast_floats(base, tensor.dtype), tensor):
        return base
    converted = _cast_floats(tensor, base.dtype)
    if (np.isfinite(tensor) & ~np.isfinite(converted)).any():
        raise FedLedgerError(f"{description}, whose range its values exceed.")
    return converted


def _cast_floats(tensor: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    # Some pairs of 8-bit and 16-bit types have no direct cast.
    return (tensor.astype(np.float32) if tensor.itemsize < 4 else tensor).astype(dtype)
