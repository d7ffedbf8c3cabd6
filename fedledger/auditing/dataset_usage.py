"""Whether a data set is in a model, by the digests that the clients declared in their updates."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fedledger.auditing.training_history import TrainingRound, TrainingUpdate, describe_training_round
from fl_core.audit import ReplayedHistory
from fl_core.model.lineage import SourceRound, list_source_rounds, load_round_recipe
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class DatasetUsage:
    """The use of the data set `digest` in a model. Each mapping has rounds by client name.

    Attributes:
        included: True if there is `direct` use. False if no update that influenced the model declares the data set,
            all of them declare others, and no ancestor is `adopted`. Otherwise None.
        direct: The updates in the model that declare the data set.
        indirect: Those that declare it and are not in the model, but may have influenced it: an approximate recovery
            removed them, or they precede a change of architecture.
        undeclared: The updates that may have influenced the model, and declare no data set.
        adopted: The rounds that adopted an external model from which this one derives.
    """

    digest: str
    included: bool | None
    direct: dict[str, list[int]]
    indirect: dict[str, list[int]]
    undeclared: dict[str, list[int]]
    adopted: list[int]


def find_dataset_usage(history: ReplayedHistory, evidence: EvidenceStore, number: int, digest: str) -> DatasetUsage:
    """Return the use of the data set with the hex `digest` in the checkpoint of round `number`."""
    state = history.get_state()
    sources = list_source_rounds(state, evidence, number)
    influences, adopted = _find_influences(state, evidence, number)
    rounds = {source: describe_training_round(history, evidence, source) for source in {*sources, *influences}}
    direct = _find_updates([rounds[source] for source in sources], lambda update: digest in update.datasets)
    declared = _find_updates(rounds.values(), lambda update: digest in update.datasets)
    undeclared = _find_updates(rounds.values(), lambda update: not update.datasets)
    is_unknown = bool(declared or undeclared or adopted)
    return DatasetUsage(
        digest=digest,
        included=True if direct else None if is_unknown else False,
        direct=_group_by_client(direct),
        indirect=_group_by_client(declared - direct),
        undeclared=_group_by_client(undeclared),
        adopted=adopted,
    )


def _find_influences(state: LedgerState, evidence: EvidenceStore, number: int) -> tuple[set[SourceRound], list[int]]:
    """Return the updates and the adoptions from which the checkpoint of round `number` derives in any way."""
    sources = set[SourceRound]()
    adopted = []
    pending = [number]
    visited = {0}
    while pending:
        if (current := pending.pop()) in visited:
            continue
        visited.add(current)
        round_ = state.rounds[current]
        pending.append(round_.parent)
        if round_.kind == "round":
            sources.add(SourceRound(current))
        elif recipe := load_round_recipe(state, evidence, current):
            replayed = [source for source in recipe.sources if 0 < source.round < current]
            sources.update(replayed)
            if not recipe.exact:  # the replayed updates were trained from models outside this ancestry
                pending += [state.rounds[source.round].parent for source in replayed]
        else:
            adopted.append(current)
    return sources, sorted(adopted)


def _find_updates(rounds: Iterable[TrainingRound], predicate: Callable[[TrainingUpdate], bool]) -> set[tuple[str, int]]:
    return {(update.client, round_.round) for round_ in rounds for update in round_.updates if predicate(update)}


def _group_by_client(updates: set[tuple[str, int]]) -> dict[str, list[int]]:
    rounds = defaultdict(list)
    for client, number in sorted(updates):
        rounds[client].append(number)
    return dict(rounds)
