"""Define the `fedledger run` command."""

import math
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedledger.cli.options import COUNT, add_table_options, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_progress

if TYPE_CHECKING:
    from fedledger import Federation
    from fedledger.simulation.runner import RoundSummary, Simulation, SimulationResult
    from fedledger.tables.dataset import Dataset

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command("run")
@add_table_options
@click.option("--clients", type=COUNT, help="How many clients share the rows.  [default: 10]")
@click.option("--skew", metavar="ALPHA", type=_POSITIVE, help="Dirichlet alpha; inf for no skew.  [default: 0.5]")
@click.option("--client-column", metavar="COL", help="Each value of this column is a client.")
@click.option("--client-per-file", is_flag=True, help="Each file is a client.")
@click.option("--window", type=COUNT, help="Learn from this many consecutive rows at a time.")
@click.option("--device-column", metavar="COL", help="Windows stay within one value of this column.")
@click.option("--model", metavar="NAME", help="mlp, or a detector such as cnn-lstm or hybrid.  [default: mlp]")
@click.option("--rounds", type=COUNT, default=10, show_default=True, help="Rounds to add.")
@click.option("--attack", "attacks", metavar="KIND:FRACTION", multiple=True, help="Such as label-flip:0.15.")
@click.option("--no-screening", is_flag=True, help="Plain FedAvg, for this run only.")
@click.option("--epsilon", type=_POSITIVE, help="Train with differential privacy: each client's budget for this run.")
@click.option("--compress", "codec", type=click.Choice(["int8", "top-k"]), help="Compress updates.")
@click.option("--network", metavar="5g|6g|FILE", help="Send updates over a simulated edge network.")
@click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), help="Seeds the split, attackers and training.  [default: 0]"
)
@home_option
@json_option
def command(home: Path, as_json: bool, no_screening: bool, **options: Any) -> None:
    """Simulate a federation that trains on a labeled table. Run it again to continue."""
    from fedledger.simulation.session import check_can_disable_screening, override_screening

    federation = open_federation(home)
    if no_screening:
        check_can_disable_screening(federation)
    simulation, dataset = _create_simulation(federation, options)
    with override_screening(federation, off=no_screening):
        _print_setup(simulation, dataset, no_screening)
        is_screened = federation.policy.is_enforced
        outcome = simulation.run(options["rounds"], _print_round)
    _print_outcome(simulation, outcome, is_screened, as_json)


def _create_simulation(federation: Federation, options: dict[str, Any]) -> tuple[Simulation, Dataset]:
    from fedledger.simulation.last_run import save_last_run
    from fedledger.simulation.session import RunOptions, create_simulation
    from fedledger.tables.dataset import Recipe
    from fedledger.tables.reading import read_table

    if math.isnan(options["skew"] or 0) or not math.isfinite(options["epsilon"] or 0):
        raise click.UsageError("--skew and --epsilon must be numbers above 0, and --epsilon a finite one.")
    recipe = Recipe(**_select_fields(options, Recipe))
    paths = [*options["data"], *options["more_data"]]
    table = read_table(paths, not options["no_header"], strict=False, text=recipe.stream_columns)
    created = create_simulation(federation, table, recipe, RunOptions(**_select_fields(options, RunOptions)))
    save_last_run(federation, paths, not options["no_header"], recipe)
    return created


def _select_fields(options: dict[str, Any], dataclass_type: Any) -> dict[str, Any]:
    """Return the `options` that are not None and are named like a field of `dataclass_type`."""
    return {field.name: options[field.name] for field in fields(dataclass_type) if options.get(field.name) is not None}


def _print_setup(simulation: Simulation, dataset: Dataset, no_screening: bool) -> None:
    for note in dataset.notes:
        print_progress(note)
    unit = "windows" if dataset.task_spec.window else "rows"
    print_progress(
        f"{len(simulation.clients)} simulated clients hold {sum(map(len, simulation.clients.values())):,} {unit} "
        f"of {dataset.task_spec.features} features; "
        f"{len(dataset.validation):,} more are for validation and {len(dataset.test):,} for testing."
    )
    if not no_screening and not simulation.federation.policy.screening:
        print_progress("Warning: this federation's policy has screening off. Turn it on with `fedledger policy set`.")


def _print_round(summary: RoundSummary) -> None:
    from fedledger.models.inference import format_test_metrics

    names_by_label = {"rejected": summary.rejected, "late": summary.late, "quarantined": summary.quarantined}
    other_counts = "".join(f", {len(names)} {label}" for label, names in names_by_label.items() if names)
    result = f"void ({summary.void})" if summary.void else format_test_metrics(summary.test)
    print_progress(f"Round {summary.number}: {result}; {len(summary.accepted)} accepted{other_counts}")


def _print_outcome(simulation: Simulation, outcome: SimulationResult, is_screened: bool, as_json: bool) -> None:
    from fedledger.models.inference import format_test_metrics

    head = simulation.federation.head
    network = simulation.network
    if as_json:
        document = {"head": {"round": head.round, "model": head.model}, "screening": is_screened, **vars(outcome)}
        print_json(document | ({"network": network.to_dict()} if network else {}))
        return
    print_line(f"Head: round {head.round}, model {head.model}")
    print_line(f"On held-out rows: {format_test_metrics(outcome.test)}")
    print_line(f"Simulated attackers: {', '.join(outcome.attackers) or 'none'}")
    print_line(f"Quarantined or banned: {', '.join(outcome.excluded) or 'none'}")
    if outcome.epsilon is not None:
        print_line(f"Most privacy spent by a client, over all runs: epsilon {outcome.epsilon:.3f}")
    for line in network.format_summary() if network else ():
        print_line(line)
