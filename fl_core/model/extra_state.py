"""Converts a module's `_extra_state` to tensors and back, without pickle.

Each number and tensor in it becomes the tensor NAME/INDEX, which is aggregated like any other. Its containers, keys and
strings become JSON in the uint8 tensor NAME/structure, which no update may change.
"""

import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from ledger.errors import DecodeError, FedLedgerError
from ledger.records.json_limits import decode_json

EXTRA_STATE_SUFFIX = "_extra_state"
_STRUCTURE_SUFFIX = "/structure"


def flatten_extra_state(name: str, state: Any) -> dict[str, Any]:
    """Return the tensors that represent `state`. Raises `FedLedgerError` if it contains an unsupported type."""
    leaves: list[Any] = []
    structure = np.frombuffer(bytearray(msgspec.json.encode(_describe_value(name, state, leaves))), np.uint8)
    return {name + _STRUCTURE_SUFFIX: structure} | {f"{name}/{index}": leaf for index, leaf in enumerate(leaves)}


def is_structure(name: str) -> bool:
    """Return whether the tensor `name` holds the structure of an extra state."""
    return name.endswith(EXTRA_STATE_SUFFIX + _STRUCTURE_SUFFIX)


def get_entry_name(name: str) -> str:
    """Return the key of the state_dict entry that the tensor `name` is part of."""
    parent = name.rpartition("/")[0]
    return parent if parent.endswith(EXTRA_STATE_SUFFIX) else name


def restore_extra_states(weights: Mapping[str, Any], convert_tensor: Callable[[Any], Any]) -> dict[str, Any]:
    """Return `weights` with each extra state rebuilt, and with `convert_tensor` applied to every tensor."""
    entries = {}
    for name, tensor in weights.items():
        entry = get_entry_name(name)
        if is_structure(name):
            try:
                structure = decode_json(tensor.tobytes(), list)
                entries[entry] = _build_value(structure, _iter_leaves(weights, entry), convert_tensor)
            except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
                raise DecodeError(f"The extra state {entry!r} cannot be rebuilt: {error!r}.") from error
        elif entry + _STRUCTURE_SUFFIX not in weights:
            entries[name] = convert_tensor(tensor)
    return entries


def _iter_leaves(weights: Mapping[str, Any], entry: str) -> Iterator[Any]:
    return (weights[f"{entry}/{index}"] for index in itertools.count())


def _describe_value(name: str, value: Any, leaves: list[Any]) -> list[Any]:
    """Return the JSON node for `value`, and append its numbers and tensors to `leaves`."""
    match value:
        case None | str():
            return ["constant", value]
        case bytes():
            return ["bytes", value.hex()]
        case io.BytesIO():
            return ["stream", value.getvalue().hex()]
        case Mapping() if all(isinstance(key, str | int) for key in value):
            return ["dict", [[key, _describe_value(name, item, leaves)] for key, item in value.items()]]
        case list() | tuple():
            tag = "list" if isinstance(value, list) else "tuple"
            return [tag, [_describe_value(name, item, leaves) for item in value]]
        case int() | float() | np.generic():
            tag = "number"
        case np.ndarray():
            tag = "array"
        case _ if hasattr(value, "detach"):
            tag = "tensor"
        case _:
            raise FedLedgerError(
                f"{name!r} contains a {type(value).__name__}. Extra state may hold tensors, numbers, strings, bytes, "
                "None, lists, tuples, and dicts with string or integer keys. Convert it, or omit this entry."
            )
    leaves.append(value)
    return [tag]


def _build_value(node: Any, leaves: Iterator[Any], convert_tensor: Callable[[Any], Any]) -> Any:
    match node:
        case ["constant", value]:
            return value
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["stream", text]:
            return io.BytesIO(bytes.fromhex(text))
        case ["dict", items]:
            return {key: _build_value(item, leaves, convert_tensor) for key, item in items}
        case ["list" | "tuple" as tag, items]:
            values = [_build_value(item, leaves, convert_tensor) for item in items]
            return values if tag == "list" else tuple(values)
        case ["number"]:
            return next(leaves).item()
        case ["array"]:
            return next(leaves).copy()
        case ["tensor"]:
            return convert_tensor(next(leaves))
    raise ValueError("unknown node type")
