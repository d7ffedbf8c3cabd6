"""Define the `fedledger model adopt` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE, UINT32, json_option
from fedledger.cli.signing import add_signing_options, print_proposal, reason_option

if TYPE_CHECKING:
    from fedledger import Federation


@click.command("adopt")
@click.argument("file", type=INPUT_FILE)
@click.option(
    "--parent", type=UINT32, metavar="ROUND", help="The checkpoint that it derives from.  [default: the head]"
)
@click.option(
    "--new-architecture", is_flag=True, help="Accept other tensors than the parent's, and inherit no attachment."
)
@click.option(
    "--attach",
    type=(str, INPUT_FILE),
    multiple=True,
    metavar="NAME FILE",
    help="An attachment of the new architecture. Repeatable.",
)
@reason_option
@json_option
@add_signing_options
def command(
    federation: Federation,
    file: Path,
    parent: int | None,
    new_architecture: bool,
    attach: tuple[tuple[str, Path], ...],
    reason: str,
    as_json: bool,
) -> None:
    """Propose a safetensors model that was repaired or designed elsewhere as the head.

    An audit cannot recompute such a model, and reports that. It can recompute one from `fedledger recover`.
    """
    from fedledger.files import read_model

    if attach and not new_architecture:
        raise click.UsageError("--attach requires --new-architecture.")
    attachments = {name: path.read_bytes() for name, path in attach}
    proposal = federation.council.adopt(
        read_model(file), parent=parent, new_architecture=new_architecture, attachments=attachments, reason=reason
    )
    print_proposal(proposal, as_json)
