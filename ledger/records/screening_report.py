"""A batch's screening report, stored as evidence: the signals that ran, and each entry's values and reasons."""

from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from ledger.errors import DecodeError
from ledger.records.json_limits import decode_json
from ledger.records.reasons import StoredReason

SignalValue = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class SignalDescriptor(Struct, frozen=True):
    """A signal that ran. An audit verifies it, within `tolerance`, only if it is `recomputable`."""

    name: str
    version: int
    recomputable: bool
    tolerance: int


class ScreeningEntry(Struct, frozen=True, omit_defaults=True, gc=False):
    """One update's signal values and reasons. `epsilon` is the privacy cost that the client signed, in millionths."""

    values: dict[str, SignalValue] = {}
    reasons: tuple[StoredReason, ...] = ()
    epsilon: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] | None = None


class ScreeningReport(Struct, frozen=True, omit_defaults=True):
    """The screening results of one batch. `validation` is the hex digest of the validation set.

    In version 2, screening ignored previous signals that derive from a repudiated round. In version 1 it used them.
    From screening version 2, `logits` is the hex digest of the round's validation outputs, which are evidence.
    `config` is the training configuration whose digest the round's task signs. Only the first batch has it.
    """

    version: Literal[1, 2]
    signals: tuple[SignalDescriptor, ...]
    validation: str | None
    entries: tuple[ScreeningEntry, ...]
    logits: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = None
    config: bytes = b""

    def __bytes__(self) -> bytes:
        return msgspec.json.encode(self)


def decode_screening_report(data: bytes, entry_count: int) -> ScreeningReport:
    """Decode `data`. Raises `DecodeError` if it is malformed or does not have `entry_count` entries."""
    try:
        report = decode_json(data, ScreeningReport)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DecodeError(f"A batch's screening report cannot be read: {error}.") from error
    if len(report.entries) != entry_count:
        raise DecodeError(f"A batch of {entry_count} entries has {len(report.entries)} screening entries.")
    return report
