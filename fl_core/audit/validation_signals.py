"""Checks that the validation signals follow from a round's stored logits, and those logits from its updates."""

from collections.abc import Sequence

from fl_core.audit.history import RecordedRound
from fl_core.audit.verdict import Finding, FindingCollector
from fl_core.policy import Policy
from fl_core.screening import Candidate, Validation, get_screening_version
from fl_core.screening.api import to_signal_rows
from fl_core.screening.validation_outputs import ValidationOutputs, decode_validation_outputs
from ledger.records.encoding import sha256
from ledger.storage.evidence import EvidenceStore


def is_round_validation(round_: RecordedRound, validation: Validation | None) -> bool:
    """Return whether `round_` stores logits, and pins the digest of `validation` as their validation set."""
    notes = round_.notes
    return bool(validation and notes and notes.logits and notes.validation == validation.digest.hex())


def read_validation_outputs(
    round_: RecordedRound, evidence: EvidenceStore, report: FindingCollector
) -> ValidationOutputs | None:
    """Return the stored outputs of `round_`, or None if it has none or they are unavailable, which is reported."""
    if not (round_.notes and round_.notes.logits):
        return None
    digest = bytes.fromhex(round_.notes.logits)
    record = round_.batches[0][0]
    report.tensor_digests.append(digest)
    data = evidence.read(digest)
    if data is None:
        detail = f"The validation logits {digest.hex()} are missing, and no vote pruned them."
        report.missing_tensors.append(Finding("evidence", detail, round_.number, record))
    elif sha256(data) != digest:
        report.add_finding("evidence", f"The validation logits {digest.hex()} are altered. Restore the file.", record)
    else:
        with report.capture_errors("notes", record):
            return decode_validation_outputs(data, len(round_.usable_rows))
    return None


def recompute_validation_signals(
    round_: RecordedRound, policy: Policy, candidates: Sequence[Candidate], outputs: ValidationOutputs
) -> list[dict[str, int]]:
    """Return each candidate's validation signals, from `outputs` and from its stored values of the other signals."""
    measure = get_screening_version(policy.screening_version).measure_from_outputs
    assert measure, "check_notes rejects logits under a version that stores none"
    stored = [row.note.values if row.note else {} for row in round_.usable_rows]
    return to_signal_rows(measure(candidates, stored, outputs, policy.thresholds))


def check_logits(
    round_: RecordedRound, stored: ValidationOutputs, measured: bytes | None, report: FindingCollector
) -> None:
    """Compare the `stored` outputs with those `measured` on the auditor's copy of the validation set."""
    rows = round_.usable_rows
    mismatches = stored.find_mismatches(decode_validation_outputs(measured, len(rows))) if measured else [0]
    if 0 in mismatches:
        detail = "The base model gives other validation logits than the stored ones. Check the prediction function."
        report.add_finding("logits", detail, round_.batches[0][0])
        return
    for row in (rows[index - 1] for index in mismatches):
        report.add_finding(
            "logits", "The update gives other validation logits than the stored ones.", row.record, row.client.name
        )
