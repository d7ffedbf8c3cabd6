"""Whether a checkpoint may be released. Every command that answers that question calls `assess_releasability`."""

from dataclasses import dataclass
from typing import Literal

from fl_core.audit.verdict import DISPUTE_RULE, VERSION_TOPIC, Verdict
from fl_core.model.calibration import count_remaining_calibration_rounds
from fl_core.model.checkpoints import is_initial_model_repudiated
from fl_core.model.lineage import find_dependencies, get_round_status, list_ancestors
from ledger.rules.state import LedgerState, RoundPhase
from ledger.storage.evidence import EvidenceStore

ReleasabilityCode = Literal[
    "unknown-model",
    "repudiated",
    "disputed",
    "superseded",
    "pending",
    "calibrating",
    "audit-failed",
    "unaudited",
    "stale",
]


@dataclass(frozen=True)
class ReleasabilityReason:
    """One reason against a release. `code` is stable, `detail` is for display, and `rounds` are its causes."""

    code: ReleasabilityCode
    detail: str
    rounds: list[int]


@dataclass(frozen=True)
class Releasability:
    """A model is `releasable` if there are no `reasons` against it. Without `audit_ran`, only its state was read."""

    releasable: bool
    audit_ran: bool
    reasons: list[ReleasabilityReason]

    @property
    def contested_rounds(self) -> list[int]:
        """Return the disputed and repudiated rounds that the model depends on."""
        reasons = (reason for reason in self.reasons if reason.code in ("disputed", "repudiated"))
        return sorted(number for reason in reasons for number in reason.rounds)


def assess_releasability(
    state: LedgerState,
    evidence: EvidenceStore,
    number: int | None,
    verdict: Verdict | None = None,
    *,
    has_disputes_or_repudiations: bool = True,
    has_recoveries: bool = True,
) -> Releasability:
    """Decide whether the checkpoint of round `number` is final, in the head's ancestry, undisputed and audited.

    A recovered model must also have completed its calibration rounds.

    Args:
        state: The verified state.
        evidence: The store that holds the recipes of recoveries.
        number: The checkpoint's round, or None for a model that is not in the history.
        verdict: The verdict of an audit of this checkpoint's dependencies, if one ran.
        has_disputes_or_repudiations: False if the history is known to have none, which skips the walk of the ancestry.
        has_recoveries: False if the history is known to have none, which skips another such walk.
    """
    reasons = []
    if number is None:
        reasons.append(ReleasabilityReason("unknown-model", "The model is not a checkpoint of this history.", []))
    else:
        dependencies = []
        if has_disputes_or_repudiations or verdict:
            dependencies = sorted(find_dependencies(state, evidence, number))
        reasons += _find_state_reasons(state, number, dependencies, verdict)
        if has_recoveries and (remaining_count := count_remaining_calibration_rounds(state, evidence, number)):
            noun = "rounds" if remaining_count > 1 else "round"
            detail = f"The model is recovered, and needs {remaining_count} more calibration {noun}."
            reasons.append(ReleasabilityReason("calibrating", detail, [number]))
        if verdict:
            reasons += _find_unaudited_rounds(state, number, dependencies, verdict)
    if verdict and (findings := [finding for finding in verdict.findings if finding.rule != DISPUTE_RULE]):
        rounds = sorted({finding.round for finding in findings if finding.round is not None})
        detail = f"The audit has {len(findings)} finding{'s' * (len(findings) > 1)}."
        reasons.append(ReleasabilityReason("audit-failed", detail, rounds))
    return Releasability(not reasons, verdict is not None, reasons)


def _find_state_reasons(
    state: LedgerState, number: int, dependencies: list[int], verdict: Verdict | None
) -> list[ReleasabilityReason]:
    reasons = []
    statuses = dict(zip(dependencies, map(get_round_status, state.rounds.get_many(dependencies)), strict=True))
    codes: tuple[ReleasabilityCode, ...] = ("repudiated", "disputed")
    for code in codes:
        if rounds := [dependency for dependency, status in statuses.items() if status == code]:
            reasons.append(ReleasabilityReason(code, f"The model depends on a {code} round.", rounds))
    # Only round 0 itself: a model that replaces a repudiated initial model still descends from it.
    if number == 0 and is_initial_model_repudiated(state):
        reasons.append(ReleasabilityReason("repudiated", "A quorum repudiated the initial model.", [0]))
    head = state.progress.head
    if number != head and number not in list_ancestors(state, head):
        reasons.append(
            ReleasabilityReason("superseded", "The head does not descend from the model: it was rolled back.", [number])
        )
    if state.rounds[number].phase == RoundPhase.COMMITTED and not _is_final(state, number, verdict):
        reasons.append(
            ReleasabilityReason("pending", "A quorum of members has not validly attested the model.", [number])
        )
    return reasons


def _find_unaudited_rounds(
    state: LedgerState, number: int, dependencies: list[int], verdict: Verdict
) -> list[ReleasabilityReason]:
    """A round is audited if the audit recomputed it, or checked all but its tensors and a quorum attested it."""
    unsupported = {item.round for item in verdict.unchecked if item.topic == VERSION_TOPIC}
    # The initial model has nothing to recompute, and the checkpoint's own attestations have the code "pending".
    exempt = {0, number, *verdict.rests_on.recomputed}
    unattested = [
        dependency
        for dependency in dependencies
        if dependency not in exempt and not _is_final(state, dependency, verdict)
    ]
    reasons = []
    if rounds := [dependency for dependency in dependencies if dependency in unsupported]:
        detail = "The model depends on a round whose policy version this release cannot check. Upgrade fedledger."
        reasons.append(ReleasabilityReason("unaudited", detail, rounds))
    if unattested:
        detail = "The model depends on a round that neither this audit recomputed nor a quorum attested."
        reasons.append(ReleasabilityReason("unaudited", detail, unattested))
    return reasons


def _is_final(state: LedgerState, number: int, verdict: Verdict | None) -> bool:
    """The rules count an attestation without checking its ML-DSA signature, so recount without the forged ones."""
    round_ = state.rounds[number]
    forged = verdict.rests_on.forged_attestations.get(number) if verdict else None
    if not forged:
        return round_.final
    valid_approvals = [
        member
        for member in round_.approvals
        if member in state.council.members and state.members[member].name not in forged
    ]
    return round_.final and len(valid_approvals) >= state.council.quorum
