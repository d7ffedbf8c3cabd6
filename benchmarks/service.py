"""The time from a round's commit until it is final, against the time that one member needs to download and verify it.

Three members have separate homes, and a quorum of two. North hosts the chain and coordinates, and south attests, each
with `fedledger serve` in its own process. West runs no service, and measures the baseline once the round is final.
"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks.harness import CLI_EXECUTABLE, json_option, measure_seconds, print_results
from benchmarks.synthetic import build_initial_model, simulate_training
from fedledger import Client, Federation, join, request_seat
from fedledger.auditing.attestation import Attester

SAMPLES = 500
TIMEOUT_SECONDS = 600


@contextmanager
def run_service_process(home: Path) -> Iterator[str]:
    """Run `fedledger serve` in `home` with its default settings on a free port, and yield its URL."""
    command = [CLI_EXECUTABLE, "--home", home, "serve", "--port", "0"]
    with (
        home.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise click.ClickException(home.with_suffix(".log").read_text())
            yield line.split()[-1]
        finally:
            process.terminate()


def measure_finality(federation: Federation, clients: list[Client]) -> float:
    """Run a round, and return the seconds from its commit until the coordinator reads it as final."""
    round_ = federation.open_round()
    base = round_.model
    for index, client in enumerate(clients):
        weights = simulate_training(base, (round_.number, index))
        round_.submit(client.sign(round_.task, base=base, weights=weights, samples=SAMPLES))
    round_.close()
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < TIMEOUT_SECONDS:
        with federation.ledger.open_view() as view:
            if view.state.rounds[round_.number].final:
                return seconds
        time.sleep(0.05)
    raise click.ClickException(f"Round {round_.number} was not final within {TIMEOUT_SECONDS} s.")


def measure_verification(federation: Federation, attester: Attester) -> float:
    """Return the seconds in which a running attester downloads and verifies the new round. It appends nothing."""

    def verify_round() -> None:
        with federation.ledger.collect_records():
            assert {result.outcome for result in attester.attest_new_rounds()} == {"co-signed"}

    return measure_seconds(verify_round)


def measure_service(client_count: int, parameters: int, runs: int, directory: Path) -> dict[str, object]:
    with ExitStack() as stack:
        north = stack.enter_context(
            Federation.create(directory / "north", build_initial_model(parameters), members=["north"])
        )
        clients = north.enroll_many({f"client-{number}": SAMPLES for number in range(client_count)})
        url = stack.enter_context(run_service_process(directory / "north"))
        north.council.admit(request_seat(directory / "south", "south"), reason="joins")
        join(directory / "south", url)
        proposal = north.council.admit(request_seat(directory / "west", "west"), reason="joins")
        with Federation.open(directory / "south") as south:
            south.proposals.approve(proposal.id)
        join(directory / "west", url)
        stack.enter_context(run_service_process(directory / "south"))
        west = stack.enter_context(Federation.open(directory / "west"))
        attester = Attester(west)
        samples = [
            (measure_finality(north, round_clients), measure_verification(west, attester))
            for round_clients in [clients[:5], *[clients] * runs]  # the first round warms every process up
        ][1:]
    return {
        "final_seconds": statistics.median(final for final, _ in samples),
        "download_and_verify_seconds": statistics.median(baseline for _, baseline in samples),
        "ratio": statistics.median(final / baseline for final, baseline in samples),
        "ratio_of_each_round": [round(final / baseline, 2) for final, baseline in samples],
    }


@click.command()
@click.option("--clients", "client_count", type=click.IntRange(5), default=100, show_default=True)
@click.option("--parameters", type=click.IntRange(1000), default=1_000_000, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@json_option
def main(client_count: int, parameters: int, runs: int, as_json: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="fedledger-") as directory:
        results = measure_service(client_count, parameters, runs, Path(directory))
    print_results({f"{client_count} clients x {parameters} parameters": results}, as_json)


if __name__ == "__main__":
    main()
