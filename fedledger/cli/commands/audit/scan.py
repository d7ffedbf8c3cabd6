"""Define the `fedledger audit scan` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import UINT32, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_progress, print_table
from fedledger.cli.suspects import print_conclusion
from fedledger.cli.verdicts import bundle_option
from fedledger.errors import FedLedgerError, MissingEvidenceError
from fedledger.formatting import format_ranges

if TYPE_CHECKING:
    from fedledger.forensics import Scan


@click.command("scan")
@click.option("--round", "round_number", type=UINT32, help="The checkpoint to scan.  [default: the head]")
@bundle_option
@home_option
@json_option
def command(round_number: int | None, bundle: Path | None, home: Path, as_json: bool) -> None:
    """Find the clients that planted a backdoor, from the stored updates alone.

    It needs no rows and no prediction function. A bundle must be exported with --with-updates.
    """
    from fedledger import open_bundle

    federation = click.get_current_context().with_resource(open_bundle(bundle)) if bundle else open_federation(home)
    try:
        scan = federation.forensics.scan(round=round_number)
    except MissingEvidenceError as error:
        if bundle:
            raise FedLedgerError(f"{error} A scan needs a bundle that was exported with --with-updates.") from error
        raise
    for warning in scan.warnings:
        print_progress(warning)
    (print_json if as_json else _print_scan)(scan)


def _print_scan(scan: Scan) -> None:
    print_line(f"Scanned rounds {format_ranges(scan.scanned)}, tensors {', '.join(scan.tensors) or 'none'}.")
    if scan.findings:
        print_table(
            ["client", "first bad round", "visible in rounds", "test", "tensor", "ratio", "concentration"],
            (
                [
                    finding.client,
                    finding.first_bad_round,
                    format_ranges(finding.rounds),
                    finding.test,
                    finding.tensor,
                    f"{finding.ratio:.0f}",
                    f"{finding.concentration:.0%}",
                ]
                for finding in scan.findings
            ),
        )
    print_conclusion(scan)
