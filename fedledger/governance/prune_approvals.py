"""Verification that a quorum of valid signatures approved each pruned round and each prune order.

An EVM cannot verify ML-DSA, so a forged vote can set a round's `pruned` flag. A deletion is irreversible, so it
requires valid signatures on all approvals.
"""

from collections.abc import Sequence

from ledger.crypto.signatures import EvidenceFetcher
from ledger.index.prune_orders import PruneOrder, build_prune_order
from ledger.records.actions import PruneRound
from ledger.records.signed import Record
from ledger.remedy.approvals import ApprovalLog, get_executed_actions, get_proposal_id
from ledger.rules.checkpoints import can_prune
from ledger.rules.replay import RecordReplayer


class PruneApprovals:
    """Replays one federation's history. Each record is applied once, however often it is passed."""

    def __init__(self, fetch: EvidenceFetcher) -> None:
        self._replayer = RecordReplayer()
        self._approvals = ApprovalLog(fetch)
        self._unapproved_rounds: set[int] = set()
        self._approved_rounds: set[int] = set()
        self._approved_orders: list[PruneOrder] = []
        self._forged_proposals: set[bytes] = set()

    def find_approved_rounds(self, history: Sequence[Record]) -> set[int]:
        """Return the rounds whose tensors may be deleted. `history` must extend that of the previous call."""
        self._add_new_records(history)
        return set(self._approved_rounds)

    def find_approved_orders(self, history: Sequence[Record]) -> list[PruneOrder]:
        """Return the orders that have only valid approvals, and whose execution no authentic quorum repudiated."""
        self._add_new_records(history)
        return [order for order in self._approved_orders if self._approvals.is_trusted(order.record)]

    def _add_new_records(self, history: Sequence[Record]) -> None:
        for record in history[self._replayer.frontier.count :]:
            self._add_record(record)

    def _add_record(self, record: Record) -> None:
        context = self._replayer.apply(record)
        self._approvals.add_record(record, context)
        # `ApprovalLog` passes a forged approval on to the executing record only if the proposal has an action.
        if (proposal_id := get_proposal_id(record)) and self._approvals.is_forged(context.record):
            self._forged_proposals.add(proposal_id)
        if (order := build_prune_order(record, context.state)) and order.proposal not in self._forged_proposals:
            self._approved_orders.append(order)
        rounds = {
            action.round for action in get_executed_actions(record, context.state) if isinstance(action, PruneRound)
        }
        if not rounds:
            return
        if self._approvals.is_forged(context.record):
            self._unapproved_rounds |= rounds
            return
        # The rules prune a round only once, so a prune through a later round also approves the earlier ones.
        last_round = max(rounds)
        previous_rounds = {
            number
            for number in self._unapproved_rounds
            if number < last_round and can_prune(context.state.rounds[number])
        }
        self._unapproved_rounds -= previous_rounds
        self._approved_rounds |= rounds | previous_rounds
