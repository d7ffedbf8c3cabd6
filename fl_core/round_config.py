"""A round's training configuration: opaque bytes, or a mapping that is encoded as canonical JSON."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ledger.errors import FedLedgerError
from ledger.records.commands import Batch, Command
from ledger.records.json_limits import decode_json
from ledger.records.screening_report import decode_screening_report
from ledger.storage.evidence import EvidenceStore

type RoundConfig = bytes | Mapping[str, Any]


def encode_config(config: RoundConfig) -> bytes:
    """Return the bytes whose digest a task signs. A mapping becomes compact JSON with sorted keys.

    Raises:
        FedLedgerError: `config` is neither bytes nor a mapping, or has a value that JSON cannot represent.
    """
    if isinstance(config, bytes):
        return config
    if not isinstance(config, Mapping):
        raise FedLedgerError(f"A round's config must be bytes or a mapping, not {type(config).__name__}.")
    try:
        # Keys are sorted after their conversion to strings, so that a decoded config encodes to the same bytes.
        normalized = decode_json(json.dumps(config, allow_nan=False, default=_convert_value), dict)
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FedLedgerError(f"A round's config cannot be encoded as JSON: {error}.") from error
    return msgspec.json.encode(normalized, order="sorted") if normalized else b""


def decode_config(data: bytes) -> dict[str, Any] | None:
    """Return the mapping in `data`, which is empty if `data` is, or None if `data` is not a JSON object."""
    try:
        return decode_json(data or b"{}", dict[str, Any])
    except msgspec.DecodeError:
        return None


def read_recorded_config(evidence: EvidenceStore, commands: Iterable[Command]) -> bytes:
    """Return the config in the first batch among a round's `commands`. It is empty if the round records none."""
    batch = next((command for command in commands if isinstance(command, Batch)), None)
    return decode_screening_report(evidence.get(batch.notes), len(batch.entries)).config if batch else b""


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy scalars and arrays, and torch tensors
        return value.tolist()
    raise TypeError(f"it has a value of type {type(value).__name__}")
