"""The blobs of the models that a retention rule has pruned."""

from collections.abc import Collection, Iterable

from fl_core.model.checkpoints import OPTIMIZER_ATTACHMENT, get_checkpoint
from ledger.errors import FedLedgerError
from ledger.index.prune_orders import PruneOrder, find_pruned_models
from ledger.records.parts import Checkpoint
from ledger.records.references import list_checkpoint_digests, list_model_digests
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore


def find_pruned_blobs(state: LedgerState, rounds: Collection[int]) -> dict[bytes, int]:
    """Return each blob that only the pruned models of `rounds` use, with one of those rounds.

    A model's blobs are its weights and its server optimizer state. Its other attachments are kept.
    """
    if not rounds:
        return {}
    pruned: dict[bytes, int] = {}
    retained = set[bytes]()
    for number, round_ in enumerate(state.rounds.get_many(range(state.progress.latest + 1))):
        if round_.checkpoint:
            blobs = _list_model_blobs(round_.checkpoint) if number in rounds else []
            pruned |= dict.fromkeys(blobs, number)
            retained.update(digest for digest in list_checkpoint_digests(round_.checkpoint) if digest not in blobs)
    return {digest: number for digest, number in pruned.items() if digest not in retained}


def find_deleted_models(
    state: LedgerState, evidence: EvidenceStore, orders: Iterable[PruneOrder], rounds: Iterable[int]
) -> list[int]:
    """Return those of `rounds` whose model `orders` prune and `evidence` no longer has."""
    pruned = find_pruned_models(state, orders)
    return [
        number
        for number in rounds
        if number in pruned
        and any(evidence.read(digest) is None for digest in _list_model_blobs(get_checkpoint(state, number)))
    ]


def require_stored_model(
    state: LedgerState, evidence: EvidenceStore, orders: Collection[PruneOrder], number: int
) -> None:
    """Raise `FedLedgerError` if a retention rule has deleted the model of round `number`."""
    if not find_deleted_models(state, evidence, orders, [number]):
        return
    pruned = find_pruned_models(state, orders)
    ancestor = number
    while ancestor in pruned:
        ancestor = state.rounds[ancestor].parent
    raise FedLedgerError(
        f"A vote pruned the model of round {number}. Its latest ancestor that is still stored is round {ancestor}."
    )


def _list_model_blobs(checkpoint: Checkpoint) -> list[bytes]:
    optimizer_state = checkpoint.get_attachment_digests().get(OPTIMIZER_ATTACHMENT)
    return [*list_model_digests(checkpoint), *([optimizer_state] if optimizer_state else [])]
