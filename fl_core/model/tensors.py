"""Canonical tensor serialization: safetensors without metadata, so that equal weights have equal bytes."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fl_core.model.extra_state import EXTRA_STATE_SUFFIX, flatten_extra_state
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.encoding import Buffer, sha256
from ledger.records.json_limits import decode_json

Weights = dict[str, NDArray[Any]]
ReadOnlyWeights = Mapping[str, NDArray[Any]]
type ModelLike = Mapping[str, Any] | Sequence[Any]
"""A state_dict, a mapping from name to array, or a list of arrays, whose names are then "0", "1" and so on."""

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
# The types that NumPy lacks. ml_dtypes and torch use the same names.
_EXTENSION_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# safetensors has no complex128. Such a tensor is stored under this suffix, as F64 with a last axis of length 2.
_COMPLEX128_SUFFIX = "/complex128"
_COMPLEX128 = np.dtype("<c16")
# Omitting the unchanged tensors is worthwhile if they are at least this fraction of the model's bytes.
_MIN_UNCHANGED_FRACTION = 1 / 8
_PROBE_BYTES = 64


def _get_dtype(code: str) -> np.dtype[Any]:
    return _DTYPES[code] if code in _DTYPES else _get_extension_dtype(_EXTENSION_DTYPES[code])


def _get_extension_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slow to load, and few models need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def get_max_float(dtype: np.dtype[Any]) -> float:
    """Return the largest finite value of the floating-point `dtype`, which may be bfloat16 or float8."""
    if dtype in _DTYPES.values():
        return float(np.finfo(dtype).max)
    import ml_dtypes  # slow to load

    return float(ml_dtypes.finfo(dtype).max)


def to_weights(model: ModelLike) -> Weights:
    """Convert arrays or torch tensors to contiguous NumPy arrays, which may share memory with `model`."""
    if isinstance(model, list | tuple) and all(hasattr(value, "shape") for value in model):
        model = {str(index): value for index, value in enumerate(model)}
    if not isinstance(model, Mapping) or not all(map(_is_valid_name, model)):
        raise FedLedgerError(
            "Weights are a mapping from name to array, such as a torch state_dict(), or a list of arrays."
        )
    weights: Weights = {}
    for name, value in model.items():
        if name.endswith(EXTRA_STATE_SUFFIX) and not hasattr(value, "shape"):
            weights |= {key: _to_array(key, leaf) for key, leaf in flatten_extra_state(name, value).items()}
        else:
            weights[name] = _to_array(name, value)
    return weights


def _is_valid_name(name: object) -> bool:
    return isinstance(name, str) and name != "__metadata__" and not name.endswith(_COMPLEX128_SUFFIX)


def _to_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(convert_torch_tensor(value) if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedLedgerError(f"The tensor {name!r} is not a dense array of numbers: {error}") from error
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in _DTYPES.values() and dtype != _COMPLEX128 and dtype.name not in _EXTENSION_DTYPES.values():
        raise FedLedgerError(
            f"The tensor {name!r} has dtype {array.dtype}. Use floats, complex numbers, integers or booleans."
        )
    return np.asarray(array, dtype, order="C")


def convert_torch_tensor(tensor: Any) -> Any:
    """Return a torch tensor as a NumPy array of the same dtype, which may share its memory."""
    tensor = tensor.detach().cpu()
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    if dtype_name not in _EXTENSION_DTYPES.values():
        return tensor.numpy(force=True) if dtype_name.startswith("complex") else tensor.numpy()
    import torch  # already loaded, because `tensor` exists

    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return bits.numpy().view(_get_extension_dtype(dtype_name))


def encode(model: ModelLike) -> bytes:
    """Serialize `model` as canonical safetensors."""
    stored = to_weights(model)
    for name in [name for name, tensor in stored.items() if tensor.dtype == _COMPLEX128]:
        stored[name + _COMPLEX128_SUFFIX] = stored.pop(name)[..., None].view(np.float64)
    return safetensors.numpy.save(stored)


def compute_model_digest(model: ModelLike) -> bytes:
    """Return the SHA-256 digest of the serialized `model`."""
    return sha256(encode(model))


def decode(data: Buffer) -> Weights:
    """Return writable tensors, sorted by name, from untrusted `data`. Raises `DecodeError` if it is malformed."""
    try:
        weights = {}
        for stored_name, tensor in safetensors.deserialize(bytes(data)):
            name, dtype, shape = _parse_header_entry(stored_name, tensor["dtype"], tuple(tensor["shape"]))
            weights[name] = np.frombuffer(tensor["data"], dtype).reshape(shape)
        return dict(sorted(weights.items()))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DecodeError(f"the tensors are not readable safetensors ({error})") from error


def _parse_header_entry(name: str, code: str, shape: tuple[int, ...]) -> tuple[str, np.dtype[Any], tuple[int, ...]]:
    if name.endswith(_COMPLEX128_SUFFIX) and code == "F64" and shape[-1:] == (2,):
        return name.removesuffix(_COMPLEX128_SUFFIX), _COMPLEX128, shape[:-1]
    return name, _get_dtype(code), shape


def is_float(tensor: NDArray[Any]) -> bool:
    """Return whether `tensor` has a floating-point dtype, including bfloat16, float8 and complex types."""
    return tensor.dtype.kind not in "iub"


def has_extension_dtype(tensor: NDArray[Any]) -> bool:
    """Return whether `tensor` is bfloat16 or float8, which NumPy itself lacks."""
    return tensor.dtype.name in _EXTENSION_DTYPES.values()


def is_statistic(name: str) -> bool:
    """Return whether `name` is a BatchNorm running statistic, which is not a trained parameter."""
    return name.endswith(("running_mean", "running_var", "moving_mean", "moving_variance"))


def is_identical(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two tensors have the same dtype, shape and bits. Unlike `==`, this is true for equal NaNs."""
    if first is second:
        return True
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    first_bytes, second_bytes = (np.ravel(tensor).view(np.uint8) for tensor in (first, second))
    # A trained tensor nearly always differs in its first bytes, which avoids reading the rest.
    return first_bytes[:_PROBE_BYTES].tobytes() == second_bytes[:_PROBE_BYTES].tobytes() and bool(
        np.array_equal(first_bytes, second_bytes)
    )


