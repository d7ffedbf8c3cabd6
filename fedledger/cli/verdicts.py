"""Define the options and text output of the auditing commands."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE
from fedledger.cli.output import print_line
from fedledger.formatting import format_ranges, format_reason, format_unchecked

if TYPE_CHECKING:
    from fedledger import Finding, ModelVerification, Releasability, Verdict

_MAX_ITEMS_SHOWN = 40

bundle_option = click.option("--bundle", type=INPUT_FILE, help="Read this bundle instead of a home.")
aggregator_option = click.option(
    "--aggregator",
    "aggregator_references",
    multiple=True,
    metavar="CODE",
    help="Run this function or Flower strategy, as FILE.py:NAME or MODULE:NAME, to recompute custom rounds.",
)
trust_option = click.option(
    "--trust", multiple=True, metavar="ROOT", help="COUNT:HEX or a signed root, which the history must extend."
)


def print_verdict(verdict: Verdict) -> None:
    """Print a verdict on a whole history."""
    print_verdict_details(verdict)
    print_line()
    print_line(f"{'OK' if verdict.ok else 'FAILED'} ({format_counts(verdict)})")
    if any(finding.rule != "dispute" for finding in verdict.findings):
        print_line("Restore missing evidence from a backup. A quorum reverts a forgery with `fedledger repudiate`.")
    elif verdict.findings:
        print_line("Audit with the update tensors. `fedledger repudiate` or `fedledger overrule` ends a dispute.")
    elif not verdict.ok:
        print_line("--strict fails on anything unchecked.")


def print_verdict_details(verdict: Verdict) -> None:
    """Print all of a verdict but its conclusion."""
    if verdict.rests_on.federation:
        _print_scope(verdict)
    print_list("Findings", verdict.findings)
    print_list("Disputes", [str(dispute) for dispute in verdict.disputes])
    print_list("Resolved by a quorum's repudiation", verdict.resolved)
    print_list("Unchecked", format_unchecked(verdict.unchecked))


def format_counts(verdict: Verdict) -> str:
    """Return the length of each of a verdict's lists. Disputes are named only if there are any."""
    counts = (
        f"findings: {len(verdict.findings)}, resolved: {len(verdict.resolved)}, unchecked: {len(verdict.unchecked)}"
    )
    return f"{counts}, disputes: {len(verdict.disputes)}" if verdict.disputes else counts


def print_releasability(
    result: Releasability | ModelVerification, *, audit_ran: bool, write: Callable[[str], None] = print_line
) -> None:
    """Print whether a model is releasable, and each reason against it."""
    if result.reasons:
        write("NOT RELEASABLE:")
    elif audit_ran:
        write("OK: the model is releasable. It is final, in the head's ancestry, undisputed and audited.")
    else:
        write("Releasable if its audit passes: run `fedledger model verify FILE`.")
    for reason in result.reasons:
        write(f"  {format_reason(reason)}")


def _print_scope(verdict: Verdict) -> None:
    scope = verdict.rests_on
    print_line("Audit scope:")
    print_line(f"  Rounds recomputed: {format_ranges(scope.recomputed)}")
    rounds_by_attesters = defaultdict(list)
    for round_number, members in scope.attested_only.items():
        rounds_by_attesters[", ".join(members)].append(round_number)
    attested = "; ".join(f"{format_ranges(rounds)} by {names}" for names, rounds in rounds_by_attesters.items())
    print_line(f"  Rounds only attested: {attested or 'none'}")
    if scope.verified_before:
        print_line(f"  Not checked again: all up to {scope.verified_before}")
    for name, fingerprint in scope.members.items():
        print_line(f"  Key of {name}: {fingerprint}")
    for root in scope.trusted or ["none given, so a truncated or entirely replaced history would pass"]:
        print_line(f"  Trusted root: {root}")
    for receipt in scope.receipts:
        print_line(f"  Receipt confirmed: {receipt}")
    print_line(f"Federation: {scope.federation}")
    print_line(f"History root: {scope.history}")


def print_list(title: str, items: Sequence[Finding] | Sequence[str]) -> None:
    """Print `title` and at most `_MAX_ITEMS_SHOWN` items, or nothing if `items` is empty."""
    if items:
        print_line()
        print_line(f"{title}:")
    for item in items[:_MAX_ITEMS_SHOWN]:
        print_line(f"  {item}")
    if len(items) > _MAX_ITEMS_SHOWN:
        print_line(f"  and {len(items) - _MAX_ITEMS_SHOWN} more, which --json lists")
