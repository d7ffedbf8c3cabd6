"""The actions and the reason of a `prune` proposal."""

from fedledger.governance.proposals import check_reason
from fedledger.governance.upgrade_codes import append_reason_code
from fl_core.model.checkpoints import validate_round_number
from ledger.errors import FedLedgerError
from ledger.index.prune_orders import find_pruned_models, select_models
from ledger.ledger import LedgerView
from ledger.records.actions import PruneRound
from ledger.records.prune_codes import RetentionRule
from ledger.rules.checkpoints import can_prune

_MAX_KEEP_EVERY = (1 << 32) - 1


def build_prune_proposal(
    view: LedgerView, through: int, superseded: bool, keep_every: int, reason: str
) -> tuple[list[PruneRound], str]:
    """Return the actions, and `reason` with the code of any retention rule. Raise if they would delete nothing."""
    check_reason(reason)
    if type(keep_every) is not int or not 1 <= keep_every <= _MAX_KEEP_EVERY:
        raise FedLedgerError(f"keep_every must be an integer from 1 to {_MAX_KEEP_EVERY}, got {keep_every!r}.")
    state = view.state
    through = validate_round_number(state, through)
    prunes = [
        PruneRound(number)
        for number, round_ in enumerate(state.rounds.get_many(range(through + 1)))
        if round_.kind == "round" and not round_.pruned and can_prune(round_)
    ]
    rule = RetentionRule(through, bool(superseded), keep_every) if superseded or keep_every > 1 else None
    if not prunes and not (
        rule and set(select_models(state, rule)) - find_pruned_models(state, view.records.prune_orders)
    ):
        detail = ", and the rule selects no model that is not pruned already" if rule else ""
        raise FedLedgerError(
            f"No round up to {through} is both final and unpruned{detail}. `fedledger attest` makes one final."
        )
    return prunes, append_reason_code(reason, rule.format_code()) if rule else reason
