"""Define the `fedledger audit round` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import UINT32, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.training import print_claims
from fedledger.formatting import format_ranges

if TYPE_CHECKING:
    from fedledger.queries.rounds import RecoveryInfo, UpdateInfo


@click.command("round")
@click.argument("number", type=UINT32)
@home_option
@json_option
def command(number: int, home: Path, as_json: bool) -> None:
    """Show a round: its model, config and attestations, and each update's outcome, metrics and digests."""
    info = open_federation(home).round(number)
    if as_json:
        print_json(info)
        return
    labels = [info.standing, *["superseded"] * info.superseded, *["pruned"] * info.pruned]
    print_line(f"Round {info.round}: {', '.join(labels)}")
    fields = {
        "Void": info.void_reason,
        "Model": info.model,
        "Made by": info.rule and f"{info.rule}, from round {info.parent}",
        "Recovery": _format_recovery(info.recovery) if info.recovery else None,
        "Config": info.config,
        "Validation": ", ".join(f"{name} {value:.4f}" for name, value in info.quality.items()),
        "Attested by": ", ".join(info.attested_by),
        "Disputed by": ", ".join(info.disputed_by),
    }
    for name, value in fields.items():
        if value:
            print_line(f"{name:12}{value}")
    if info.updates:
        print_line()
        print_table(
            ["client", "samples", "score", "share", "reputation", "status", "hash", "note"],
            (
                [
                    update.client,
                    update.samples,
                    update.score,
                    _format_share(update),
                    update.reputation,
                    update.status,
                    update.hash[:16],
                    update.reason,
                ]
                for update in info.updates
            ),
        )
        print_claims(info.updates, by_round=False)


def _format_recovery(recovery: RecoveryInfo) -> str:
    rounds = format_ranges(recovery.replayed_rounds)
    return f"{recovery.exactness}, without {', '.join(recovery.removed)}, over rounds {rounds}"


def _format_share(update: UpdateInfo) -> str:
    if not update.accepted:
        return "rejected"
    if update.share is None:
        return "unweighted" if update.counted else "unknown"
    return f"{update.share:.2%}"
