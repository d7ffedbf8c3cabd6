"""Selection of the pruned models that may be deleted now."""

from collections.abc import Collection, Sequence

from fl_core.model.lineage import list_ancestors
from fl_core.model.releasability import assess_releasability
from ledger.index.prune_orders import PruneOrder, find_pruned_models
from ledger.ledger import LedgerView
from ledger.records.actions import AdoptCheckpoint, Rollback
from ledger.records.commands import Commit, Propose
from ledger.records.references import decode_proposed_actions, list_record_references
from ledger.records.signed import Record
from ledger.rules.state import LedgerState, ProposalOutcome
from ledger.storage.evidence import EvidenceStore


def find_deletable_models(view: LedgerView, evidence: EvidenceStore, orders: Sequence[PruneOrder]) -> set[int]:
    """Return the rounds whose model `orders` prune, except the latest releasable and those a pending proposal needs."""
    if not (pruned := find_pruned_models(view.state, orders)):
        return pruned
    return pruned - {_find_latest_releasable(view.state, evidence), *_list_proposed_bases(view)}


def list_required_references(state: LedgerState, record: Record, model_blobs: Collection[bytes]) -> set[bytes]:
    """Return the blobs that `record` references, without `model_blobs` if it references them as a checkpoint's."""
    has_committed = isinstance(record.body, Commit) or (
        isinstance(record.body, Propose) and state.proposals[record.id].outcome == ProposalOutcome.EXECUTED
    )
    return {digest for digest in list_record_references(record) if not (has_committed and digest in model_blobs)}


def _find_latest_releasable(state: LedgerState, evidence: EvidenceStore) -> int:
    ancestors = reversed(list_ancestors(state, state.progress.head))
    return next(
        (n for n in ancestors if state.rounds[n].final and assess_releasability(state, evidence, n).releasable), 0
    )


def _list_proposed_bases(view: LedgerView) -> list[int]:
    """Return the rounds that a pending proposal would make the head, or the parent of the head."""
    state = view.state
    return [
        action.to if isinstance(action, Rollback) else action.checkpoint.parent
        for proposal in state.proposals.get_many(view.records.get_ids(Propose))
        if proposal.outcome == ProposalOutcome.PENDING and proposal.epoch == state.council.epoch
        for action in decode_proposed_actions(proposal.actions)
        if isinstance(action, Rollback | AdoptCheckpoint)
    ]
