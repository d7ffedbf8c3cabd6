"""Conversion between metric values and the `Metric` entries of a signed update or evaluation.

An entry holds millionths, which is what screening and the contract read. If that loses precision, the next entry is
named `FLOAT64_NAME` and holds the value's IEEE 754 bits.

An annotation is a named byte string in the same list: one entry with its name and length, then one per 8 bytes.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile, zip_longest

from ledger.errors import FedLedgerError
from ledger.records.parts import Metric

FLOAT64_NAME = ".f64"
_ANNOTATION_PREFIX = ".bytes:"
_CHUNK_NAME = "."
_CHUNK_BYTES = 8
MAX_METRIC = 9e12
MILLION = 1_000_000
# Float64 entries are added only within this size, so they never take a header past its limit of 32 KiB.
_MAX_METRICS_BYTES = 28_000
_ENTRY_OVERHEAD_BYTES = 12  # the name's length and the value


def is_reserved_name(name: object) -> bool:
    """Return whether an entry named `name` is part of the encoding, and not a metric."""
    return isinstance(name, str) and (name in (FLOAT64_NAME, _CHUNK_NAME) or name.startswith(_ANNOTATION_PREFIX))


def encode_metrics(metrics: Mapping[str, float], annotations: Mapping[str, bytes] | None = None) -> tuple[Metric, ...]:
    """Return the entries to sign for `metrics` and `annotations`.

    A NaN is omitted, so that a diverged client's update is recorded.
    If not all float64 entries fit in the header, the values with the largest relative rounding error get them.
    """
    try:
        values = {name: float(value) for name, value in sorted(metrics.items())}
    except (TypeError, ValueError, OverflowError) as error:
        raise FedLedgerError(f"Each metric must be one number: {error}") from error
    if reserved_names := list(filter(is_reserved_name, values)):
        raise FedLedgerError(f"The metric name {reserved_names[0]!r} is reserved.")
    values = {name: value for name, value in values.items() if not math.isnan(value)}
    annotation_entries = [entry for item in sorted((annotations or {}).items()) for entry in _encode_annotation(*item)]
    float64_names = _select_float64_names(values, [entry.name for entry in annotation_entries])
    entries = []
    for name, value in values.items():
        entries.append(Metric(name, _round_to_millionths(value)))
        if name in float64_names:
            entries.append(Metric(FLOAT64_NAME, int.from_bytes(struct.pack(">d", value), signed=True)))
    return (*entries, *annotation_entries)


def decode_metrics(entries: Sequence[Metric]) -> dict[str, float]:
    """Return the value of each metric in `entries`, from its first entry if a name is repeated."""
    values: dict[str, float] = {}
    for entry, next_entry in zip_longest(entries, entries[1:]):
        if not is_reserved_name(entry.name):
            values.setdefault(entry.name, _decode_value(entry, next_entry))
    return values


def decode_annotations(entries: Sequence[Metric]) -> dict[str, bytes]:
    """Return each annotation in `entries` whose length matches its content, the first if a name is repeated."""
    annotations: dict[str, bytes] = {}
    for index, entry in enumerate(entries):
        if entry.name.startswith(_ANNOTATION_PREFIX):
            chunks = takewhile(lambda chunk: chunk.name == _CHUNK_NAME, entries[index + 1 :])
            data = b"".join(chunk.millionths.to_bytes(_CHUNK_BYTES, signed=True) for chunk in chunks)
            if 0 <= len(data) - entry.millionths < _CHUNK_BYTES and entry.millionths >= 0:
                annotations.setdefault(entry.name.removeprefix(_ANNOTATION_PREFIX), data[: entry.millionths])
    return annotations


def _encode_annotation(name: str, data: bytes) -> Iterator[Metric]:
    if not isinstance(data, bytes):
        raise FedLedgerError(f"The annotation {name!r} must be bytes, got {type(data).__name__}.")
    yield Metric(f"{_ANNOTATION_PREFIX}{name}", len(data))
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0")
        yield Metric(_CHUNK_NAME, int.from_bytes(chunk, signed=True))


def _decode_value(entry: Metric, next_entry: Metric | None) -> float:
    """Ignore a float64 entry that does not round to `entry`, so that all readers of a header agree on its values."""
    if next_entry and next_entry.name == FLOAT64_NAME:
        value: float = struct.unpack(">d", next_entry.millionths.to_bytes(8, signed=True))[0]
        if not math.isnan(value) and _round_to_millionths(value) == entry.millionths:
            return value
    return entry.millionths / MILLION


def _round_to_millionths(value: float) -> int:
    return round(min(max(value, -MAX_METRIC), MAX_METRIC) * MILLION)


def _select_float64_names(values: Mapping[str, float], other_names: Sequence[str]) -> set[str]:
    relative_errors = {
        name: abs(1 - rounded / value)
        for name, value in values.items()
        if (rounded := _round_to_millionths(value) / MILLION) != value
    }
    # An invalid name is reported when the entries are signed.
    used_bytes = sum(
        len(str(name).encode(errors="replace")) + _ENTRY_OVERHEAD_BYTES for name in (*values, *other_names)
    )
    max_count = max(0, _MAX_METRICS_BYTES - used_bytes) // (len(FLOAT64_NAME) + _ENTRY_OVERHEAD_BYTES)
    return set(sorted(relative_errors, key=relative_errors.__getitem__, reverse=True)[:max_count])
