"""Define the `fedledger audit sybils` command."""

from typing import TYPE_CHECKING

import click

from fedledger.cli.options import json_option
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.signing import add_signing_options, print_proposal

if TYPE_CHECKING:
    from fedledger import Federation


@click.command("sybils")
@click.option("--blacklist", is_flag=True, help="Propose to ban the copies, with the evidence.")
@json_option
@add_signing_options
def command(federation: Federation, blacklist: bool, as_json: bool) -> None:
    """Find Sybil groups: clients whose updates are unusually similar."""
    groups = federation.forensics.sybils()
    proposal = federation.forensics.blacklist(groups) if blacklist else None
    if as_json:
        print_json({"groups": groups, "proposal": proposal})
        return
    if not groups:
        print_line("No group was found. Sybils that train on different data are not similar: only quotas limit those.")
        return
    print_table(
        ["first enrolled", "copies", "evidence"],
        ([group.original, ", ".join(group.copies), group.evidence] for group in groups),
    )
    print_line("The first enrolled client may be an honest client that the others copy, so --blacklist excludes it.")
    if proposal:
        print_proposal(proposal)
    elif blacklist:
        print_line("All the copies are banned already.")
