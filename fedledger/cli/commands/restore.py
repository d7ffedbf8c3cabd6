"""Define the `fedledger restore` command."""

from pathlib import Path

import click

from fedledger.cli.continuity import read_backup_passphrase
from fedledger.cli.options import INPUT_FILE, home_option, json_option
from fedledger.cli.output import print_json, print_line


@click.command("restore")
@click.argument("file", type=INPUT_FILE)
@home_option
@json_option
def command(file: Path, home: Path, as_json: bool) -> None:
    """Create a home from the file of `fedledger backup`. The directory must be absent or empty."""
    from fedledger import restore_backup

    result = restore_backup(home, file, passphrase=read_backup_passphrase)
    if as_json:
        print_json(result)
        return
    print_line(f"Restored {home}: federation {result.federation}, history {result.history}.")
    for part in result.depends_on:
        print_line(f"It uses {part}.")
    if result.needs_catch_up:
        print_line("The other members may have later records. Run `fedledger catch-up` before this home signs any.")
