"""Withdraw the largest simulated site, and compare the calibrated model with retraining without that site."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import inf
from statistics import fmean
from typing import Literal, NamedTuple

import click
import numpy as np

from benchmarks.defence_splits import SOURCES, load_table, sample_table
from benchmarks.harness import get_data_directory, json_option, print_results
from fedledger import Federation, Policy
from fedledger.models.learner import build_learner_validation
from fedledger.simulation.attacks import BackdoorAttack
from fedledger.simulation.comparison import HONEST_ONLY, NO_ATTACK, Experiment
from fedledger.simulation.runner import Simulation
from fedledger.tables.dataset import Recipe
from fedledger.tables.reading import read_table
from fedledger.tables.rows import Rows
from fedledger.tables.table import Table
from fl_core.model.tensors import ReadOnlyWeights
from ledger.chains.memory import open_in_memory_chain

DATA = ("unsw", "cicids", "grid", "digits")
ROUND_COUNT = 20
TARGET_POINTS = 1
SOLE_CLASS = 3


class Layout(NamedTuple):
    """Specify the sites. A `canary` is something that only the withdrawn site teaches the model."""

    site_count: int
    alpha: float
    canary: Literal["backdoor", "sole class"] | None = None
    data: tuple[str, ...] = DATA


LAYOUTS = {
    "5 sites, alpha 0.5": Layout(5, 0.5),
    "10 sites, alpha 0.2": Layout(10, 0.2),
    "5 sites, alpha 0.5, backdoor": Layout(5, 0.5, "backdoor", ("cicids", "digits")),
    "5 sites, alpha 0.5, sole class": Layout(5, 0.5, "sole class", ("digits",)),
}


@cache
def load_source(data: str) -> tuple[Table, Recipe]:
    """Return the table of `data`, and the recipe without its seed."""
    if data == "grid":
        return read_table([get_data_directory() / "grid/stability.csv"]), Recipe("stabf", ("stab",))
    return load_table(data), SOURCES[data].recipe


@contextmanager
def open_simulation(experiment: Experiment, clients: Mapping[str, Rows], policy: Policy) -> Iterator[Simulation]:
    """Yield a simulation of `clients` in a new federation."""
    dataset = experiment.dataset
    learner = experiment.learner
    with (
        tempfile.TemporaryDirectory() as home,
        open_in_memory_chain() as chain,
        Federation.create(home, learner.initial_weights(experiment.seed), policy, chain=chain) as federation,
    ):
        yield Simulation(
            federation, learner, clients, dataset.test, dataset.validation, dataset.task_spec, experiment.seed
        )


def plant_canary(experiment: Experiment, leaver: str, canary: str | None) -> tuple[dict[str, Rows], Rows | None]:
    """Return each site's rows, and the test rows with the labels that only `leaver` teaches."""
    dataset = experiment.dataset
    clients = dict(experiment.clients)
    if canary == "backdoor":
        attack = BackdoorAttack()
        clients[leaver] = attack.poison_rows(clients[leaver], dataset.task_spec, np.random.default_rng(experiment.seed))
        features = attack.build_triggered_rows(dataset.test).features
        return clients, Rows(features, np.full(len(features), attack.target))
    if canary == "sole class":
        clients = {name: rows.take(rows.labels != SOLE_CLASS) for name, rows in clients.items()}
        parts = (clients[leaver], dataset.train.take(dataset.train.labels == SOLE_CLASS))
        clients[leaver] = Rows(
            np.concatenate([rows.features for rows in parts]), np.concatenate([rows.labels for rows in parts])
        )
        return clients, dataset.test.take(dataset.test.labels == SOLE_CLASS)
    return clients, None


def compute_accuracy(experiment: Experiment, model: ReadOnlyWeights, rows: Rows) -> float:
    """Return the fraction of `rows` whose label `model` predicts."""
    return float((experiment.learner.predict(model, rows.features).argmax(axis=1) == rows.labels).mean())


def run_trial(data: str, layout: Layout, seed: int, policy: Policy) -> dict[str, float]:
    """Return the accuracy on the test rows and on the canary rows at each stage, in percent."""
    table, recipe = load_source(data)
    experiment = Experiment.from_table(
        sample_table(table, seed), replace(recipe, seed=seed), layout.site_count, layout.alpha
    )
    dataset = experiment.dataset
    leaver = max(experiment.clients, key=lambda name: len(experiment.clients[name]))
    clients, canary_rows = plant_canary(experiment, leaver, layout.canary)
    remaining = {name: rows for name, rows in clients.items() if name != leaver}
    figures = {}

    def record_stage(stage: str, model: ReadOnlyWeights) -> None:
        figures[stage] = 100 * compute_accuracy(experiment, model, dataset.test)
        if canary_rows:
            figures[f"canary, {stage}"] = 100 * compute_accuracy(experiment, model, canary_rows)

    retraining = replace(experiment, clients=remaining)
    record_stage(
        "retrained", retraining.train_model(HONEST_ONLY, retraining.build_adversary(NO_ATTACK), ROUND_COUNT).model
    )
    with open_simulation(experiment, clients, policy) as simulation:
        federation = simulation.federation
        simulation.run(ROUND_COUNT)
        record_stage("before", federation.model)
        validation = build_learner_validation(experiment.learner, dataset.validation, dataset.task_spec)
        federation.forensics.recover(leaver, validation=validation, max_drop=inf)
        record_stage("replayed", federation.model)
        federation.rollback(ROUND_COUNT, reason="measure the withdrawal from the same head")
        federation.forensics.withdraw_client(leaver, validation=validation)
        record_stage("candidate", federation.model)
        figures["calibration rounds"] = federation.forensics.count_calibration_rounds()
        simulation.run(federation.forensics.count_calibration_rounds())
        record_stage("calibrated", federation.model)
    click.echo(f"{data}, {layout.site_count} sites, {layout.canary or 'no canary'}, seed {seed}: {figures}", err=True)
    return figures


def summarize_trials(trials: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each figure, and the points that calibration loses against retraining."""
    losses = [trial["retrained"] - trial["calibrated"] for trial in trials]
    return {name: fmean(trial[name] for trial in trials) for name in trials[0]} | {
        "mean points lost": fmean(losses),
        "max points lost": max(losses),
        "trials": len(trials),
        f"trials that lose over {TARGET_POINTS} point": sum(loss > TARGET_POINTS for loss in losses),
    }


@click.command(help=__doc__)
@click.option("--data", "data_names", type=click.Choice(DATA), multiple=True, default=DATA)
@click.option("--seed", "seeds", type=int, multiple=True, default=range(100, 103))
@click.option("--screening", is_flag=True, help="Use the default policy instead of plain FedAvg.")
@json_option
def main(data_names: tuple[str, ...], seeds: tuple[int, ...], screening: bool, as_json: bool) -> None:
    policy = Policy(screening=screening)
    results = {
        f"{data}, {name}": summarize_trials([run_trial(data, layout, seed, policy) for seed in seeds])
        for data in data_names
        for name, layout in LAYOUTS.items()
        if data in layout.data
    }
    print_results(results, as_json)


if __name__ == "__main__":
    main()
