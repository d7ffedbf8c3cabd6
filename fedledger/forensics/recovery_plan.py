"""Selection of the checkpoint and the rounds from which a recovery rebuilds the head."""

from dataclasses import dataclass

from fl_core.model.lineage import SourceRound, list_ancestors, list_source_rounds
from fl_core.model.pruned_models import find_deleted_models
from fl_core.policy import Policy
from ledger.index.prune_orders import find_withdrawn_clients
from ledger.ledger import LedgerView
from ledger.rules.state import RoundPhase
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class RecoveryPlan:
    """The rounds of the head after the checkpoint `parent`.

    The updates of `sources` can be used. Those of `omitted_rounds` are pruned or have variable shapes. The plan
    `is_replayable` if it omits no round, and no source has a custom aggregation rule.
    """

    head: int
    parent: int
    sources: tuple[SourceRound, ...]
    omitted_rounds: list[int]
    is_replayable: bool

    @property
    def retraining_round_count(self) -> int:
        """Return the number of rounds that retraining from `parent` would repeat."""
        return len(self.sources) + len(self.omitted_rounds)


def plan_recovery(view: LedgerView, evidence: EvidenceStore, clean_round: int, removed: set[int]) -> RecoveryPlan:
    """Plan the removal of the clients `removed`. `clean_round` is the head's last ancestor without their updates."""
    state = view.state
    head = state.progress.head
    parent = _find_stored_ancestor(view, evidence, clean_round)
    later_sources = list_source_rounds(state, evidence, head)[len(list_source_rounds(state, evidence, parent)) :]
    # After a rollback to before a withdrawal, the head has rounds that lack that client's tensors.
    withdrawn = find_withdrawn_clients(state, view.records.prune_orders)
    sources = []
    omitted_rounds = []
    is_replayable = True
    for source in later_sources:
        round_ = state.rounds[source.round]
        policy = Policy.from_on_chain(round_.terms)
        if round_.pruned or policy.variable_shapes:
            omitted_rounds.append(source.round)
        else:
            sources.append(SourceRound(source.round, source.without.union(removed, withdrawn.get(source.round, ()))))
        is_replayable &= not round_.pruned and policy.rule != "custom"
    return RecoveryPlan(head, parent, tuple(sources), omitted_rounds, is_replayable)


def _find_stored_ancestor(view: LedgerView, evidence: EvidenceStore, number: int) -> int:
    """Return the last committed ancestor of round `number`, itself included, whose model is not deleted."""
    state = view.state
    ancestors = list_ancestors(state, number)
    deleted = set(find_deleted_models(state, evidence, view.records.prune_orders, ancestors))
    return max(n for n in ancestors if n not in deleted and state.rounds[n].phase == RoundPhase.COMMITTED)
