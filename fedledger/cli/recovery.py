"""Define the options and output that `recover` and `client withdraw` share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedledger.cli.options import INPUT_FILE
from fedledger.cli.output import print_line, print_progress
from fedledger.cli.signing import print_proposal
from fedledger.cli.validation_files import add_reader_options, build_validation_reader
from fedledger.errors import FedLedgerError

if TYPE_CHECKING:
    from fedledger import Federation, QualityComparison, Recovery, Validation
    from fedledger.simulation.last_run import LastRun

calibration_rounds_option = click.option(
    "--rounds",
    "round_count",
    type=click.IntRange(0, 1_000_000),
    help="The number of calibration rounds.  [default: a quarter of the rounds to rebuild]",
)


@dataclass(frozen=True)
class RecoveryContext:
    """What a command measures a rebuilt model with, and the simulation that can calibrate it.

    `is_limit_explicit` is whether the command line has --data or --max-drop.
    """

    federation: Federation
    validation: Validation | None
    max_drop: float
    is_limit_explicit: bool
    last_run: LastRun | None


@dataclass(frozen=True)
class CalibrationResult:
    """The rounds that a command simulated, the new head against the replaced one, and the rounds still required."""

    simulated_rounds: int
    quality: QualityComparison | None
    remaining_rounds: int


def add_recovery_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select a validation set, and pass the command a `context` instead of its `federation`."""

    @click.option("--data", type=INPUT_FILE, help="Labeled validation rows.  [default: those of the last `run`]")
    @add_reader_options
    @click.option(
        "--max-drop",
        type=click.FloatRange(0),
        metavar="POINTS",
        help="Without calibration, refuse a model that is this much worse than the head.  [default: 2]",
    )
    @wraps(command)
    def run_command(
        federation: Federation,
        data: Path | None,
        predict: str | None,
        label: str | None,
        drop: tuple[str, ...],
        regression: bool,
        no_header: bool,
        max_drop: float | None,
        **options: Any,
    ) -> None:
        from fedledger.forensics.quality import DEFAULT_MAX_DROP

        if not data and (predict or label or drop or regression or no_header):
            raise click.UsageError("--predict, --label, --drop, --regression and --no-header go with --data.")
        last_run = _load_last_run(federation)
        validation = last_run.quality_validation if last_run else None
        if data:
            read_rows = build_validation_reader(
                federation, None, predict, label, drop, regression, "mean_squared_error"
            )
            validation = read_rows(data, not no_header)
        is_limit_explicit = bool(data) or max_drop is not None
        max_drop = DEFAULT_MAX_DROP if max_drop is None else max_drop
        command(context=RecoveryContext(federation, validation, max_drop, is_limit_explicit, last_run), **options)

    return run_command


def _load_last_run(federation: Federation) -> LastRun | None:
    from fedledger.simulation.last_run import load_last_run

    try:
        return load_last_run(federation)
    except FedLedgerError as error:
        print_progress(f"Warning: the table of the last `run` is not used. {error}")
        return None


def simulate_calibration(context: RecoveryContext, recovery: Recovery | None) -> CalibrationResult:
    """Run the calibration rounds of an executed `recovery`, if this home is the coordinator of a simulation."""
    from fedledger.forensics.quality import compare_quality

    federation = context.federation
    last_run = context.last_run
    if recovery is None or federation.head.model != recovery.model or not recovery.proposal.executed:
        return CalibrationResult(0, None, recovery.calibration_rounds if recovery else 0)
    round_count = federation.forensics.count_calibration_rounds()
    # A private run spends privacy budget, which only the user may set.
    if not round_count or last_run is None or last_run.is_private or not _can_simulate_round(federation):
        return CalibrationResult(0, None, round_count)
    last_run.create_simulation(round_count).run(
        round_count,
        lambda summary: print_progress(
            f"Simulated calibration round {summary.number}: {summary.void or f'{len(summary.accepted)} accepted'}"
        ),
    )
    quality = None
    if context.validation:
        quality = compare_quality(context.validation, federation.model_at(recovery.replaces), federation.model)
    return CalibrationResult(round_count, quality, federation.forensics.count_calibration_rounds())


def _can_simulate_round(federation: Federation) -> bool:
    with federation.ledger.open_view() as view:
        state = view.state
        clients = state.clients.get_many(range(state.client_count))
        is_coordinator = federation.actor.get_member_number(state) == state.council.coordinator
    return is_coordinator and not all(client.is_blocked for client in clients)


def print_recovery(context: RecoveryContext, recovery: Recovery, calibration: CalibrationResult) -> None:
    """Print the rebuilt model, its proposal, the result of calibration, and the next step."""
    print_line(
        f"Rebuilt from round {recovery.parent} over {len(recovery.rounds)} rounds by {recovery.method}: "
        f"model {recovery.model}"
    )
    if recovery.exact:
        print_line("It is exact: no kept update was trained from a model that these clients had influenced.")
    else:
        print_line("It is approximate: kept updates were trained from models that these clients had influenced.")
    if recovery.quality:
        print_line(f"It has {recovery.quality.format_summary()}.")
        if recovery.quality.drop > context.max_drop and not recovery.calibration_rounds:
            print_line("That is a large drop. Train a few more rounds before you use it.")
    elif not recovery.exact:
        print_line("Check it on your own rows, and train a few more rounds.")
    print_proposal(recovery.proposal)
    if recovery.proposal.waiting_for:
        print_line("Pause training until it passes: it will supersede any round that is committed meanwhile.")
    if quality := calibration.quality:
        print_line(
            f"After {calibration.simulated_rounds} simulated calibration round(s), the {quality.metric} is "
            f"{quality.format_value(quality.candidate)}. In round {recovery.replaces} it was "
            f"{quality.format_value(quality.head)}."
        )
        if quality.drop > context.max_drop:
            print_line("More rounds may close the gap, unless only the removed clients had the data that it needs.")
    if calibration.remaining_rounds:
        print_line(
            f"The model is not releasable until the remaining clients have trained it for "
            f"{calibration.remaining_rounds} ordinary round(s): from Python, from Flower or with `fedledger run`."
        )
