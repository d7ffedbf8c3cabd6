"""Prune orders: the executed proposals that have a prune code, and the evidence that each permits to delete.

A rule is evaluated on the state in which its proposal executes, so every member and auditor derives the same order.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ledger.records.actions import BanClient
from ledger.records.prune_codes import RetentionRule, WithdrawalRule, parse_prune_code
from ledger.records.signed import Record
from ledger.remedy.approvals import get_executed_actions, get_proposal_id
from ledger.rules.checkpoints import can_prune
from ledger.rules.state import LedgerState, ProposalOutcome, RoundPhase, RoundState


class PruneOrder(Struct, frozen=True):
    """The effect of the prune code of `proposal`, which `record` executed when `last_round` was the latest round.

    `clients` are withdrawn: their tensors up to `last_round` are pruned once `calibration_rounds` later rounds have
    committed. `models` are the rounds whose model is pruned.
    """

    proposal: bytes
    record: bytes
    last_round: int
    clients: tuple[int, ...] = ()
    calibration_rounds: int = 0
    models: tuple[int, ...] = ()


def build_prune_order(record: Record, state: LedgerState) -> PruneOrder | None:
    """Return the order that `record` executed, or None. `state` is the state immediately after it."""
    if (proposal_id := get_proposal_id(record)) is None or not state.is_initialized:
        return None
    proposal = state.proposals[proposal_id]
    last_round = state.progress.latest
    match parse_prune_code(proposal.reason) if proposal.outcome == ProposalOutcome.EXECUTED else None:
        case WithdrawalRule(calibration_rounds):
            actions = get_executed_actions(record, state)
            clients = tuple(action.client for action in actions if isinstance(action, BanClient))
            return PruneOrder(proposal_id, record.id, last_round, clients, calibration_rounds)
        case RetentionRule() as rule:
            return PruneOrder(proposal_id, record.id, last_round, models=tuple(select_models(state, rule)))
    return None


def select_models(state: LedgerState, rule: RetentionRule) -> list[int]:
    """Return the rounds whose model `rule` prunes in `state`.

    Of the head's ancestors, it keeps the initial, adopted and recovered models.
    """
    rounds = _list_rounds(state)
    ancestors = set()
    number = state.progress.head
    while number:
        ancestors.add(number)
        number = rounds[number].parent
    required = _find_required_models(state)
    return [
        number
        for number, round_ in enumerate(rounds[1 : rule.through + 1], 1)
        if round_.checkpoint
        and can_prune(round_)
        and number not in required
        and (round_.kind == "round" and number % rule.keep_every if number in ancestors else rule.superseded)
    ]


def find_pruned_models(state: LedgerState, orders: Iterable[PruneOrder]) -> set[int]:
    """Return the rounds whose model `orders` prune, except those that a later rollback has brought into use."""
    ordered = {number for order in orders for number in order.models}
    return ordered - _find_required_models(state) if ordered else set()


def find_withdrawn_clients(state: LedgerState, orders: Sequence[PruneOrder]) -> dict[int, set[int]]:
    """Return, by round, the clients whose update tensors `orders` prune.

    A round is included once it has been final, void or repudiated: until then, members need its tensors to attest it.
    """
    withdrawals = [order for order in orders if order.clients]
    rounds = _list_rounds(state) if withdrawals else []
    clients_by_round: dict[int, set[int]] = defaultdict(set)
    for order in withdrawals:
        later_rounds = rounds[order.last_round + 1 :]
        if (
            sum(round_.kind == "round" and bool(round_.checkpoint) for round_ in later_rounds)
            < order.calibration_rounds
        ):
            continue
        for number, round_ in enumerate(rounds[: order.last_round + 1]):
            # A dispute or a revoked attestation after the deletion does not make that deletion a violation.
            if round_.kind == "round" and (can_prune(round_) or round_.final or round_.overruled):
                clients_by_round[number].update(order.clients)
    return dict(clients_by_round)


def _find_required_models(state: LedgerState) -> set[int]:
    """Return the head, and the base of each round that is open or that an audit can still recompute."""
    bases = {
        round_.parent
        for round_ in _list_rounds(state)
        if round_.kind == "round" and not round_.pruned and (round_.batches or round_.phase == RoundPhase.OPEN)
    }
    return bases | {state.progress.head}


def _list_rounds(state: LedgerState) -> list[RoundState]:
    return state.rounds.get_many(range(state.progress.latest + 1))
