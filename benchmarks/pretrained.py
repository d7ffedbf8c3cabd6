"""A pretrained ResNet-18, fine-tuned on digits at five simulated sites: the default policy against plain FedAvg."""

import tempfile
from collections.abc import Iterator

import click
import numpy as np
import timm
import torch
from sklearn.datasets import load_digits

from benchmarks.harness import json_option, print_results
from fedledger import Federation, Validation, to_state_dict
from fedledger.simulation.partition import partition_dirichlet
from fl_core.model.tensors import ReadOnlyWeights, Weights, compute_model_digest, to_weights

MODEL_NAME = "hf-hub:timm/resnet18.a1_in1k"
SITE_COUNT = 5
TRAINING_ROW_COUNT = 900
VALIDATION_ROW_COUNT = 100
BATCH_SIZE = 32
LEARNING_RATE = 0.05


class Experiment:
    """The data and the local training, which is deterministic given the round, the site and the base model."""

    def __init__(self, seed: int, skew: float) -> None:
        torch.manual_seed(seed)
        self._seed = seed
        self._module = timm.create_model(MODEL_NAME, pretrained=True, num_classes=10)
        self.initial_weights = self._copy_weights()
        digits = load_digits()
        images = torch.tensor(digits.images[:, None], dtype=torch.float32) / 8 - 1
        self._images = torch.nn.functional.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1)
        self._labels = torch.tensor(digits.target)
        order = np.random.default_rng(seed).permutation(len(images))
        training, self._validation_rows, self._test_rows = np.split(
            order, [TRAINING_ROW_COUNT, TRAINING_ROW_COUNT + VALIDATION_ROW_COUNT]
        )
        parts = partition_dirichlet(digits.target[training], SITE_COUNT, skew, seed)
        self.site_rows = [training[part] for part in parts]
        # Runs whose models are bit-identical share their training.
        self._updates: dict[tuple[int, bytes], list[Weights]] = {}

    def train_sites(self, round_number: int, base: ReadOnlyWeights) -> list[Weights]:
        key = (round_number, compute_model_digest(base))
        if key not in self._updates:
            self._updates[key] = [self._train_site(round_number, site, base) for site in range(SITE_COUNT)]
        return self._updates[key]

    def build_validation(self) -> Validation:
        rows = self._validation_rows
        return Validation(lambda weights: self._compute_logits(weights, rows), self._labels[rows])

    def measure_accuracy(self, weights: ReadOnlyWeights) -> float:
        predictions = self._compute_logits(weights, self._test_rows).argmax(1)
        return 100 * (predictions == self._labels[self._test_rows]).double().mean().item()

    def _train_site(self, round_number: int, site: int, base: ReadOnlyWeights) -> Weights:
        self._module.load_state_dict(to_state_dict(base))
        self._module.train()
        optimizer = torch.optim.SGD(self._module.parameters(), LEARNING_RATE, momentum=0.9, fused=True)
        rows = np.random.default_rng([self._seed, round_number, site]).permutation(self.site_rows[site])
        for batch in np.array_split(rows, -(-len(rows) // BATCH_SIZE)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self._module(self._images[batch]), self._labels[batch]).backward()
            optimizer.step()
        return self._copy_weights()

    @torch.no_grad()
    def _compute_logits(self, weights: ReadOnlyWeights, rows: np.ndarray) -> torch.Tensor:
        self._module.load_state_dict(to_state_dict(weights))
        return self._module.eval()(self._images[rows])

    def _copy_weights(self) -> Weights:
        return {name: tensor.copy() for name, tensor in to_weights(self._module.state_dict()).items()}


def run_fedavg(experiment: Experiment, round_count: int) -> dict[str, object]:
    model = experiment.initial_weights
    counts = [len(rows) for rows in experiment.site_rows]
    for round_number in range(1, round_count + 1):
        updates = experiment.train_sites(round_number, model)
        tensors_by_name = {name: [update[name] for update in updates] for name in model}
        model = {name: compute_weighted_average(tensors, counts) for name, tensors in tensors_by_name.items()}
    return {"accuracy": experiment.measure_accuracy(model)}


def compute_weighted_average(tensors: list[np.ndarray], counts: list[int]) -> np.ndarray:
    average = sum(tensor.astype(float) * count for tensor, count in zip(tensors, counts, strict=True)) / sum(counts)
    return np.asarray(average if tensors[0].dtype.kind == "f" else np.rint(average), tensors[0].dtype)


def run_federation(experiment: Experiment, round_count: int, validation: Validation | None) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as home, Federation.create(home, experiment.initial_weights) as federation:
        clients = [federation.enroll(f"site-{site}") for site in range(SITE_COUNT)]
        for _ in range(round_count):
            with federation.open_round() as round_:
                updates = experiment.train_sites(round_.number, round_.model)
                for client, weights, rows in zip(clients, updates, experiment.site_rows, strict=True):
                    round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=len(rows)))
                round_.close(validation)
        return {
            "accuracy": experiment.measure_accuracy(federation.model),
            "reduced_updates": dict(iter_reduced_updates(federation, round_count)),
        }


def iter_reduced_updates(federation: Federation, round_count: int) -> Iterator[tuple[str, str]]:
    """Yield each update that screening excluded, clipped or down-weighted, with its reason."""
    for number in range(1, round_count + 1):
        for update in federation.round(number).updates:
            kept_fraction = update.weight / (update.samples * 1_000_000)
            if update.reason or kept_fraction < 1:
                yield f"round {number}, {update.client}", f"keeps {kept_fraction:.0%} of its weight; {update.reason}"


@click.command(help=__doc__)
@click.option("--rounds", "round_count", default=5, show_default=True)
@click.option("--skew", default=0.5, show_default=True, help="The Dirichlet concentration of the sites' labels.")
@click.option("--seed", default=0, show_default=True)
@json_option
def main(round_count: int, skew: float, seed: int, as_json: bool) -> None:
    torch.set_num_threads(1)
    experiment = Experiment(seed, skew)
    results = {
        "site_rows": [len(rows) for rows in experiment.site_rows],
        "fedavg": run_fedavg(experiment, round_count),
        "default_policy": run_federation(experiment, round_count, None),
        "with_validation": run_federation(experiment, round_count, experiment.build_validation()),
    }
    print_results(results, as_json)


if __name__ == "__main__":
    main()
