"""Define the `fedledger audit verify` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json
from fedledger.cli.validation_files import add_reader_options, build_validation_reader
from fedledger.cli.verdicts import aggregator_option, print_verdict, trust_option

if TYPE_CHECKING:
    from fedledger import Federation, Validation


@click.command("verify")
@click.argument("bundle", type=INPUT_FILE, required=False)
@trust_option
@click.option("--since", metavar="ROOT", help="A root that you verified before. Only what follows it is checked.")
@click.option("--new", "only_new", is_flag=True, help="Check only what follows this home's last audit.")
@click.option(
    "--receipt", "receipts", multiple=True, type=INPUT_FILE, help="A task, acknowledgement or inclusion receipt."
)
@click.option("--strict", is_flag=True, help="Fail on anything unchecked.")
@aggregator_option
@click.option(
    "--validation",
    "validation_files",
    multiple=True,
    type=INPUT_FILE,
    help="Check the stored logits: the table of `run`, or with --predict the coordinator's validation rows.",
)
@add_reader_options
@home_option
@json_option
def command(
    bundle: Path | None,
    trust: tuple[str, ...],
    since: str | None,
    only_new: bool,
    receipts: tuple[Path, ...],
    strict: bool,
    aggregator_references: tuple[str, ...],
    validation_files: tuple[Path, ...],
    predict: str | None,
    label: str | None,
    drop: tuple[str, ...],
    regression: bool,
    no_header: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Check every signature, rule, score and model of this home's federation, or of a BUNDLE."""
    from fedledger import open_bundle
    from fedledger.auditing import verify
    from fedledger.auditing.aggregators import import_aggregators
    from fedledger.files import read_receipt

    if only_new and (bundle or since):
        raise click.UsageError(
            "--new starts from a home's last audit. With a bundle or a root, use --since ROOT alone."
        )
    if not validation_files and (predict or label or drop or regression or no_header):
        raise click.UsageError("--predict, --label, --drop, --regression and --no-header go with --validation.")
    receipt_data = [read_receipt(path) for path in receipts]
    aggregators = import_aggregators(aggregator_references)
    source = bundle or open_federation(home)
    validation = None
    if validation_files:
        with open_bundle(source) if isinstance(source, Path) else nullcontext(source) as federation:
            validation = _read_validation(federation, validation_files, predict, label, drop, regression, not no_header)
    verdict = verify(
        source,
        trust=trust,
        since=since,
        only_new=only_new,
        receipts=receipt_data,
        strict=strict,
        aggregators=aggregators,
        validation=validation,
    )
    (print_json if as_json else print_verdict)(verdict)
    raise SystemExit(0 if verdict.ok else 1)


def _read_validation(
    federation: Federation,
    files: tuple[Path, ...],
    predict: str | None,
    label: str | None,
    drop: tuple[str, ...],
    regression: bool,
    header: bool,
) -> Validation:
    from fedledger.simulation.pinned_validation import derive_run_validation, match_pinned_validation

    # Building the reader also checks the combination of options.
    read_rows = build_validation_reader(federation, None, predict, label, drop, regression)
    if predict and len(files) > 1:
        raise click.UsageError("With --predict, give one --validation file.")
    validation = read_rows(files[0], header) if predict else derive_run_validation(federation, files, header)
    return match_pinned_validation(federation, validation)
