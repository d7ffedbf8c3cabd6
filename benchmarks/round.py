"""The server-side time of an audited round, against only the aggregation step of Flower's robust strategies."""

import logging
import os
import statistics
import tempfile
from pathlib import Path

import click
import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, MultiKrum

from benchmarks.harness import json_option, measure_seconds, print_results
from benchmarks.synthetic import build_initial_model, generate_labeled_rows, predict_logits, simulate_training
from fedledger import Federation, Round, Validation
from fl_core.model.envelope import SealingKey
from fl_core.model.tensors import TensorLayout, Weights, encode
from fl_core.parallel import map_parallel
from ledger.records.encoding import sha256

SAMPLES = 500
VALIDATION_ROWS = 400


def build_flower_replies(updates: list[Weights]) -> list[Message]:
    return [
        Message(
            RecordDict(
                {
                    "arrays": ArrayRecord({name: Array(tensor) for name, tensor in update.items()}),
                    "metrics": MetricRecord({"num-examples": SAMPLES}),
                }
            ),
            metadata=Metadata(1, "", node, 0, "", "", 0.0, 3600.0, "train"),
        )
        for node, update in enumerate(updates)
    ]


def run_lower_bound_workload(round_: Round, envelopes: list[bytes], keys: list[bytes], directory: Path) -> None:
    """Run a round's lower-bound workload: decrypt, verify, hash, write and sum in parallel, with one fsync."""
    sealing_key: SealingKey = round_._receiver._sealing_key
    layout = TensorLayout(encode(round_.model))
    total = {name: np.zeros(tensor.shape) for name, tensor in round_.model.items()}

    def process_envelope(item: tuple[bytes, bytes]) -> Weights:
        envelope, public_key = item
        header, tensors = sealing_key.open(envelope, round_._receiver._task)
        assert header.is_signed_by(public_key)
        assert sha256(tensors) == header.body.tensors
        file.write(tensors)
        return layout.read(tensors)

    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for update in map_parallel(process_envelope, zip(envelopes, keys, strict=True)):
            for name, tensor in update.items():
                total[name] += tensor
        os.fsync(file.fileno())


def build_validation(model: Weights) -> Validation:
    """Return a validation set whose prediction function is a forward pass in NumPy."""
    rows, labels = generate_labeled_rows(model, VALIDATION_ROWS)
    return Validation(lambda weights: predict_logits(weights, rows), labels)


def measure_size(clients: int, parameters: int, runs: int, directory: Path) -> dict[str, float]:
    federation = Federation.create(directory / "home", model=build_initial_model(parameters))
    signers = federation.enroll_many({f"client-{number}": SAMPLES for number in range(clients)})
    strategies = {
        "fed_median": FedMedian(),
        "fed_trimmed_avg": FedTrimmedAvg(),
        "multi_krum": MultiKrum(num_malicious_nodes=clients // 5, num_nodes_to_select=clients - clients // 5),
    }
    times = [measure_once(federation, signers, strategies, run, directory) for run in range(runs + 1)]
    medians = {name: statistics.median(run[name] for run in times[1:]) for name in times[0]}
    speedups = {f"speedup_over_{name}": medians[name] / medians["audited_round"] for name in strategies}
    speedups |= {f"validated_speedup_over_{name}": medians[name] / medians["validated_round"] for name in strategies}
    return {f"{name}_seconds": value for name, value in medians.items()} | speedups


def prepare_round(federation: Federation, signers: list, run: int) -> tuple[Round, float, list[Weights], list[bytes]]:
    """Open a round, and return it with the seconds to open it, the clients' updates and their envelopes."""
    opened_rounds = []
    seconds = measure_seconds(lambda: opened_rounds.append(federation.open_round(sealed=True)))
    (round_,) = opened_rounds
    updates = [simulate_training(round_.model, (run, number)) for number in range(len(signers))]
    envelopes = [
        signer.sign(round_.task, base=round_.model, weights=update, samples=SAMPLES)
        for signer, update in zip(signers, updates, strict=True)
    ]
    return round_, seconds, updates, envelopes


def measure_closing(round_: Round, envelopes: list[bytes], validation: Validation | None) -> float:
    results = []
    seconds = measure_seconds(lambda: (round_.submit_all(envelopes), results.append(round_.close(validation))))
    assert len(results[0].accepted) == len(envelopes), results[0].rejected
    return seconds


def measure_once(
    federation: Federation, signers: list, strategies: dict, run: int, directory: Path
) -> dict[str, float]:
    round_, open_seconds, updates, envelopes = prepare_round(federation, signers, 2 * run)
    times = {"validated_round": open_seconds + measure_closing(round_, envelopes, build_validation(round_.model))}
    round_, open_seconds, updates, envelopes = prepare_round(federation, signers, 2 * run + 1)
    keys = [signer.key.public_key for signer in signers]
    times["floor"] = measure_seconds(lambda: run_lower_bound_workload(round_, envelopes, keys, directory))
    times["audited_round"] = open_seconds + measure_closing(round_, envelopes, None)
    envelopes.clear()
    for name, strategy in strategies.items():
        replies = build_flower_replies(updates)
        times[name] = measure_seconds(lambda strategy=strategy, replies=replies: strategy.aggregate_train(1, replies))
    return times


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int), multiple=True, help="Clients and parameters.")
@click.option("--runs", default=5, show_default=True, help="Timed runs, after one warm-up run.")
@json_option
def main(sizes: tuple[tuple[int, int], ...], runs: int, as_json: bool) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    results = {}
    for clients, parameters in sizes or ((100, 1_000_000), (1000, 100_000)):
        with tempfile.TemporaryDirectory() as directory:
            results[f"{clients}x{parameters}"] = measure_size(clients, parameters, runs, Path(directory))
    print_results(results, as_json)


if __name__ == "__main__":
    main()
