"""Loading of a home's stored rounds. Each function holds the home's lock only while it reads the state."""

from collections.abc import Iterator, Sequence
from functools import partial

from fl_core.forensics.stored_round import StoredRound
from fl_core.model.lineage import SourceRound
from ledger.index.prune_orders import find_withdrawn_clients
from ledger.ledger import Ledger
from ledger.records.parts import BatchEntry, Decision


def read_decisions(ledger: Ledger, number: int) -> list[tuple[BatchEntry, Decision]]:
    """Return the entries of round `number` with the contract's decisions."""
    with ledger.open_view() as view:
        return view.records.get_decisions(number)


def load_round(ledger: Ledger, source: SourceRound) -> StoredRound:
    """Return a reader of the round `source`."""
    with ledger.open_view() as view:
        return StoredRound(view.state, ledger.evidence, partial(read_decisions, ledger), source)


def load_unpruned_rounds(ledger: Ledger, sources: Sequence[SourceRound]) -> Iterator[StoredRound]:
    """Yield a reader for each of `sources` that is not pruned and has a whitelisted update.

    It omits the updates whose tensors a withdrawal has pruned.
    """
    with ledger.open_view() as view:
        withdrawn = find_withdrawn_clients(view.state, view.records.prune_orders)
    for source in sources:
        stored_round = load_round(
            ledger, source._replace(without=source.without.union(withdrawn.get(source.round, ())))
        )
        if not stored_round.pruned and any(decision.weight for _, decision in stored_round.decided_entries):
            yield stored_round
