"""What the report derives from the order of events: the changes of the head, and the start of each exclusion."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedledger.formatting import format_ranges
from fedledger.queries.log import LogEntry
from fedledger.queries.rounds import RoundInfo
from fl_core.model.lineage import RecoveryRecipe


@dataclass
class LineageStep:
    """A change of the head from `start` through `rounds`. `kind` is initial, round, recovery or rollback."""

    kind: str
    start: int
    rounds: list[int]
    event: LogEntry
    reason: str = ""


def build_lineage_steps(
    events: Sequence[LogEntry], rounds: Sequence[RoundInfo], unreleasable: Collection[int]
) -> list[LineageStep]:
    """Return the changes of the head. Consecutive training rounds with the same status form one step."""
    steps: list[LineageStep] = []
    for event in events:
        if event.round is None or event.kind not in ("commit", "rollback", "recovery"):
            continue
        round_ = rounds[event.round]
        head = steps[-1].rounds[-1] if steps else 0
        if event.kind != "commit":
            steps.append(LineageStep(event.kind, head, [event.round], event, event.detail))
        elif round_.kind == "recovery":
            continue
        elif steps and steps[-1].kind == "round" and _have_same_status(round_, rounds[head], unreleasable):
            steps[-1].rounds.append(event.round)
        else:
            steps.append(LineageStep("round" if event.round else "initial", head, [event.round], event))
    return steps


def describe_recovery_origin(recipe: RecoveryRecipe | None, names: Sequence[str]) -> str:
    """Describe the superseded rounds whose updates a recovery includes, which its parent does not show."""
    if recipe is None:
        return "The members adopted an external model. An audit cannot determine which updates it contains."
    rounds = defaultdict(list)
    for source in recipe.sources:
        # A recipe that fails the audit may name clients that do not exist.
        excluded = (names[n] if 0 <= n < len(names) else f"client number {n}" for n in sorted(source.without))
        rounds[", ".join(excluded) or "no client"].append(source.round)
    parts = "; ".join(f"rounds {format_ranges(numbers)}, excluding {excluded}" for excluded, numbers in rounds.items())
    return f"Rebuilt from the updates of {parts}. It is {'exact' if recipe.exact else 'approximate'}."


def _have_same_status(first: RoundInfo, second: RoundInfo, unreleasable: Collection[int]) -> bool:
    if (first.round in unreleasable) != (second.round in unreleasable):
        return False
    return (first.superseded, first.standing, first.rule) == (second.superseded, second.standing, second.rule)


@dataclass(frozen=True)
class ExclusionStart:
    """The `event` that gave a client a status, and the first `round` under it, which may not have opened yet."""

    round: int
    event: LogEntry


def find_exclusion_starts(events: Sequence[LogEntry]) -> dict[tuple[str, str], ExclusionStart]:
    """Return when each client last became banned, suspended or quarantined, by client name and that status."""
    starts = {}
    next_round = 1
    for event in events:
        if event.round is not None and event.kind in ("commit", "void"):
            next_round = event.round + 1
        status = {"ban": "banned", "suspend": "suspended"}.get(event.kind)
        if event.kind == "status" and "-> quarantined" in event.detail:
            status = "quarantined"
        if status and event.client is not None:
            starts[event.client, status] = ExclusionStart(event.round or next_round, event)
    return starts
