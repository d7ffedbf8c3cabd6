"""Splits a scored round into the batches that the chain records, each with its screening report."""

from collections.abc import Sequence
from itertools import batched

from msgspec.structs import replace

from ledger.errors import FedLedgerError
from ledger.records.commands import Batch
from ledger.records.encoding import sha256
from ledger.records.parts import BatchEntry
from ledger.records.screening_report import ScreeningReport


def build_batches(
    number: int, entries: Sequence[BatchEntry], report: ScreeningReport, batch_size: int
) -> list[tuple[Batch, bytes]]:
    """Return the batches of round `number` with their encoded reports. `report` covers all `entries`."""
    batches = []
    for index, batch_entries in enumerate(batched(entries, batch_size, strict=False)):
        start = index * batch_size
        config = b"" if index else report.config
        encoded = bytes(replace(report, entries=report.entries[start : start + batch_size], config=config))
        batches.append((Batch(number, sha256(encoded), batch_entries), encoded))
    return batches


def skip_recorded_batches(batches: list[tuple[Batch, bytes]], recorded: list[Batch]) -> list[tuple[Batch, bytes]]:
    """Return the `batches` that follow those `recorded` before a restart, which must be a prefix of them."""
    if [batch for batch, _ in batches[: len(recorded)]] != recorded:
        raise FedLedgerError(
            f"Round {recorded[0].round} was partly recorded before the restart, with other screening results. "
            "Call close() with the same validation and signals as then, or void() the round."
        )
    return batches[len(recorded) :]