def find_changed_names(base: ReadOnlyWeights, weights: ReadOnlyWeights) -> set[str]:
    """Return the names of the tensors in `weights` that are not identical to their namesakes in `base`."""
    return {name for name, tensor in weights.items() if name not in base or not is_identical(base[name], tensor)}


def is_sparse_change(model: ReadOnlyWeights, changed: Collection[str]) -> bool:
    """Return whether the tensors of `model` outside `changed` are large enough to be worth omitting."""
    unchanged_bytes = sum(tensor.nbytes for name, tensor in model.items() if name not in changed)
    return unchanged_bytes > _MIN_UNCHANGED_FRACTION * sum(tensor.nbytes for tensor in model.values())


def check_finite(weights: ReadOnlyWeights, base: ReadOnlyWeights | None = None) -> None:
    """Raise `DecodeError` if `weights` has a NaN or an infinity, other than those with the same bits in `base`."""
    for name, tensor in weights.items():
        base_tensor = base.get(name) if base else None
        if tensor is base_tensor or not is_float(tensor) or np.isfinite(tensor).all():
            continue
        mask = ~np.isfinite(tensor)
        if (
            base_tensor is None
            or base_tensor.shape != tensor.shape
            or not is_identical(tensor[mask], base_tensor[mask])
        ):
            raise DecodeError(
                f"tensor {name!r} is not finite: it holds {'NaN' if np.isnan(tensor).any() else 'infinity'}"
            )


_Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]  # NumPy's limit on dimensions
    data_offsets: tuple[_Size, _Size]


class _TensorSpec(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int


class TensorLayout:
    """A model's tensor names, dtypes and shapes. An update with the same header is read without a copy."""

    def __init__(self, model: bytes) -> None:
        data_offset = 8 + int.from_bytes(model[:8], "little")
        self._header = model[:data_offset]
        self.byte_count = len(model)
        try:
            specs = {}
            for stored_name, entry in decode_json(model[8:data_offset], dict[str, _HeaderEntry]).items():
                name, dtype, shape = _parse_header_entry(stored_name, entry.dtype, entry.shape)
                specs[name] = _TensorSpec(dtype, shape, data_offset + entry.data_offsets[0])
            self._specs = dict(sorted(specs.items()))
            # Overlapping tensors would let a small file describe a model of any size.
            if sum(tensor.nbytes for tensor in self.read(model).values()) > len(model) - data_offset:
                raise ValueError("its tensors overlap")
        except (msgspec.DecodeError, LookupError, TypeError, ValueError, OverflowError) as error:
            raise DecodeError(f"The model is not readable safetensors ({error}).") from error

    def read(self, data: Buffer) -> Weights:
        """Return the weights in `data`. Raises `DecodeError`, naming the tensor, if the layout differs."""
        if len(data) != self.byte_count or data[: len(self._header)] != self._header:
            return self.validate_weights(decode(data))
        buffer = np.frombuffer(data, np.uint8)  # so that the tensors share one view of the buffer
        return {
            name: np.frombuffer(buffer, spec.dtype, math.prod(spec.shape), spec.offset).reshape(spec.shape)
            for name, spec in self._specs.items()
        }

    def validate_weights(self, weights: Weights) -> Weights:
        """Return `weights`. Raises `DecodeError` unless their names, dtypes and shapes match this layout."""
        if unknown_names := weights.keys() - self._specs.keys():
            raise DecodeError(f"wrong tensor name: the model has no {min(unknown_names)[:200]!r}")
        for name, spec in self._specs.items():
            if name not in weights:
                raise DecodeError(f"the tensor named {name!r} is missing")
            if weights[name].shape != spec.shape:
                raise DecodeError(f"tensor {name!r} has shape {weights[name].shape}, not {spec.shape}")
            if weights[name].dtype != spec.dtype:
                raise DecodeError(f"tensor {name!r} has dtype {weights[name].dtype}, not {spec.dtype}")
        return weights
