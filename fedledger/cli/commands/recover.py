"""Define the `fedledger recover` command."""

import math

import click

from fedledger.cli.options import NAME, json_option
from fedledger.cli.output import print_json
from fedledger.cli.recovery import (
    RecoveryContext,
    add_recovery_options,
    calibration_rounds_option,
    print_recovery,
    simulate_calibration,
)
from fedledger.cli.signing import add_signing_options


@click.command("recover")
@click.option("--without", type=NAME, multiple=True, required=True, metavar="CLIENT...", help="The clients to exclude.")
@click.argument("more", type=NAME, nargs=-1, metavar="")
@click.option("--ban", is_flag=True, help="Ban them in the same proposal.")
@click.option("--calibrate", is_flag=True, help="Ban them, and have the remaining clients train the rebuilt model.")
@calibration_rounds_option
@click.option("--reason", default="", help="The reason, recorded in the audit log.")
@json_option
@add_signing_options
@add_recovery_options
def command(
    context: RecoveryContext,
    without: tuple[str, ...],
    more: tuple[str, ...],
    ban: bool,
    calibrate: bool,
    round_count: int | None,
    reason: str,
    as_json: bool,
) -> None:
    """Rebuild the model from stored updates, without some clients.

    The proposal shows the model's result on the validation set, beside the head's. In a home that `run` made, that
    set is the last run's, the default --max-drop does not apply to clients that are banned already, and calibration
    rounds are simulated as soon as the proposal executes.
    """
    if round_count is not None and not calibrate:
        raise click.UsageError("--rounds goes with --calibrate.")
    names = [*without, *more]
    # After a quorum has banned them, a head that contains their updates is no safe default, whatever its accuracy.
    is_limited = context.is_limit_explicit or any(context.federation.client(name).status != "banned" for name in names)
    recovery = context.federation.forensics.recover(
        names,
        ban=ban,
        reason=reason,
        validation=context.validation,
        max_drop=context.max_drop if is_limited else math.inf,
        calibration_rounds="auto" if calibrate and round_count is None else round_count or 0,
    )
    calibration = simulate_calibration(context, recovery)
    if as_json:
        print_json(vars(recovery) | {"calibration": calibration, "head": context.federation.head})
    else:
        print_recovery(context, recovery, calibration)
