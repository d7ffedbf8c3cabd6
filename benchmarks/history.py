"""The latency of common operations on a long history against a short one, and the CLI's start-up time."""

import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.harness import CLI_EXECUTABLE, build_command_runner, json_option, measure_seconds, print_results
from benchmarks.synthetic import build_initial_model, simulate_training
from fedledger import Federation

CLIENTS = [f"client-{number}" for number in range(5)]


def run_round(federation: Federation) -> None:
    round_ = federation.open_round()
    for number, name in enumerate(CLIENTS):
        weights = simulate_training(round_.model, (round_.number, number))
        round_.submit(federation.signer(name).sign(round_.task, base=round_.model, weights=weights, samples=100))
    assert round_.close().accepted


def list_operations(federation: Federation) -> dict[str, Callable[[], object]]:
    home = federation.ledger.home.path

    def get_parent_round() -> int:
        return federation.round(federation.head.round).parent

    return {
        "round": lambda: run_round(federation),
        "rollback": lambda: federation.rollback(to=get_parent_round(), reason="benchmark"),
        "status": federation.status,
        "explain": lambda: federation.explain(CLIENTS[0]),
        "rollback_command": lambda: build_command_runner(
            CLI_EXECUTABLE, "--home", home, "rollback", "--to", get_parent_round(), "--reason", "x"
        )(),
        "status_command": build_command_runner(CLI_EXECUTABLE, "--home", home, "status"),
        "audit_client_command": build_command_runner(CLI_EXECUTABLE, "--home", home, "audit", "client", CLIENTS[0]),
    }


def measure_interleaved(first: Callable[[], object], second: Callable[[], object], runs: int) -> tuple[float, float]:
    """Return the median milliseconds of `first` and `second`. Runs alternate, so that system load affects both."""
    pairs = [(measure_seconds(first), measure_seconds(second)) for _ in range(runs + 1)][1:]
    return 1000 * statistics.median(a for a, _ in pairs), 1000 * statistics.median(b for _, b in pairs)


@click.command(help=__doc__)
@click.option("--rounds", default=2000, show_default=True, help="Rounds of the long history. The short one has 10%.")
@json_option
def main(rounds: int, as_json: bool) -> None:
    results: dict = {}
    with tempfile.TemporaryDirectory() as directory:
        federation = Federation.create(Path(directory, "long"), model=build_initial_model(2000))
        federation.enroll_many(dict.fromkeys(CLIENTS, 100))
        for number in range(rounds):
            if number == rounds // 10:
                federation.close()
                shutil.copytree(Path(directory, "long"), Path(directory, "short"))
            run_round(federation)
        short_operations = list_operations(Federation.open(Path(directory, "short")))
        for name, operation in list_operations(federation).items():
            short_ms, long_ms = measure_interleaved(
                short_operations[name], operation, 5 if name.endswith("command") else 15
            )
            results[name] = {"short_ms": short_ms, "long_ms": long_ms, "ratio": long_ms / short_ms}
    click_ms, help_ms = measure_interleaved(
        build_command_runner(sys.executable, "-c", "import click"), build_command_runner(CLI_EXECUTABLE, "--help"), 21
    )
    results["help"] = {"import_click_ms": click_ms, "help_ms": help_ms, "ratio": help_ms / click_ms}
    print_results(results, as_json)


if __name__ == "__main__":
    main()
