"""Define the parameter types and options that commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedledger.governance.name_references import NameReference

if TYPE_CHECKING:
    from fedledger import Federation


class _NameReferenceType(click.ParamType[str]):
    name = "text"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> NameReference:
        """Mark `value` as user input, so that `resolve_reference` also accepts a fingerprint or a number."""
        return NameReference(click.STRING.convert(value, param, ctx))


# The type of every parameter that refers to an existing client or member.
NAME = _NameReferenceType()
COUNT = click.IntRange(1, 1_000_000)
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
# Wide enough for any count or round number that a record can hold.
UINT32 = click.IntRange(0, (1 << 32) - 1)
_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_HOME_HELP = "The state directory.  [default: $FEDLEDGER_HOME, or ./.fedledger]"


def _store_root_home(ctx: click.Context, _: click.Parameter, value: Path) -> None:
    ctx.meta["home"] = value


def _resolve_home(ctx: click.Context, _: click.Parameter, value: Path | None) -> Path:
    return value or Path(ctx.meta["home"])


# `--home` is accepted both before and after the command's name.
root_home_option = click.option(
    "--home",
    type=_DIRECTORY,
    envvar="FEDLEDGER_HOME",
    default=".fedledger",
    expose_value=False,
    callback=_store_root_home,
    help=_HOME_HELP,
)
home_option = click.option("--home", type=_DIRECTORY, callback=_resolve_home, help=_HOME_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The output format. CSV is safe to open in a spreadsheet.",
)


def prompt_passphrase() -> str:
    """Prompt for the passphrase, or return "" if stdin is not a terminal. Scripts set FEDLEDGER_PASSPHRASE."""
    return str(click.prompt("Passphrase", hide_input=True, err=True)) if sys.stdin.isatty() else ""


def open_federation(home: Path, member: str | None = None) -> Federation:
    """Open the federation in `home`, signing as `member`, and close it when the command ends."""
    from fedledger import Federation

    return click.get_current_context().with_resource(Federation.open(home, member=member, passphrase=prompt_passphrase))


_TABLE_OPTIONS = (
    click.argument("more_data", metavar="[FILE]...", nargs=-1, type=INPUT_FILE),
    click.option(
        "--data", multiple=True, required=True, type=INPUT_FILE, help="CSV, TSV, gzip or Parquet; one or more."
    ),
    click.option("--no-header", is_flag=True, help="The files have no header: columns are named 1, 2, ..."),
    click.option("--label", metavar="COL", required=True, help="The column to predict."),
    click.option("--regression", is_flag=True, help="The label is a number, not a class."),
    click.option("--drop", metavar="COL", multiple=True, help="Exclude a column."),
    click.option(
        "--keep", metavar="COL", multiple=True, help="Use a column even if it leaks the label or mixes types."
    ),
)


def add_table_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that select a labeled table and its columns."""
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command
