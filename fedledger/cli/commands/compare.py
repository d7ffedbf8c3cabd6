"""Define the `fedledger compare` command."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedledger.cli.options import COUNT, OUTPUT_FILE, add_table_options, json_option
from fedledger.cli.output import print_csv, print_json, print_line, print_progress, print_table

if TYPE_CHECKING:
    from fedledger import Signal
    from fedledger.simulation.comparison import TrialResult
    from fedledger.simulation.trial_summaries import TrialSummary

_DEFAULT_DEFENSES = ("screening", "fedavg", "median", "multi-krum", "honest-only")
_DEFAULT_ATTACKS = ("none", "label-flip:0.3", "noise:0.3")
# The fields of a summary that only some attacks or tasks have, and their column titles.
_RATE_TITLES = {
    "worst_recall": "worst recall",
    "target_recall": "target recall",
    "triggered_accuracy": "triggered accuracy",
    "trigger": "trigger works",
}
_APPENDED_CSV_COLUMNS = ("worst_recall", "target_recall", "triggered_accuracy")


@click.command("compare")
@add_table_options
@click.option("--client-column", metavar="COL", help="Each value of this column is a client, in place of --clients.")
@click.option("--clients", type=COUNT, default=20, show_default=True, help="How many clients share the rows.")
@click.option("--skew", metavar="ALPHA", type=float, default=0.5, show_default=True, help="Dirichlet alpha, or inf.")
@click.option("--rounds", type=COUNT, default=15, show_default=True, help="Rounds in each trial.")
@click.option("--seeds", type=COUNT, default=1, show_default=True, help="How many splits to repeat the trials on.")
@click.option("--seed", type=click.IntRange(0, 2**30), default=0, show_default=True, help="The first split's seed.")
@click.option(
    "--attack",
    "attacks",
    metavar="KIND:FRACTION",
    multiple=True,
    default=_DEFAULT_ATTACKS,
    show_default=True,
    help="Each is a separate trial; join several with + to mix them.",
)
@click.option(
    "--defence",
    "--defense",
    "defenses",
    metavar="NAME|FILE",
    multiple=True,
    default=_DEFAULT_DEFENSES,
    show_default=True,
    help="Also no-validation, trimmed-mean, nnm, fltrust, or a policy file.",
)
@click.option("--signal", "signals", metavar="MODULE:CLASS", multiple=True, help="Add a screening signal of your own.")
@click.option("--out", type=OUTPUT_FILE, default="compare.csv", show_default=True, help="The CSV, one row per trial.")
@click.option("--plot", type=OUTPUT_FILE, help="A .png, .svg or .pdf file.  [default: beside the CSV, as .png]")
@click.option("--no-plot", is_flag=True, help="Write only the CSV.")
@json_option
def command(out: Path, plot: Path | None, no_plot: bool, as_json: bool, **options: Any) -> None:
    """Run defenses against simulated attacks on your table, and write a CSV and a plot. It uses no home."""
    from fedledger.simulation import trial_summaries

    plot = None if no_plot else plot or out.parent / f"{out.stem}.png"
    paths = [*options["data"], *options["more_data"]]
    _check_outputs(out, plot, paths)
    trials: list[TrialResult] = []
    for trial in _run_trials(paths, options):
        trials.append(trial)
        _write_csv(trials, out)  # after every trial, so that an interrupted comparison keeps its results
    summaries = trial_summaries.summarize_trials(trials)
    if plot:
        trial_summaries.plot_summaries(summaries, plot)
    if as_json:
        print_json({"csv": str(out), "plot": plot and str(plot), "cells": summaries, "trials": trials})
    else:
        _print_summaries(summaries)
        print_line(f"Wrote {out}" + (f" and {plot}" if plot else ""))


def _check_outputs(out: Path, plot: Path | None, inputs: Sequence[Path]) -> None:
    outputs = [out, plot] if plot else [out]
    if len({path.resolve() for path in outputs} - {path.resolve() for path in inputs}) < len(outputs):
        raise click.UsageError("--out and --plot must differ from each other and from the data files.")
    for path in outputs:
        if not path.parent.is_dir():
            raise click.UsageError(f"There is no directory {path.parent} to write {path.name} in.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot must end in .png, .svg or .pdf.")


def _run_trials(paths: Sequence[Path], options: dict[str, Any]) -> Iterator[TrialResult]:
    from fedledger.models.inference import format_test_metrics
    from fedledger.simulation.comparison import Experiment, resolve_defense
    from fedledger.tables.dataset import Recipe
    from fedledger.tables.reading import read_table

    if math.isnan(options["skew"]) or options["skew"] <= 0:
        raise click.UsageError("--skew must be a number above 0, or inf for no skew.")
    signals = [_load_signal(name) for name in options["signals"]]
    defenses = [resolve_defense(name, signals) for name in dict.fromkeys(options["defenses"])]
    attacks = list(dict.fromkeys(options["attacks"]))
    columns = {name: options[name] for name in ("label", "drop", "keep", "regression", "client_column")}
    table = read_table(paths, not options["no_header"], strict=False, text=Recipe(**columns).stream_columns)
    for seed in range(options["seed"], options["seed"] + options["seeds"]):
        experiment = Experiment.from_table(table, Recipe(**columns, seed=seed), options["clients"], options["skew"])
        for note in experiment.dataset.notes if seed == options["seed"] else ():
            print_progress(note)
        for attack in attacks:
            experiment.build_adversary(attack)  # raises for an invalid attack before the first trial runs
        for attack, defense in product(attacks, defenses):
            trial = experiment.run_trial(defense, attack, options["rounds"])
            print_progress(f"Seed {seed}, {attack}, {defense.name}: {format_test_metrics(trial.test)}")
            yield trial


def _load_signal(name: str) -> Signal:
    try:
        signal: Signal = pkgutil.resolve_name(name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise click.UsageError(f"Cannot load the signal {name!r}: {error}. Is its module on PYTHONPATH?") from error
    if not all(hasattr(signal, attribute) for attribute in ("name", "version", "measure")):
        raise click.UsageError(f"{name!r} is not a signal: it needs name, version and measure. See docs/research.md.")
    return signal


def _write_csv(trials: Sequence[TrialResult], path: Path) -> None:
    rows = [_build_csv_row(trial) for trial in trials]
    with path.open("w", encoding="utf-8", newline="") as file:
        print_csv(list(rows[0]), [list(row.values()) for row in rows], file)


def _build_csv_row(trial: TrialResult) -> dict[str, Any]:
    fields = dict(vars(trial))
    test = fields.pop("test")
    appended = {name: fields.pop(name) for name in _APPENDED_CSV_COLUMNS}
    return {**fields, **test, **appended}


def _print_summaries(summaries: Sequence[TrialSummary]) -> None:
    number_format = ".1%" if summaries[0].measure == "accuracy" else ".4g"
    header = ["attack", "defence", summaries[0].measure, "attackers quarantined", "honest ever quarantined"]
    rows = [
        [
            summary.attack,
            summary.defence,
            format(summary.mean, number_format),
            f"{summary.caught} of {summary.attackers}",
            f"{summary.wronged} of {summary.honest}",
        ]
        for summary in summaries
    ]
    for name, title in _RATE_TITLES.items():
        rates = [getattr(summary, name) for summary in summaries]
        if any(rate is not None for rate in rates):
            header.append(title)
            for row, rate in zip(rows, rates, strict=True):
                row.append("" if rate is None else f"{rate:.1%}")
    print_table(header, rows)
