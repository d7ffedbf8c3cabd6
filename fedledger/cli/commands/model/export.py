"""Define the `fedledger model export` command."""

from pathlib import Path

import click

from fedledger.cli.options import OUTPUT_FILE, UINT32, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import member_option
from fedledger.cli.verdicts import print_releasability


@click.command("export")
@click.argument("file", type=OUTPUT_FILE)
@click.option("--round", "round_number", type=UINT32, help="The checkpoint to export.  [default: the head]")
@click.option("--force", is_flag=True, help="Export it even if it, or an ancestor, is disputed or repudiated.")
@click.option("--ml-bom", is_flag=True, help="Also write a CycloneDX ML-BOM, FILE.cdx.json.")
@click.option(
    "--signature", is_flag=True, help="Also write an OpenSSF model signature, FILE.sig, and its key, FILE.pub."
)
@member_option
@home_option
@json_option
def command(
    file: Path,
    round_number: int | None,
    force: bool,
    ml_bom: bool,
    signature: bool,
    member: str | None,
    home: Path,
    as_json: bool,
) -> None:
    """Write a model as safetensors, with a signed in-toto statement. The file's SHA-256 is the model's digest."""
    from fedledger.auditing import export_model

    release = export_model(
        open_federation(home, member), file, round=round_number, force=force, ml_bom=ml_bom, signature=signature
    )
    if as_json:
        print_json(release)
        return
    print_line(f"Wrote the model of round {release.round} ({release.standing}) to {release.file}")
    print_line(f"SHA-256: {release.model}")
    if release.statement:
        print_line(f"In-toto statement: {release.statement}, signed by the key in {release.public_key}")
        print_line(f"It carries the attestations of: {', '.join(release.attested_by) or 'no member'}")
    else:
        print_line("This home holds no member's key, so it signed no statement.")
    if release.ml_bom:
        print_line(f"CycloneDX ML-BOM: {release.ml_bom}")
    if release.signature:
        print_line(f"OpenSSF model signature: {release.signature}, made with the key in {release.signature_key}")
    if release.approximate:
        print_line("It descends from an approximate recovery, so the removed clients may still influence it.")
    print_releasability(release.releasability, audit_ran=False)
    if release.standing == "pending":
        print_line("It is not final until a quorum of members has run `fedledger attest`.")
