"""The backdoor scan of the stored updates that a model contains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedledger.forensics.stored_rounds import load_round, load_unpruned_rounds
from fl_core.forensics.backdoors.detection import ScanTest
from fl_core.forensics.backdoors.peer_test import MIN_CLIENT_COUNT
from fl_core.forensics.backdoors.scanner import find_suspects
from fl_core.forensics.backdoors.sketch import ModelSketcher
from fl_core.forensics.backdoors.subspace import DeltaBatch
from fl_core.forensics.stored_round import StoredRound
from fl_core.model import checkpoints
from fl_core.model.lineage import SourceRound, find_last_ancestor_before, list_source_rounds
from fl_core.model.pruned_models import require_stored_model
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger


@dataclass(frozen=True)
class ScanFinding:
    """A suspect, whose updates to `tensor` show an input pattern in `rounds` that other updates lack.

    `test` is `change` if the pattern was new to all recent updates, or `peers` if it is sparse and the other clients
    lack it. `ratio` is the pattern's energy over that test's baseline, and `concentration` the fraction of it that a
    few input columns explain. `first_bad_round` is the client's first round, unless the pattern appeared abruptly.
    """

    client: str
    first_bad_round: int
    rounds: list[int]
    test: ScanTest
    tensor: str
    ratio: float
    concentration: float


@dataclass(frozen=True)
class Scan:
    """The result of a scan of the model of `round`.

    It read the tensors `tensors` in the rounds `scanned`. `skipped` lists the pruned rounds, and `warnings` everything
    that limits the result.
    """

    round: int
    suspects: list[str]
    first_bad_round: int | None
    last_clean_checkpoint: int | None
    findings: list[ScanFinding]
    tensors: list[str]
    scanned: list[int]
    skipped: list[int]
    warnings: list[str]


def scan_history(ledger: Ledger, round: int | None = None) -> Scan:
    """Scan the updates in the model of `round`, by default the head. See `Forensics.scan`."""
    with ledger.open_view() as view:
        state = view.state
        number = state.progress.head if round is None else round
        checkpoint = checkpoints.get_checkpoint(state, number)
        require_stored_model(state, ledger.evidence, view.records.prune_orders, number)
        sources = list_source_rounds(state, ledger.evidence, number)
        skipped = [source.round for source in sources if state.rounds[source.round].pruned]
        names = [client.name for client in state.clients.get_many(range(state.client_count))]
    clients_by_round = {round_.number: _list_clients(round_) for round_ in load_unpruned_rounds(ledger, sources)}
    if not clients_by_round:
        cause = "Its rounds are pruned." if skipped else "Run some rounds first."
        raise FedLedgerError(
            f"No stored update is in the model of round {number}, so there is nothing to scan. {cause}"
        )
    sketcher = ModelSketcher(
        next(load_unpruned_rounds(ledger, sources)).read_base().weights,
        checkpoints.load_model(ledger.evidence, checkpoint),
        max(map(len, clients_by_round.values())),
    )
    suspects = find_suspects(lambda: _sketch_rounds(ledger, sources, sketcher), sketcher.is_convolutional)
    first_rounds = _find_first_rounds(ledger, sources) if suspects else {}
    findings = [
        ScanFinding(
            client=names[suspect.client],
            first_bad_round=first_rounds[suspect.client] if suspect.onset is None else suspect.onset,
            rounds=suspect.rounds,
            test=suspect.detection.test,
            tensor=suspect.tensor,
            ratio=suspect.detection.ratio,
            concentration=1 - suspect.detection.excess.sparse_residual,
        )
        for suspect in suspects
    ]
    first_bad_round = min((finding.first_bad_round for finding in findings), default=None)
    with ledger.open_view() as view:
        last_clean = None if first_bad_round is None else find_last_ancestor_before(view.state, number, first_bad_round)
    tensors = [layer.name for layer in sketcher.layers]
    return Scan(
        round=number,
        suspects=[finding.client for finding in findings],
        first_bad_round=first_bad_round,
        last_clean_checkpoint=last_clean,
        findings=findings,
        tensors=tensors,
        scanned=list(clients_by_round),
        skipped=skipped,
        warnings=list(_iter_warnings(tensors, len(set().union(*clients_by_round.values())), len(skipped))),
    )


def _list_clients(round_: StoredRound) -> list[int]:
    return [entry.client for entry, decision in round_.decided_entries if decision.weight]


def _sketch_rounds(
    ledger: Ledger, sources: Sequence[SourceRound], sketcher: ModelSketcher
) -> Iterator[dict[str, DeltaBatch]]:
    for round_ in load_unpruned_rounds(ledger, sources):
        base = round_.read_base()
        updates = ((client, contribution.load()) for client, contribution in round_.build_whitelist(base).items())
        yield sketcher.sketch_round(round_.number, base.weights, updates)


def _find_first_rounds(ledger: Ledger, sources: Sequence[SourceRound]) -> dict[int, int]:
    """Return the first of `sources`, pruned or not, that whitelisted each client."""
    return {
        client: source.round for source in reversed(sources) for client in _list_clients(load_round(ledger, source))
    }


def _iter_warnings(tensors: Sequence[str], client_count: int, pruned_count: int) -> Iterator[str]:
    if not tensors:
        yield "Training changed no weight matrix with 3 or more inputs, so no update was tested."
    if client_count < MIN_CLIENT_COUNT:
        yield f"With fewer than {MIN_CLIENT_COUNT} clients, only an attack that starts after round 1 can be found."
    if pruned_count:
        yield f"{pruned_count} pruned round(s) could not be scanned. A backdoor planted in them may not be found."
