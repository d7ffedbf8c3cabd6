"""Compression of a partial update: the codec applies to the changed tensors that it supports, and the rest are exact.

The part `selected` has one bit per tensor of the base model, in name order, set if the tensor is compressed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model.tensors import Weights, is_float
from ledger.errors import DecodeError

type CodecFunction = Callable[[Weights, Weights], Weights]

_SELECTION_PART = "selected"
_EXACT_PREFIX = "exact/"


def is_compressible(base_tensor: NDArray[Any]) -> bool:
    """Return whether deltas from `base_tensor` can be quantized: it is real, finite and wider than 8 bits."""
    return _has_compressible_dtype(base_tensor) and bool(np.isfinite(base_tensor).all())


def encode_partial(encode: CodecFunction, base: Weights, changed: Weights) -> Weights:
    """Return the parts that encode the tensors `changed`, each of which has a namesake in `base`."""
    selected = {name: base[name] for name in changed if is_compressible(base[name])}
    return (
        encode(selected, {name: changed[name] for name in selected})
        | {_EXACT_PREFIX + name: tensor for name, tensor in changed.items() if name not in selected}
        | {_SELECTION_PART: np.packbits([name in selected for name in sorted(base)])}
    )


def decode_partial(decode: CodecFunction, base: Weights, parts: Weights) -> Weights:
    """Return the tensors that `encode_partial` encoded. Raises `FedLedgerError` if `parts` is invalid for `base`."""
    selection = parts.get(_SELECTION_PART)
    if selection is None or selection.dtype != np.uint8 or selection.shape != (-(-len(base) // 8),):
        raise DecodeError(f"the part {_SELECTION_PART!r} must be uint8, with one bit for each of {len(base)} tensors")
    selected = {name: base[name] for name, bit in zip(sorted(base), np.unpackbits(selection), strict=False) if bit}
    if unsupported := [name for name, tensor in selected.items() if not _has_compressible_dtype(tensor)]:
        raise DecodeError(f"tensor {unsupported[0]!r} has a dtype that cannot be compressed")
    exact = {name.removeprefix(_EXACT_PREFIX): part for name, part in parts.items() if name.startswith(_EXACT_PREFIX)}
    compressed = {name: part for name, part in parts.items() if not name.startswith(_EXACT_PREFIX)}
    del compressed[_SELECTION_PART]
    return exact | decode(selected, compressed)


def _has_compressible_dtype(tensor: NDArray[Any]) -> bool:
    return is_float(tensor) and tensor.dtype.kind != "c" and tensor.itemsize > 1
