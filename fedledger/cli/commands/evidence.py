"""Define the `fedledger evidence` commands."""

from pathlib import Path

import click

from fedledger.cli.continuity import allow_missing_option, print_transfer
from fedledger.cli.options import INPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import member_option, print_proposal

command = click.Group("evidence", help="Repair or relocate the evidence store.")


@command.command("import")
@click.argument("bundle", type=INPUT_FILE)
@home_option
@json_option
def import_bundle(bundle: Path, home: Path, as_json: bool) -> None:
    """Restore missing and altered evidence from a bundle. Each blob is checked against its digest."""
    from fedledger import import_evidence

    transfer = import_evidence(open_federation(home), bundle)
    if as_json:
        print_json(transfer)
    else:
        print_transfer(transfer)


@command.command("relocate")
@click.argument("to", metavar="DIRECTORY|URL")
@click.option("--reason", help="The reason, recorded in the audit log.")
@allow_missing_option
@member_option
@home_option
@json_option
def relocate_store(
    to: str, reason: str | None, allow_missing: bool, member: str | None, home: Path, as_json: bool
) -> None:
    """Copy the evidence to another store, and propose that the federation uses it.

    Once the quorum has approved, run it again in each home that accesses the store directly.
    """
    from fedledger import relocate_evidence

    result = relocate_evidence(open_federation(home, member), to, reason=reason, allow_missing=allow_missing)
    if as_json:
        print_json(result)
        return
    if result.evidence:
        print_transfer(result.evidence)
    if result.proposal:
        print_proposal(result.proposal)
        print_line("Once it is approved, run this command in each home that accesses the store directly.")
    else:
        print_line(f"The evidence store is {result.location}")
        print_line("The previous store is unchanged. Delete it once every home has followed.")
