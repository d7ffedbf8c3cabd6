"""The time of each feature through the Python API and the CLI, and of a Flower round, on four history sizes."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedledger
from benchmarks.harness import CLI_EXECUTABLE, build_command_runner, json_option, measure_seconds, print_results
from benchmarks.synthetic import build_initial_model, generate_labeled_rows, predict_logits, simulate_training
from fedledger import Federation, Validation
from fedledger.flower import AuditedFedAvg, signing_mod
from fedledger.flower.wire import to_arrays, to_weights
from tests.support.flower import LocalGrid, create_site

ROW_COUNT = 100


class HistorySize(NamedTuple):
    clients: int
    parameters: int
    rounds: int


# Each size after the first multiplies one dimension of "small" by 20.
HISTORY_SIZES = {
    "small": HistorySize(8, 30_000, 3),
    "wide": HistorySize(160, 30_000, 3),
    "long": HistorySize(8, 30_000, 60),
    "large": HistorySize(8, 600_000, 3),
}


def run_flower_rounds(home: Path, size: HistorySize) -> float:
    """Return the seconds per round of the strategy, the client mods and Flower's serialisation, in one process."""
    app = ClientApp(mods=[signing_mod])
    grid = LocalGrid()
    model = build_initial_model(size.parameters)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        seed = int(message.content["config"]["server-round"]), int(context.node_config["number"])
        arrays = to_arrays(simulate_training(to_weights(message.content["arrays"]), seed))
        return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 500})}), reply_to=message)

    with Federation.create(home, members=["north", "south"], quota=size.clients) as federation:
        sites = [create_site(federation, home.with_name(f"client-{n}"), enroll=False) for n in range(size.clients)]
        federation.registry.enroll_requests(site.request(site.directory.name) for site in sites)
    for number, site in enumerate(sites):
        grid.connect(app, {"fedledger-site": str(site.directory), "number": number})
    strategy = AuditedFedAvg(home, fraction_evaluate=0)
    return measure_seconds(lambda: strategy.start(grid, to_arrays(model), size.rounds)) / size.rounds


def list_features(directory: Path, size: HistorySize) -> dict[str, tuple[Callable[[Federation], object], list[object]]]:
    """Map each feature to its API call and its CLI arguments. Features that modify the home come last."""
    rows, labels = generate_labeled_rows(build_initial_model(size.parameters), ROW_COUNT)
    table_path = directory / "rows.csv"
    bundle_path = directory / "bundle.zip"
    report_path = directory / "report.html"
    header = ",".join([*(f"x{column}" for column in range(rows.shape[1])), "label"])
    np.savetxt(table_path, np.column_stack([rows, labels]), "%g", ",", header=header, comments="")
    return {
        "clients": (Federation.clients, ["client", "list"]),
        "verify": (Federation.verify, ["audit", "verify"]),
        "sybils": (lambda federation: federation.forensics.sybils(), ["audit", "sybils"]),
        "trace": (
            lambda federation: federation.forensics.trace(
                Validation(lambda weights: predict_logits(weights, rows), labels)
            ),
            [
                "audit",
                "trace",
                "--data",
                table_path,
                "--label",
                "label",
                "--predict",
                "benchmarks.synthetic:predict_logits",
            ],
        ),
        "export": (
            lambda federation: fedledger.export_bundle(federation, bundle_path, with_updates=True),
            ["audit", "export", bundle_path, "--with-updates"],
        ),
        "report": (lambda federation: fedledger.write_report(federation, report_path), ["report", report_path]),
        "attest": (lambda federation: fedledger.attest(federation.as_member("south")), ["attest", "--as", "south"]),
        "recover": (lambda federation: federation.forensics.recover("client-1"), ["recover", "--without", "client-1"]),
        "rollback": (lambda federation: federation.rollback(1, reason="x"), ["rollback", "--to", 1, "--reason", "x"]),
        "prune": (
            lambda federation: federation.council.prune(size.rounds, reason="x"),
            ["prune", "--through", size.rounds, "--reason", "x"],
        ),
    }


def list_pending_proposal_ids(home: Path) -> list[str]:
    with Federation.open(home) as federation:
        return [proposal.id for proposal in federation.proposals.all() if proposal.waiting_for]


def time_call(home: Path, function: Callable[[Federation], object]) -> float:
    """Return the seconds of `function`, plus those of the second member's vote on any proposal that it creates."""
    with Federation.open(home) as federation:
        approve = federation.as_member("south").proposals.approve
        return measure_seconds(partial(function, federation)) + sum(
            measure_seconds(partial(approve, proposal_id)) for proposal_id in list_pending_proposal_ids(home)
        )


def time_command(home: Path, arguments: list[object]) -> float:
    def time_cli(*cli_arguments: object) -> float:
        return measure_seconds(build_command_runner(CLI_EXECUTABLE, "--home", home, *cli_arguments))

    return time_cli(*arguments) + sum(
        time_cli("proposal", "approve", proposal_id, "--as", "south") for proposal_id in list_pending_proposal_ids(home)
    )


def measure_features(size: HistorySize, include_commands: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as temp_directory:
        home = Path(temp_directory, "home")
        home_copy = Path(temp_directory, "home-copy")
        features = list_features(Path(temp_directory), size)
        flower_seconds = run_flower_rounds(home, size)
        shutil.copytree(home, home_copy)
        python_seconds = {name: time_call(home, function) for name, (function, _) in features.items()}
        command_seconds = {
            name: time_command(home_copy, arguments) for name, (_, arguments) in features.items() if include_commands
        }
    return {
        **size._asdict(),
        "flower_round_seconds": flower_seconds,
        "python_seconds": python_seconds,
        "command_seconds": command_seconds,
    }


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int, int), multiple=True, help="Clients, parameters and rounds.")
@json_option
def main(sizes: tuple[tuple[int, int, int], ...], as_json: bool) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    measure_features(
        HistorySize(3, 1000, 2), include_commands=False
    )  # warm-up: excludes import time from the API calls
    history_sizes = {"x".join(map(str, dimensions)): HistorySize(*dimensions) for dimensions in sizes} or HISTORY_SIZES
    print_results(
        {name: measure_features(size, include_commands=True) for name, size in history_sizes.items()}, as_json
    )


if __name__ == "__main__":
    main()
