"""Define the `fedledger attest` command."""

import sys
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import json_option
from fedledger.cli.output import print_json, print_line, print_progress
from fedledger.cli.signing import add_signing_options
from fedledger.cli.verdicts import aggregator_option

if TYPE_CHECKING:
    from fedledger import Federation
    from fedledger.auditing import Attestation

_EXIT_CODES = {"disputed": 1, "withheld": 1, "unavailable": 2}


@click.command("attest")
@click.option("--follow", "following", is_flag=True, help="Keep attesting new rounds until interrupted.")
@aggregator_option
@json_option
@add_signing_options
def command(federation: Federation, following: bool, aggregator_references: tuple[str, ...], as_json: bool) -> None:
    """Recompute each round from the evidence, and co-sign or dispute it.

    The exit status is 1 if a round was disputed, or an error in the history prevented a signature. It is 2 if the
    evidence store is empty or unreachable, or holds none of a round's evidence.
    """
    from fedledger.auditing import attest, follow
    from fedledger.auditing.aggregators import import_aggregators

    aggregators = import_aggregators(aggregator_references)
    results: list[Attestation] = []
    with suppress(KeyboardInterrupt) if following else nullcontext():
        attest_rounds = partial(follow, on_outage=print_progress) if following else partial(attest)
        for result in attest_rounds(federation, aggregators=aggregators):
            results.append(result)
            (print_progress if as_json else print_line)(
                f"Round {result.round}: {result.outcome}. {result.reason}".rstrip()
            )
    if as_json:
        print_json({"attestations": results})
    elif not results:
        print_line(
            "This member has attested every round. A commit is the coordinator's attestation; --as names another."
        )
    if exit_code := max((_EXIT_CODES.get(result.outcome, 0) for result in results), default=0):
        # Exit after the command has returned, so that a dispute is still written to the --out file.
        click.get_current_context().call_on_close(partial(sys.exit, exit_code))
