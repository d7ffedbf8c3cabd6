"""Rebuild from files the validation set that a federation's rounds pin, so that an audit can check their logits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedledger import Federation, Validation
from fedledger.models.run_config import RUN_CONFIG_ATTACHMENT, RunConfig
from fedledger.simulation.last_run import read_run_table
from ledger.errors import DecodeError, FedLedgerError, MissingEvidenceError
from ledger.records.screening_report import decode_screening_report


def derive_run_validation(federation: Federation, paths: Sequence[Path], header: bool) -> Validation:
    """Return the validation rows that `run` split from the training table in `paths`."""
    if federation.attachment(RUN_CONFIG_ATTACHMENT) is None:
        raise FedLedgerError("`fedledger run` did not make this model. Pass its prediction function with --predict.")
    recipe = RunConfig.from_checkpoint(federation).recipe
    if (validation := read_run_table(federation, paths, header, recipe).screening_validation) is None:
        raise FedLedgerError("The table is too small for a validation set, so no round stores logits.")
    return validation


def match_pinned_validation(federation: Federation, validation: Validation) -> Validation:
    """Return `validation`, without its features in its digest if the rounds pin a digest of the labels alone.

    Raises:
        FedLedgerError: No round stores logits on these rows, so an audit would check nothing.
    """
    candidates = [validation]
    if validation.labels is not None:
        candidates.append(Validation(validation.compute_logits, validation.labels))
    pinned_digests = set(_iter_pinned_digests(federation))
    for candidate in candidates:
        if candidate.digest.hex() in pinned_digests:
            return candidate
    if pinned_digests:
        raise FedLedgerError(
            "No round used this validation set. Give the coordinator's rows, in the same order and with the same "
            "feature columns."
        )
    raise FedLedgerError("No round stores validation logits. Leave out --validation.")


def _iter_pinned_digests(federation: Federation) -> Iterator[str | None]:
    with federation.ledger.open_view() as view:
        for number in range(view.state.progress.latest + 1 if view.state.is_initialized else 0):
            for batch, _ in view.records.get_batches(number)[:1]:
                with suppress(DecodeError, MissingEvidenceError):  # the audit reports it
                    report = decode_screening_report(federation.ledger.evidence.get(batch.notes), len(batch.entries))
                    if report.logits:
                        yield report.validation
