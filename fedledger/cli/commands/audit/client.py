"""Define the `fedledger audit client` command."""

from pathlib import Path

import click

from fedledger.cli.options import NAME, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.training import print_claims, print_configs
from fedledger.formatting import format_sample_cap

_COUNTED_LABELS = {True: "yes", False: "no", None: "unknown"}


@click.command("client")
@click.argument("name", type=NAME)
@click.option("--all", "show_all", is_flag=True, help="Every update, not only the last 20.")
@home_option
@json_option
def command(name: str, show_all: bool, home: Path, as_json: bool) -> None:
    """Explain why a client has its status, and show what it signed about its training."""
    federation = open_federation(home)
    history = federation.explain(name, last=None) if show_all else federation.explain(name)
    if as_json:
        print_json(history)
        return
    for line in history.explanation:
        print_line(line)
    print_line(f"Sponsor: {history.sponsor}. Sample cap: {format_sample_cap(history.max_samples)}. Key: {history.key}")
    if history.epsilon is not None and history.epsilon_is_lower_bound:
        print_line(
            f"Privacy spent, as the client states it: epsilon at least {history.epsilon:.4g}. This is a lower bound: "
            "no signed epsilon_total covers all of its updates, and unrecorded ones are not counted."
        )
    elif history.epsilon is not None:
        print_line(
            f"Privacy spent in all, as the client states it in its latest recorded update: "
            f"epsilon {history.epsilon:.4g}"
        )
    print_line()
    print_table(
        ["time (UTC)", "kind", "round", "detail"],
        ([f"{event.time:%Y-%m-%d %H:%M:%S}", event.kind, event.round, event.detail] for event in history.events),
    )
    if history.updates:
        print_line()
        print_table(
            ["round", "counted", "score", "reputation", "status", "note"],
            (
                [
                    update.round,
                    _COUNTED_LABELS[update.counted],
                    update.score,
                    update.reputation,
                    update.status,
                    update.reason,
                ]
                for update in history.updates
            ),
        )
        print_claims(history.updates, by_round=True)
        print_configs(history.configs)
