"""Define the `fedledger backup` command."""

from pathlib import Path

import click

from fedledger.cli.continuity import read_backup_passphrase
from fedledger.cli.options import OUTPUT_FILE, home_option, json_option
from fedledger.cli.output import print_json, print_line
from fedledger.errors import FedLedgerError
from fedledger.formatting import format_count


@click.command("backup")
@click.argument("file", type=OUTPUT_FILE)
@click.option("--unencrypted", is_flag=True, help="Write a plain tar file, with the keys as the home stores them.")
@home_option
@json_option
def command(file: Path, unencrypted: bool, home: Path, as_json: bool) -> None:
    """Write this home's keys, chain and evidence to one encrypted file. The home may be in use.

    Scripts give the passphrase in FEDLEDGER_BACKUP_PASSPHRASE, or else in FEDLEDGER_PASSPHRASE.
    """
    from fedledger import create_backup

    passphrase = None if unencrypted else read_backup_passphrase(confirm=True)
    if passphrase == "":
        raise FedLedgerError(
            "A backup has private keys, and needs a passphrase. Set FEDLEDGER_BACKUP_PASSPHRASE, or add --unencrypted."
        )
    result = create_backup(home, file, passphrase=passphrase)
    if as_json:
        print_json(result)
        return
    protection = "encrypted" if result.encrypted else "NOT encrypted"
    print_line(f"Wrote {file}: {result.bytes:,} bytes, {protection}, history {result.history}.")
    for part in result.omits:
        print_line(f"It does not contain {part}.")
    if result.damaged:
        print_line(f"It omits {format_count(result.damaged, 'altered blob')}. Run `fedledger audit verify`.")
