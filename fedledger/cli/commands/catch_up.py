"""Define the `fedledger catch-up` command."""

from pathlib import Path

import click

from fedledger.cli.continuity import print_transfer, sources_option
from fedledger.cli.options import home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line


@click.command("catch-up")
@sources_option
@home_option
@json_option
def command(sources: tuple[str, ...], home: Path, as_json: bool) -> None:
    """Append the records that other members have to this home's restored chain, with their evidence."""
    from fedledger import catch_up

    result = catch_up(open_federation(home), sources=sources)
    if as_json:
        print_json(result)
        return
    print_line(f"Records appended: {result.appended}, from {', '.join(result.sources)}. History: {result.history}.")
    print_transfer(result.evidence)
