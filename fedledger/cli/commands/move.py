"""Define the `fedledger move` command."""

from pathlib import Path

import click

from fedledger.cli.options import home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import member_option, print_proposal


@click.command("move")
@click.option("--to", required=True, metavar="CHAIN", help="http://HOST:PORT, fabric:PROFILE or an address.")
@click.option("--reason", help="The reason, recorded in the audit log.")
@click.option("--elsewhere", is_flag=True, help="Accept another chain, if the approved one is lost.")
@member_option
@home_option
@json_option
def command(to: str, reason: str | None, elsewhere: bool, member: str | None, home: Path, as_json: bool) -> None:
    """Continue the federation on another chain, with its whole history.

    It copies the history, proposes to close the old chain, and reopens on the new one. Run it again after an
    interruption, or once the quorum has approved.
    """
    from fedledger.migration.move import move

    result = move(open_federation(home, member), to, reason=reason, elsewhere=elsewhere)
    if as_json:
        print_json(result)
    elif result.proposal:
        print_line(f"The history is copied to {result.address}")
        print_proposal(result.proposal)
        print_line("Once it is approved, run this command again.")
    else:
        print_line(f"The federation continues at {result.address}")
        print_line(
            "Other members' homes follow with `fedledger move --to` and that address (on Fabric, their own profile)."
        )
