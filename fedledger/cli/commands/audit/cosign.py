"""Define the `fedledger audit cosign` command."""

from typing import TYPE_CHECKING

import click

from fedledger.cli.options import json_option
from fedledger.cli.signing import add_signing_options, print_result

if TYPE_CHECKING:
    from fedledger import Federation


@click.command("cosign")
@add_signing_options
@json_option
def command(federation: Federation, as_json: bool) -> None:
    """Cosign the history root, for `audit checkpoint`. This vouches for the order of the records, not for a round."""
    from fedledger.interoperability.cosigning import cosign_history

    roots = cosign_history(federation)
    line = f"Cosigned {', '.join(roots)}." if roots else "This member has already cosigned the current root."
    print_result(line, as_json, cosigned=roots)
