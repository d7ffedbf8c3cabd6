"""The cost of a round on the simulated edge network, by preset, device count, model size and load balancer."""

from functools import cache
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import get_args

import click
import numpy as np
from msgspec.structs import replace

from benchmarks.harness import json_option, print_results
from fedledger import Federation
from fedledger.simulation.network import NetworkSimulator
from fedledger.simulation.network.profile import PRESETS, BalancerName, NetworkProfile
from fedledger.simulation.network.simulator import UploadSize
from fl_core.model.codecs import PLAIN_CODEC, encode_update

DEVICE_COUNTS = (500, 1000, 2000, 5000)
PARAMETER_COUNTS = {"3,000 parameters": 3000, "250,000 parameters": 250_000}
SAMPLES = 500


def measure_upload_bytes(parameters: int) -> UploadSize:
    """Return the sizes of a signed update of `parameters` weights that a federation accepts."""
    model = {"weights": np.zeros(parameters, np.float32)}
    with TemporaryDirectory() as home, Federation.create(home, model=model) as federation:
        client = federation.enroll("device")
        round_ = federation.open_round()
        metrics = {"loss": 0.1, "accuracy": 0.9}
        envelope = client.sign(round_.task, base=model, weights=model, samples=SAMPLES, metrics=metrics)
        round_.submit(envelope)
        round_.close()
    return UploadSize(len(envelope), len(encode_update(PLAIN_CODEC, model, model)), SAMPLES)


@cache
def simulate_rounds(profile: NetworkProfile, device_count: int, upload: UploadSize, seeds: int) -> dict[str, float]:
    """Simulate one round on each of `seeds` random topologies, and return the mean of each metric."""
    uploads = dict.fromkeys(map(str, range(device_count)), upload)
    rounds = []
    for seed in range(seeds):
        network = NetworkSimulator(profile, list(uploads), seed)
        network.simulate_round(1, upload.tensor_bytes, uploads)
        rounds.append(network.compute_averages())
    return {name: fmean(averages[name] for averages in rounds) for name in rounds[0] if name != "handovers"}


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(1), default=10, help="Random topologies per result.")
@json_option
def main(seeds: int, as_json: bool) -> None:
    uploads = {model: measure_upload_bytes(parameters) for model, parameters in PARAMETER_COUNTS.items()}

    def simulate_device_counts(profile: NetworkProfile, upload: UploadSize) -> dict[str, object]:
        return {
            f"{device_count} devices": simulate_rounds(profile, device_count, upload, seeds)
            for device_count in DEVICE_COUNTS
        }

    largest_upload = max(uploads.values())
    results = {
        "simulated": True,
        "real sizes": {model: upload._asdict() for model, upload in uploads.items()},
        **{
            f"{preset}, {model}": simulate_device_counts(profile, upload)
            for preset, profile in PRESETS.items()
            for model, upload in uploads.items()
        },
        "balancers (5g, the larger model)": {
            name: simulate_device_counts(replace(PRESETS["5g"], balancer=name), largest_upload)
            for name in get_args(BalancerName)
        },
    }
    print_results(results, as_json)


if __name__ == "__main__":
    main()
