"""Define the options and output that the commands for backups, evidence and takeovers share."""

import os
import sys
from typing import TYPE_CHECKING

import click

from fedledger.cli.output import print_line
from fedledger.formatting import format_count

if TYPE_CHECKING:
    from fedledger import EvidenceTransfer

sources_option = click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="URL|BUNDLE",
    help="A member's service or a bundle to read; one or more.  [default: the services that this home knows]",
)
allow_missing_option = click.option(
    "--allow-missing", is_flag=True, help="Continue even if no source has some of the evidence."
)


def read_backup_passphrase(confirm: bool = False) -> str:
    """Return the passphrase from the environment or a prompt, or "" if there is none and stdin is not a terminal."""
    passphrase = os.environ.get("FEDLEDGER_BACKUP_PASSPHRASE") or os.environ.get("FEDLEDGER_PASSPHRASE", "")
    if passphrase or not sys.stdin.isatty():
        return passphrase
    return str(click.prompt("Backup passphrase", hide_input=True, confirmation_prompt=confirm, err=True))


def print_transfer(transfer: EvidenceTransfer) -> None:
    """Print how many blobs were copied, and how many are missing."""
    print_line(f"Blobs copied: {transfer.copied}. Already stored: {transfer.present}.")
    print_missing(transfer.missing)


def print_missing(digests: list[str]) -> None:
    """Print a warning unless `digests` is empty."""
    if digests:
        print_line(f"Still missing: {format_count(len(digests), 'blob')}. `fedledger audit verify` names the rounds.")
