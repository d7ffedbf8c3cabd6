"""Checks that the recorded scores follow from the stored signals, and the signals from the updates."""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import asdict

from fl_core.audit.history import RecordedEntry, RecordedRound
from fl_core.audit.updates import UpdateChecker
from fl_core.audit.validation_signals import check_logits, recompute_validation_signals
from fl_core.audit.verdict import FindingCollector
from fl_core.coordinator.scoring import ReceivedUpdate, build_candidates, build_entry, describe_signal
from fl_core.coordinator.screening_view import screen_candidates
from fl_core.policy import Policy
from fl_core.screening import Baseline, ScreeningVersion, Validation, get_screening_version
from fl_core.screening.api import CUSTOM_SIGNAL_PREFIX
from fl_core.screening.validation_outputs import ValidationOutputs
from ledger.errors import DecodeError
from ledger.records.parts import UpdateValidity
from ledger.records.reasons import join_reasons
from ledger.records.screening_report import ScreeningReport, decode_screening_report
from ledger.storage.evidence import EvidenceStore

SignalValues = Mapping[str, int]

_ROUND_WIDE_FIELDS = ("version", "signals", "validation", "logits")


def check_notes(round_: RecordedRound, policy: Policy, evidence: EvidenceStore, report: FindingCollector) -> None:
    """Validate each batch's screening report (its notes), and set `note` on each of the round's rows."""
    is_screened = policy.screening and bool(round_.usable_rows)
    for number, batch, rows in round_.batches:
        with report.capture_errors("notes", number):
            notes = decode_screening_report(evidence.get(batch.notes), len(rows))
            for row, note in zip(rows, notes.entries, strict=True):
                row.note = note
            first = round_.notes = round_.notes or notes
            if any(getattr(notes, name) != getattr(first, name) for name in _ROUND_WIDE_FIELDS):
                raise DecodeError("The batch's notes differ from the round's first in version, signals or validation.")
            _check_signal_list(notes, is_screened, get_screening_version(policy.screening_version))
            names = {signal.name for signal in notes.signals}
            for row, note in zip(rows, notes.entries, strict=True):
                if note.values.keys() != (names if row.entry.intake == UpdateValidity.USABLE else set()):
                    report.add_finding(
                        "notes", "Its values are not those of the signals that ran.", number, row.client.name
                    )


def _check_signal_list(notes: ScreeningReport, is_screened: bool, screening: ScreeningVersion) -> None:
    if notes.signals and not is_screened:
        raise DecodeError("The notes list signals, but screening is off or no update is usable.")
    if is_screened and (missing := screening.tolerances.keys() - {signal.name for signal in notes.signals}):
        raise DecodeError(f"The built-in signal {min(missing)!r} was left out.")
    has_validation_signals = any(
        signal.name in screening.built_in and not signal.recomputable for signal in notes.signals
    )
    if bool(notes.logits) != bool(has_validation_signals and screening.measure_from_outputs):
        raise DecodeError("The notes must name validation logits exactly if they list signals that derive from them.")
    for signal in notes.signals:
        if signal.name.startswith(CUSTOM_SIGNAL_PREFIX):
            if signal.recomputable:
                raise DecodeError(f"The signal {signal.name!r} is listed as recomputable, but it is not built in.")
        elif signal.name not in screening.built_in or signal != describe_signal(screening.built_in[signal.name]):
            raise DecodeError(
                f"The signal {signal.name!r} differs from its definition in the round's screening version."
            )
        elif not signal.recomputable and notes.validation is None:
            raise DecodeError(f"The signal {signal.name!r} needs a validation set, and none is pinned.")


