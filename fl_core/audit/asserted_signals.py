"""Detection of exclusions that depend only on asserted signals, which an audit cannot recompute."""

from collections.abc import Set

from msgspec.structs import replace

from fl_core.audit.history import RecordedRound, ReplayStep
from fl_core.audit.verdict import FindingCollector
from fl_core.policy import Policy
from fl_core.screening import get_screening_version
from ledger.records.parts import BatchEntry, UpdateValidity
from ledger.rules.context import EventKind
from ledger.rules.reputation import decide_entry

_CUSTOM_SIGNAL_CAUSE = "asserted signals alone: custom signals, which an audit cannot recompute."
_STORED_OUTPUT_CAUSE = (
    "asserted signals alone: custom signals, or validation outputs, which `audit verify --validation` checks."
)


class AssertedSignalTracker:
    """Track the reputation and status that each client would have without asserted signals.

    This also detects a quarantine that such signals caused over several rounds.
    """

    def __init__(self) -> None:
        self._counterfactual_states: dict[int, tuple[int, int]] = {}

    def observe_step(self, step: ReplayStep) -> None:
        """Apply the assessments, reinstatements and restorations in `step`."""
        for event in step.context.events:
            if event.client is not None and event.kind == EventKind.ASSESS:
                client = step.before.clients[event.client]
                self._counterfactual_states.setdefault(event.client, (client.reputation, client.status))
            elif event.client is not None and event.kind in (EventKind.REINSTATE, EventKind.RESTORE):
                self._counterfactual_states.pop(event.client, None)

    def report_exclusions(
        self, round_: RecordedRound, policy: Policy, report: FindingCollector, is_validated: bool
    ) -> None:
        """Add an unchecked item to `report` for each client that lost much of its weight to asserted signals.

        `is_validated` says that the audit checks the round's logits, so that only custom signals are asserted.
        """
        screening = get_screening_version(policy.screening_version)
        checked_names = (screening.built_in if is_validated else screening.tolerances).keys()
        # Reweighting, which an audit repeats from the stored logits, routinely applies factors down to 1/20.
        max_factor, loss = (25, "nearly all") if screening.measure_from_outputs else (2, "over half")
        cause = "asserted signals alone, such as validation loss, which an audit cannot recompute."
        if screening.measure_from_outputs:
            cause = _CUSTOM_SIGNAL_CAUSE if is_validated else _STORED_OUTPUT_CAUSE
        reduced_rows = []
        reduced_weight = 0
        retained_weight = sum(row.decision.weight for row in round_.rows)
        for row in round_.rows:
            number = row.entry.client
            decision = row.decision
            entry = _rescore_without_asserted_signals(
                row.entry, row.note.values if row.note else {}, checked_names, policy
            )
            if entry == row.entry and number not in self._counterfactual_states:
                continue
            reputation, status = self._counterfactual_states.pop(number, (row.client.reputation, row.client.status))
            counterfactual = decide_entry(
                entry, replace(row.client, reputation=reputation, status=status), round_.terms
            )
            if (counterfactual.reputation, counterfactual.status) != (decision.reputation, decision.status):
                self._counterfactual_states[number] = counterfactual.reputation, counterfactual.status
            if counterfactual.weight > max_factor * decision.weight:
                reduced_rows.append(row)
                reduced_weight += counterfactual.weight
            else:
                retained_weight += counterfactual.weight - decision.weight
        # Version 2 also reduces small honest sites to the minimum. That matters if it shifts control of the round.
        lists_reductions = not screening.measure_from_outputs or reduced_weight > retained_weight
        for row in reduced_rows:
            if lists_reductions or not row.decision.weight:
                effect = f"It lost {loss} of its weight" if row.decision.weight else "It was excluded"
                report.add_unchecked("asserted", f"{effect} on {cause}", row.client.name)


def _rescore_without_asserted_signals(
    entry: BatchEntry, values: dict[str, int], checked_names: Set[str], policy: Policy
) -> BatchEntry:
    if entry.intake != UpdateValidity.USABLE or values.keys() <= checked_names:
        return entry
    recomputable = {name: value for name, value in values.items() if name in checked_names}
    score = get_screening_version(policy.screening_version).compute_score(recomputable, policy.thresholds)
    return replace(entry, score=score.score, share=score.share)
