"""The ancestry of a checkpoint, and the rounds whose updates it contains."""

from collections.abc import Callable, Collection
from typing import Annotated, Literal, NamedTuple

import msgspec

from fl_core.model.checkpoints import RECOVERY_ATTACHMENT, get_checkpoint, load_attachment
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.records.json_limits import decode_json
from ledger.records.parts import ARCHITECTURE_RULE, Checkpoint
from ledger.rules.state import LedgerState, RoundPhase, RoundState
from ledger.storage.evidence import EvidenceStore


class SourceRound(NamedTuple):
    """A round whose whitelisted updates are in a model, apart from those of the clients in `without`."""

    round: int
    without: frozenset[int] = frozenset()


class RecoveryRecipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rounds that a recovery replayed, in order, on its parent checkpoint.

    It is `exact` if no update that it keeps was trained from a model that a removed client had influenced. Version 2
    adds two fields. With a `target`, that round's model is projected on the updates, which are not replayed. The
    model is not releasable until `calibration_rounds` rounds have trained it.
    """

    version: Literal[1, 2]
    sources: tuple[SourceRound, ...]
    exact: bool
    target: int | None = None
    calibration_rounds: Annotated[int, msgspec.Meta(ge=0)] = 0


def encode_recipe(recipe: RecoveryRecipe) -> bytes:
    """Return the content of the attachment that holds `recipe`."""
    return msgspec.json.encode(recipe, order="deterministic")


def list_ancestors(state: LedgerState, number: int) -> list[int]:
    """Return the round numbers on the parent chain from 0 to `number`, inclusive."""
    state.rounds.prefetch(range(number + 1))
    ancestors = [number]
    while ancestors[-1]:
        ancestors.append(state.rounds[ancestors[-1]].parent)
    return ancestors[::-1]


def load_round_recipe(state: LedgerState, evidence: EvidenceStore, number: int) -> RecoveryRecipe | None:
    """Return the recipe of round `number`, or None if it has none, as for a model adopted without a replay."""
    return load_recipe(evidence, get_checkpoint(state, number))


def load_recipe(evidence: EvidenceStore, checkpoint: Checkpoint) -> RecoveryRecipe | None:
    """Return the recipe attached to `checkpoint`, or None if it has none."""
    data = load_attachment(evidence, checkpoint, RECOVERY_ATTACHMENT)
    try:
        return None if data is None else decode_json(data, RecoveryRecipe)
    except msgspec.DecodeError as error:
        raise DecodeError(f"The recovery's recipe cannot be read: {error}.") from error


def list_source_rounds(state: LedgerState, evidence: EvidenceStore, number: int) -> list[SourceRound]:
    """Return every round whose updates are in the checkpoint of round `number`, oldest first."""
    sources: list[SourceRound] = []
    for ancestor in list_ancestors(state, number):
        if state.rounds[ancestor].kind == "round":
            sources.append(SourceRound(ancestor))
        elif state.rounds[ancestor].kind == "recovery" and get_checkpoint(state, ancestor).rule == ARCHITECTURE_RULE:
            sources = []  # earlier updates have other tensors, so nothing can replay or trace them in this model
        elif state.rounds[ancestor].kind == "recovery" and (recipe := load_round_recipe(state, evidence, ancestor)):
            sources += recipe.sources
    return sources


def find_last_clean_ancestor(
    state: LedgerState, evidence: EvidenceStore, clients: set[int], get_whitelist: Callable[[int], set[int]]
) -> int | None:
    """Return the head's last ancestor with no update from `clients`, or None if the head has none either.

    `get_whitelist` returns the whitelisted clients of a round.
    """
    head = state.progress.head
    for source in list_source_rounds(state, evidence, head):
        if (clients - source.without) & get_whitelist(source.round):
            return find_last_ancestor_before(state, head, source.round)
    return None


def find_last_ancestor_before(state: LedgerState, number: int, source: int) -> int:
    """Return the last committed ancestor of round `number` that precedes round `source`.

    `source` need not be an ancestor itself: a recovery may have replayed its updates.
    """
    return max(n for n in list_ancestors(state, number) if n < source and state.rounds[n].phase == RoundPhase.COMMITTED)


def get_round_status(round_: RoundState) -> str:
    """Return one of open, void, repudiated, disputed, final and pending."""
    if round_.phase != RoundPhase.COMMITTED:
        return str(round_.phase)
    return "disputed" if round_.disputes else "final" if round_.final else "pending"


def find_dependencies(state: LedgerState, evidence: EvidenceStore, number: int) -> set[int]:
    """Return round `number`, its ancestors, and the rounds that a recovery among them replayed.

    An unreadable recipe, or one that names nonexistent rounds, does not raise an error.
    """
    ancestors = list_ancestors(state, number)
    return set(ancestors).union(*(_find_replayed_rounds(state, evidence, ancestor) for ancestor in ancestors))


def find_dependents(state: LedgerState, evidence: EvidenceStore, rounds: Collection[int]) -> set[int]:
    """Return every checkpoint that has one of `rounds` among its dependencies, in one pass over the history."""
    dependents: set[int] = set()
    for number, round_ in enumerate(state.rounds.get_many(range(state.progress.latest + 1))):
        if round_.checkpoint and (
            round_.parent in dependents
            or any(n in rounds for n in (number, *_find_replayed_rounds(state, evidence, number)))
        ):
            dependents.add(number)
    return dependents


def _find_replayed_rounds(state: LedgerState, evidence: EvidenceStore, number: int) -> list[int]:
    """A recovery with an unreadable recipe may have replayed any checkpoint between its parent and itself."""
    if state.rounds[number].kind != "recovery":
        return []
    try:
        recipe = load_round_recipe(state, evidence, number)
        candidates = [source.round for source in recipe.sources] if recipe else []
    except DecodeError, MissingEvidenceError:
        candidates = list(range(state.rounds[number].parent, number))
    return [n for n in candidates if 0 <= n < number and state.rounds[n].checkpoint]


def find_contested_rounds(state: LedgerState, evidence: EvidenceStore, number: int) -> list[int]:
    """Return the disputed and repudiated dependencies of round `number`, including itself."""
    dependencies = sorted(find_dependencies(state, evidence, number))
    return [n for n in dependencies if get_round_status(state.rounds[n]) in ("disputed", "repudiated")]
