"""Define the `fedledger join` command."""

from pathlib import Path

import click

from fedledger.cli.options import INPUT_FILE, home_option, json_option, prompt_passphrase
from fedledger.cli.signing import print_result


@click.command("join")
@click.argument("source", metavar="FILE|URL")
@click.option("--index", default="", metavar="URL", help="A PostgreSQL URL for a member's index.  [default: SQLite]")
@click.option("--chain", default="", help="Your own endpoint: the URL of a service or a node, or fabric:PROFILE.")
@home_option
@json_option
def command(source: str, index: str, chain: str, home: Path, as_json: bool) -> None:
    """Pin a federation in this home, from a welcome file, a bundle or the URL of a member's service.

    Join again to switch to another service. A member that cannot reach the chain joins a bundle, signs with --out, and
    joins a newer bundle to catch up.
    """
    from fedledger import join

    file = source if "://" in source else INPUT_FILE(source, ctx=click.get_current_context())
    federation_id = join(home, file, index=index, chain=chain, passphrase=prompt_passphrase)
    print_result(
        f"Pinned federation {federation_id}. Compare that id with a member's.", as_json, federation=federation_id
    )
