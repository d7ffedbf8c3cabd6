"""Define the `fedledger upgrade` command."""

from pathlib import Path

import click

from fedledger.cli.options import home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.signing import member_option, print_proposal


@click.command("upgrade")
@member_option
@home_option
@json_option
def command(member: str | None, home: Path, as_json: bool) -> None:
    """Propose the latest contract, screening, aggregation and recovery versions of this release.

    It lists each version, and changes nothing if all are current. Every member should install this release first.
    Run it again after an interruption, and in every home once the quorum has approved a new contract.
    """
    from fedledger.migration.upgrade import list_versioned_parts, upgrade

    federation = open_federation(home, member)
    if as_json:
        print_json(upgrade(federation))
        return
    # Printed first, so that a home that cannot propose still gets the list.
    parts = list_versioned_parts(federation)
    print_table(("Part", "Version", "Latest"), [(part.name, part.version, part.latest_version) for part in parts])
    result = upgrade(federation)
    for proposal in result.proposals:
        print_proposal(proposal)
    if result.proposals:
        print_line("After approval, run `fedledger upgrade` again in every member's home.")
    for line in result.instructions.splitlines():
        print_line(line)
    if result.done:
        has_changed = any(part.is_outdated for part in result.parts)
        print_line(
            "Every part now has its latest version." if has_changed else "Every part is current. Nothing has changed."
        )
