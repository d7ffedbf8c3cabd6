"""Attribution of a model's loss on given rows to the clients whose updates it contains."""

from fedledger.forensics.stored_rounds import load_unpruned_rounds
from fl_core.forensics.attribution import ClientAttribution, LossAttribution, Trace
from fl_core.forensics.influence import InfluenceEstimator
from fl_core.forensics.similarity import compute_suspect_similarity
from fl_core.model import checkpoints
from fl_core.model.lineage import find_last_ancestor_before, list_source_rounds
from fl_core.model.pruned_models import require_stored_model
from fl_core.screening import Validation
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger


def trace_loss(
    ledger: Ledger, rows: Validation, *, reference: Validation | None = None, round: int | None = None
) -> Trace:
    """Attribute the loss on `rows` of the model of `round`, by default the head, to clients. See `Forensics.trace`."""
    evidence = ledger.evidence
    with ledger.open_view() as view:
        state = view.state
        number = state.progress.head if round is None else round
        require_stored_model(state, evidence, view.records.prune_orders, number)
        model = checkpoints.load_model(evidence, checkpoints.get_checkpoint(state, number))
        sources = list_source_rounds(state, evidence, number)
        skipped = [source.round for source in sources if state.rounds[source.round].pruned]
        names = [client.name for client in state.clients.get_many(range(state.client_count))]
    estimator = InfluenceEstimator(model, rows, reference)
    if not (
        influences := [estimator.measure_round(stored_round) for stored_round in load_unpruned_rounds(ledger, sources)]
    ):
        raise FedLedgerError(f"No stored update is in the model of round {number}, so there is nothing to trace.")
    attribution = LossAttribution(
        influences,
        estimator.suspect_projection,
        len(names),
        lambda suspects: [
            compute_suspect_similarity(stored_round, suspects) for stored_round in load_unpruned_rounds(ledger, sources)
        ],
    )
    attributions = map(
        ClientAttribution,
        names,
        attribution.attributed_loss.tolist(),
        attribution.z_scores.tolist(),
        attribution.suspect_mask.tolist(),
        attribution.flipper_mask.tolist(),
        strict=True,
    )
    ranking = [
        item for item, is_participant in zip(attributions, attribution.participant_mask, strict=True) if is_participant
    ]
    ranking.sort(key=lambda item: (item.suspect, item.harm), reverse=True)
    first_bad_round = attribution.first_bad_round
    with ledger.open_view() as view:
        last_clean_round = (
            None if first_bad_round is None else find_last_ancestor_before(view.state, number, first_bad_round)
        )
    return Trace(
        number,
        [item.client for item in ranking if item.suspect],
        first_bad_round,
        last_clean_round,
        ranking,
        skipped,
    )