def check_scores(round_: RecordedRound, policy: Policy, updates: UpdateChecker, report: FindingCollector) -> None:
    """Check each entry against its client's status and its stored signal values. No tensors are needed."""
    for row in round_.rows:
        add_finding = partial(report.add_finding, record=row.record, client=row.client.name)
        entry = row.entry
        note = row.note
        is_recorded_barred = row.entry.intake == UpdateValidity.BARRED
        if is_recorded_barred and not row.at_opening.is_blocked and entry.client not in round_.blocked_while_open:
            add_finding("intake", "The client is recorded as barred, but was neither banned nor suspended.")
        if row.at_opening.is_blocked and not is_recorded_barred:
            add_finding(
                "intake", f"The client was {row.at_opening.effective_status} when the round opened, but was scored."
            )
        if row.update is None or note is None:
            continue
        # The text of a decoding error comes from libraries, so only its presence is checked.
        stored_reason = join_reasons(note.reasons) or "no reason"
        error = stored_reason if entry.intake == UpdateValidity.MALFORMED else ""
        received = ReceivedUpdate(
            entry.client, entry.update, row.update, partial(updates.load_weights, row), error=error
        )
        expected, expected_note = build_entry(
            received, stored_reason if is_recorded_barred else None, note.values, policy
        )
        if expected != entry:
            differences = [
                f"{name} {value}, not {getattr(expected, name)}"
                for name, value in asdict(entry).items()
                if value != getattr(expected, name)
            ]
            add_finding("score", f"The entry does not follow from its stored signals: it has {'; '.join(differences)}.")
        elif expected_note != note:
            add_finding(
                "notes", "The stored reasons or privacy figure do not follow from the signals and the signed update."
            )


def check_signals(
    round_: RecordedRound,
    policy: Policy,
    baseline: Baseline,
    updates: UpdateChecker,
    previous: Mapping[int, SignalValues],
    outputs: ValidationOutputs | None,
    validation: Validation | None,
    report: FindingCollector,
) -> None:
    """Recompute the signals, and compare them with the stored values within each signal's tolerance.

    Each update is measured against the others, so nothing is checked unless all usable updates are available.
    `outputs` are the round's stored validation outputs, which `validation` can check.
    """
    rows = round_.usable_rows
    received = [
        ReceivedUpdate(row.entry.client, row.entry.update, row.update, partial(updates.load_weights, row), summary)
        for row in rows
        if row.update and (summary := updates.summaries.get(row.entry.client))
    ]
    if len(received) < len(rows):
        return
    candidates = build_candidates(received, {row.entry.client: row.at_opening for row in rows}, previous, policy)
    screening = get_screening_version(policy.screening_version)
    result = screen_candidates(policy, baseline, candidates, [item.update.codec for item in received], validation)
    recomputed = [{name: values[name] for name in screening.tolerances if name in values} for values in result.values]
    _compare_signals(rows, recomputed, screening, "The updates give", report)
    if outputs:
        recomputed = recompute_validation_signals(round_, policy, candidates, outputs)
        _compare_signals(rows, recomputed, screening, "The stored validation logits give", report)
        unmeasured = screening.built_in.keys() - screening.tolerances.keys() - recomputed[0].keys()
        for row in rows:
            if row.note and (names := unmeasured & row.note.values.keys()):
                detail = f"The stored validation outputs give no value for the signal {min(names)!r}."
                report.add_finding("signal", detail, row.record, row.client.name)
        if validation:
            check_logits(round_, outputs, result.logits, report)


def _compare_signals(
    rows: Sequence[RecordedEntry],
    recomputed: Sequence[SignalValues],
    screening: ScreeningVersion,
    subject: str,
    report: FindingCollector,
) -> None:
    for row, measured in zip(rows, recomputed, strict=True):
        if row.note is None or measured.items() <= row.note.values.items():
            continue
        stored = row.note.values
        if differences := [
            f"{name} is {value}, not {stored.get(name, 'absent')}"
            for name, value in measured.items()
            if name not in stored or abs(stored[name] - value) > screening.built_in[name].tolerance
        ]:
            report.add_finding(
                "signal", f"{subject} other values: {'; '.join(differences)}.", row.record, row.client.name
            )
