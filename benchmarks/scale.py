"""One round at growing numbers of clients, enrolment included, and one with a very large model.

Each case runs in a separate process, to isolate its peak memory. The peak includes the simulated clients' keys and
the envelopes that await submission. The time excludes the clients' training and signing.
"""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks.harness import json_option, measure_seconds, print_results
from benchmarks.synthetic import build_initial_model, simulate_training
from fedledger import Federation
from fl_core.parallel import map_parallel
from ledger.crypto.keys import SIGNATURE_BYTES

MAX_PENDING_BYTES = 64 << 20


def measure_round(clients: int, parameters: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as home:
        federation = Federation.create(home, model=build_initial_model(parameters))
        signers: list = []
        opened_rounds: list = []
        round_results: list = []
        enrollment_seconds = measure_seconds(
            lambda: signers.extend(federation.enroll_many({f"c{n}": 500 for n in range(clients)}))
        )
        initial_bytes = _count_bytes(Path(home, "evidence"))
        round_seconds = measure_seconds(lambda: opened_rounds.append(federation.open_round(sealed=True)))
        round_ = opened_rounds.pop()
        model_bytes = sum(tensor.nbytes for tensor in round_.model.values())

        def sign_update(number: int) -> bytes:
            weights = simulate_training(round_.model, (0, number))
            return signers[number].sign(round_.task, base=round_.model, weights=weights, samples=500)

        batch_size = max(1, MAX_PENDING_BYTES // model_bytes)
        for start in range(0, clients, batch_size):
            envelopes = list(map_parallel(sign_update, range(start, min(start + batch_size, clients))))
            round_seconds += measure_seconds(lambda envelopes=envelopes: round_.submit_all(envelopes))
            envelopes.clear()
        round_seconds += measure_seconds(lambda: round_results.append(round_.close()))
        assert len(round_results[0].accepted) == clients
        stored_bytes = _count_bytes(Path(home, "evidence")) - initial_bytes
        return {
            "ms_per_client": 1000 * (enrollment_seconds + round_seconds) / clients,
            "enrolment_seconds": enrollment_seconds,
            "round_seconds": round_seconds,
            "updates_gb": clients * model_bytes / 1e9,
            "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            # The extra model is the round's aggregate.
            "evidence_over_raw": stored_bytes / ((clients + 1) * model_bytes + clients * SIGNATURE_BYTES),
        }


def _count_bytes(directory: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in directory.iterdir())


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int), multiple=True, help="Clients and parameters.")
@json_option
def main(sizes: tuple[tuple[int, int], ...], as_json: bool) -> None:
    results: dict = {}
    for clients, parameters in sizes or ((250, 100_000), (2500, 100_000), (25_000, 100_000), (5, 100_000_000)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[f"{clients}x{parameters}"] = pool.submit(measure_round, clients, parameters).result()
    if not sizes:
        results["per_client_25000_over_2500"] = (
            results["25000x100000"]["ms_per_client"] / results["2500x100000"]["ms_per_client"]
        )
    print_results(results, as_json)


if __name__ == "__main__":
    main()
