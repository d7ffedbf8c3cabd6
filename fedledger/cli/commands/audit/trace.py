"""Define the `fedledger audit trace` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE, UINT32, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_progress, print_table
from fedledger.cli.suspects import print_conclusion
from fedledger.cli.validation_files import add_reader_options, build_validation_reader

if TYPE_CHECKING:
    from fedledger import Trace
    from fedledger.forensics import ClientAttribution

_MAX_NON_SUSPECTS_SHOWN = 10


@click.command("trace")
@click.option("--data", type=INPUT_FILE, required=True, help="Rows that the model mispredicts, or a validation set.")
@click.option("--reference", type=INPUT_FILE, help="Ordinary clean rows, to distinguish poisoning from label skew.")
@add_reader_options
@click.option("--round", "round_number", type=UINT32, help="The checkpoint to trace.  [default: the head]")
@home_option
@json_option
def command(
    data: Path,
    reference: Path | None,
    predict: str | None,
    label: str | None,
    drop: tuple[str, ...],
    regression: bool,
    no_header: bool,
    round_number: int | None,
    home: Path,
    as_json: bool,
) -> None:
    """Find the clients that caused a model's errors, and the first affected round."""
    federation = open_federation(home)
    read_rows = build_validation_reader(federation, round_number, predict, label, drop, regression)
    rows = read_rows(data, not no_header)
    reference_rows = read_rows(reference, not no_header) if reference else None
    trace = federation.forensics.trace(rows, reference=reference_rows, round=round_number)
    if trace.skipped:
        print_progress(
            f"{len(trace.skipped)} pruned rounds could not be traced, so the poisoning may have begun earlier."
        )
    if as_json:
        print_json(trace)
    else:
        _print_trace(trace)


def _print_trace(trace: Trace) -> None:
    shown = trace.ranking[: len(trace.suspects) + _MAX_NON_SUSPECTS_SHOWN]
    print_table(
        ["client", "harm", "excess", "verdict"],
        ([entry.client, f"{entry.harm:z.4f}", f"{entry.excess:z.1f}", _format_verdict(entry)] for entry in shown),
    )
    if omitted_count := len(trace.ranking) - len(shown):
        print_line(f"--json lists {omitted_count} more.")
    print_conclusion(trace)


def _format_verdict(entry: ClientAttribution) -> str:
    return "suspect: flips labels" if entry.flips_labels else "suspect" * entry.suspect
