"""Define the `fedledger audit checkpoint` command."""

from pathlib import Path

import click

from fedledger.cli.options import OUTPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.verdicts import bundle_option


@click.command("checkpoint")
@click.argument("file", type=OUTPUT_FILE)
@bundle_option
@home_option
@json_option
def command(file: Path, bundle: Path | None, home: Path, as_json: bool) -> None:
    """Write the newest history root that a quorum has cosigned, as a C2SP checkpoint.

    The cosigners' verifier keys go to FILE.vkeys, one per line.
    """
    from fedledger.files import write_history_checkpoint

    checkpoint, keys_path = write_history_checkpoint(bundle or open_federation(home), file)
    if as_json:
        print_json({"file": str(file), "keys_file": str(keys_path), **vars(checkpoint)})
        return
    print_line(f"Wrote the root {checkpoint.history} to {file}")
    print_line(f"Cosigned by {', '.join(checkpoint.verifier_keys)}, whose verifier keys are in {keys_path}")
