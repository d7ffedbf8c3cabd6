"""Text formatting that the CLI and the report share."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fl_core.audit import Unchecked
    from fl_core.model.releasability import ReleasabilityReason

_RULE_DESCRIPTIONS = {
    "mean": "weighted mean",
    "trimmed-mean": "trimmed mean",
    "krum": "Krum",
    "multi-krum": "Multi-Krum",
    "bulyan": "Bulyan",
    "initial": "initial model",
    "architecture": "new architecture",
    "adopted": "external model",
}


def format_sample_cap(max_samples: int) -> str:
    """Return a client's sample cap as text. The contract's maximum stands for no cap."""
    from ledger.rules.clients import MAX_SAMPLES  # slow to load, and the CLI imports this module at startup

    return "none" if max_samples == MAX_SAMPLES else str(max_samples)


def escape_unprintable(value: object) -> str:
    """Return `value` as text with unprintable characters escaped. None becomes the empty string."""
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_ranges(numbers: Iterable[int]) -> str:
    """Format `numbers` as ranges, such as "1-4, 7"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or "none"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which takes an "s" unless `count` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


def format_rule(rule: str) -> str:
    """Spell out a checkpoint's `rule`: "mean+adam/2" becomes "weighted mean with the adam optimizer, version 2"."""
    match = re.fullmatch(r"(custom:.+|[a-z-]+)(?:\+([a-z]+))?/([0-9]+)", rule)
    if not match:
        return rule
    name, optimizer, version = match.groups()
    description = _RULE_DESCRIPTIONS.get(name) or name.replace("custom:", "custom rule ", 1)
    return f"{description}{f' with the {optimizer} optimizer' if optimizer else ''}, version {version}"


def format_reason(reason: ReleasabilityReason) -> str:
    """Return a reason against a release as one line, with its code and rounds."""
    rounds = f"round{'s' * (len(reason.rounds) > 1)} {format_ranges(reason.rounds)}: " if reason.rounds else ""
    return f"[{reason.code}] {rounds}{reason.detail}"


def format_unchecked(unchecked: Iterable[Unchecked]) -> list[str]:
    """Return one line per topic, client and detail, with the rounds that it applies to."""
    rounds: dict[tuple[str, str | None, str], list[int]] = defaultdict(list)
    for item in unchecked:
        rounds[item.topic, item.client, item.detail] += [] if item.round is None else [item.round]
    lines = []
    for (topic, client, detail), numbers in rounds.items():
        location = [f"round{'s' * (len(numbers) > 1)} {format_ranges(numbers)}"] if numbers else []
        location += [f"client {client}"] if client else []
        lines.append(f"[{topic}] {', '.join(location)}{': ' * bool(location)}{detail}")
    return lines
