"""Print what clients signed about their training, and whether a data set is in a model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fedledger.cli.output import print_line, print_table
from fedledger.formatting import format_ranges

if TYPE_CHECKING:
    from fedledger.auditing.dataset_usage import DatasetUsage
    from fedledger.queries.rounds import UpdateInfo
    from fedledger.queries.training import ConfigInfo

_MAX_LISTED_NAMES = 10


def print_claims(updates: Sequence[UpdateInfo], *, by_round: bool) -> None:
    """Print the signed metrics of `updates`, and each declared digest with the rounds or clients that declare it."""
    if rows := [
        (update.round if by_round else update.client, _format_metrics(update.metrics))
        for update in updates
        if update.metrics
    ]:
        print_line()
        print_table(["round" if by_round else "client", "signed metrics"], rows)
    updates_by_digest = defaultdict(list)
    for update in updates:
        for digest in update.datasets or ["none"]:
            updates_by_digest["data set", digest].append(update)
        updates_by_digest["code", update.code or "none"].append(update)
    if any(digest != "none" for _, digest in updates_by_digest):
        print_line()
        print_table(
            ["declared", "digest", "rounds" if by_round else "clients"],
            (
                (
                    *key,
                    format_ranges(item.round for item in group)
                    if by_round
                    else _join_names([item.client for item in group]),
                )
                for key, group in sorted(updates_by_digest.items(), key=lambda item: item[0][0])
            ),
        )


def print_configs(configs: Mapping[int, ConfigInfo]) -> None:
    """Print each distinct configuration in `configs`, with the rounds that used it."""
    rounds_by_digest = defaultdict(list)
    for number, config in configs.items():
        rounds_by_digest[config.digest].append(number)
    if configs:
        print_line()
        print_table(
            ["rounds", "config"], ((format_ranges(rounds), configs[rounds[0]]) for rounds in rounds_by_digest.values())
        )


def print_dataset_usage(usage: DatasetUsage) -> None:
    """Print whether the data set is in the model, and everything that limits that answer."""
    if usage.included:
        print_line(f"The data set {usage.digest} is in it: {_format_updates(usage.direct)}.")
        return
    if usage.included is False:
        print_line(f"The data set {usage.digest} is not in it: every update in it declares other data.")
        return
    print_line(f"No update in it declares the data set {usage.digest}, but that does not exclude it:")
    if usage.indirect:
        print_line(
            "  Updates that declare it precede an approximate recovery or a change of architecture: "
            f"{_format_updates(usage.indirect)}."
        )
    if usage.undeclared:
        print_line(f"  Updates declare no data set: {_format_updates(usage.undeclared)}.")
    if usage.adopted:
        print_line(f"  It derives from an external model, adopted in round {format_ranges(usage.adopted)}.")


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _format_updates(rounds_by_client: Mapping[str, list[int]]) -> str:
    return _join_names([f"{client} (rounds {format_ranges(rounds)})" for client, rounds in rounds_by_client.items()])


def _join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
