"""Proposals that remove clients from the model: a recovery, and the withdrawal of a client."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedledger.forensics.quality import QualityComparison
from fedledger.forensics.recovery_candidates import RecoveryCandidate, RecoveryOptions, select_candidate
from fedledger.forensics.recovery_plan import RecoveryPlan, plan_recovery
from fedledger.governance.actor import Actor, get_client_number
from fedledger.governance.council import build_ban_actions, find_last_round_without
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.proposals import Proposals, check_reason
from fedledger.governance.upgrade_codes import append_reason_code
from fl_core.model.lineage import find_last_clean_ancestor
from fl_core.policy import Policy
from ledger.errors import FedLedgerError
from ledger.records.actions import Action, AdoptCheckpoint, BanClient
from ledger.records.prune_codes import WithdrawalRule
from ledger.rules.state import LedgerState

_MAX_REASON_LENGTH = 4000
_UNMEASURED = "not measured on a validation set"
_logger = logging.getLogger("fedledger")


@dataclass(frozen=True)
class Recovery:
    """A rebuilt model. It is `exact` if no kept update was trained from a model that a removed client influenced.

    `replaces` is the round that was the head. `quality` is None if there was no validation set. The model is not
    releasable until `calibration_rounds` rounds have trained it.
    """

    model: str
    exact: bool
    parent: int
    rounds: list[int]
    proposal: ProposalInfo
    replaces: int
    method: Literal["replay", "projection"]
    calibration_rounds: int
    quality: QualityComparison | None


@dataclass(frozen=True)
class Withdrawal:
    """The proposal that withdraws `client`. `recovery` is None if the head has no update from that client."""

    client: str
    proposal: ProposalInfo
    recovery: Recovery | None


def propose_recovery(actor: Actor, names: Sequence[str], reason: str, ban: bool, options: RecoveryOptions) -> Recovery:
    """Propose as the head a model rebuilt without the clients in `names`. See `Forensics.recover`."""
    if not names:
        raise FedLedgerError("Name the clients to recover without.")
    reason = reason or f"recovered without {', '.join(names)}"[:_MAX_REASON_LENGTH]
    check_reason(reason)
    ledger = actor.ledger
    with ledger.open_view() as view:
        state = view.state
        actor.get_member_number(state)
        removed = {get_client_number(state, name) for name in names}
        plan = plan_recovery(view, ledger.evidence, find_last_round_without(view, ledger.evidence, names), removed)
        # A removed client that took part in the calibration rounds would be in the model again.
        bans = build_ban_actions(view, names) if ban or options.calibration_rounds else []
        if options.calibration_rounds:
            _require_version_2(state)
    candidate = select_candidate(ledger, state, plan, options)
    return _propose_candidate(actor, plan, candidate, bans, _append_quality(reason, candidate))


def propose_withdrawal(actor: Actor, name: str, reason: str, options: RecoveryOptions) -> Withdrawal:
    """Propose to ban the client `name`, recover without it, and prune its tensors. See `Forensics.withdraw_client`."""
    ledger = actor.ledger
    with ledger.open_view() as view:
        state = view.state
        actor.get_member_number(state)
        client = get_client_number(state, name)
        name = state.clients[client].name
        reason = reason or f"{name} withdraws"
        check_reason(reason)
        _require_version_2(state)
        clean_round = find_last_clean_ancestor(state, ledger.evidence, {client}, view.records.get_whitelist)
        plan = None if clean_round is None else plan_recovery(view, ledger.evidence, clean_round, {client})
    # The code applies to the clients that the proposal bans, so it has this action for a banned client too.
    bans: list[Action] = [BanClient(client)]
    if plan is None:
        reason = append_reason_code(reason, WithdrawalRule(0).format_code())
        return Withdrawal(name, Proposals(actor).propose(bans, reason), None)
    candidate = select_candidate(ledger, state, plan, options)
    code = WithdrawalRule(candidate.recipe.calibration_rounds).format_code()
    recovery = _propose_candidate(
        actor, plan, candidate, bans, append_reason_code(_append_quality(reason, candidate), code)
    )
    return Withdrawal(name, recovery.proposal, recovery)


def _require_version_2(state: LedgerState) -> None:
    if (version := Policy.from_on_chain(state.council.terms).recovery_version) < 2:
        raise FedLedgerError(
            f"Calibration rounds and withdrawals need recovery_version 2, and the policy has {version}. "
            "Run `fedledger upgrade` first."
        )


def _append_quality(reason: str, candidate: RecoveryCandidate) -> str:
    """The reason is signed with the proposal, and every release shows it to the voters."""
    return f"{reason} ({candidate.quality.format_summary() if candidate.quality else _UNMEASURED})"


def _propose_candidate(
    actor: Actor, plan: RecoveryPlan, candidate: RecoveryCandidate, bans: Sequence[Action], reason: str
) -> Recovery:
    rebuilt = candidate.rebuilt
    if not (candidate.quality or rebuilt.exact or candidate.recipe.calibration_rounds):
        _logger.warning(
            "The rebuilt model is approximate and is %s. It can be much worse than the head, round %d. "
            "Pass a validation set (--data) to check that before it is proposed.",
            _UNMEASURED,
            plan.head,
        )
    proposal = Proposals(actor).propose([*bans, AdoptCheckpoint(rebuilt.checkpoint)], reason, blobs=rebuilt.blobs)
    return Recovery(
        model=rebuilt.checkpoint.model.hex(),
        exact=rebuilt.exact,
        parent=plan.parent,
        rounds=[source.round for source in plan.sources],
        proposal=proposal,
        replaces=plan.head,
        method="replay" if candidate.recipe.target is None else "projection",
        calibration_rounds=candidate.recipe.calibration_rounds,
        quality=candidate.quality,
    )
