"""Train a federation in a plain loop, with no ledger, under a published aggregation rule.

Clients train and attack exactly as in `Simulation`. The rules are baselines for `compare`, not policy rules.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from fedledger.models.learner import Learner
from fedledger.simulation.attacks import Adversary
from fedledger.simulation.training import RoundTrainer
from fedledger.simulation.vectors import Vector, add_delta, flatten_weights
from fedledger.tables.rows import Rows
from fl_core.model.tensors import ReadOnlyWeights
from ledger.errors import FedLedgerError

EXPECTED_ATTACKER_FRACTION = 0.3


@dataclass(frozen=True)
class RoundDeltas:
    """Hold the inputs of an aggregation rule for one round."""

    deltas: Vector  # (clients, parameters)
    sample_counts: Vector
    train_server: Callable[[], Vector]  # returns the delta of training on the validation rows


type AggregationRule = Callable[[RoundDeltas], Vector]


def aggregate_fedavg(round_: RoundDeltas) -> Vector:
    """Return the mean delta, weighted by sample count."""
    return np.asarray(np.average(round_.deltas, axis=0, weights=round_.sample_counts))


def aggregate_nnm(round_: RoundDeltas) -> Vector:
    """Replace each delta by the mean of its n - f nearest, then take the f-trimmed mean (Allouah et al., 2023)."""
    client_count = len(round_.deltas)
    attacker_count = min(int(EXPECTED_ATTACKER_FRACTION * client_count + 0.5), (client_count - 1) // 2)
    neighbor_count = client_count - attacker_count
    neighbors = np.argsort(squareform(pdist(round_.deltas)), axis=1, kind="stable")[:, :neighbor_count]
    mixing = np.zeros((client_count, client_count))
    np.put_along_axis(mixing, neighbors, 1 / neighbor_count, axis=1)
    return np.asarray(np.sort(mixing @ round_.deltas, axis=0)[attacker_count:neighbor_count].mean(axis=0))


def aggregate_fltrust(round_: RoundDeltas) -> Vector:
    """Scale each delta to the norm of the server's, and weight it by their cosine if positive (Cao et al., 2021)."""
    server_delta = round_.train_server()
    norms = np.linalg.norm(round_.deltas, axis=1, keepdims=True)
    directions = round_.deltas / np.where(norms > 0, norms, 1)
    trust_scores = np.maximum(directions @ server_delta, 0)
    if not trust_scores.any():
        return np.zeros_like(server_delta)
    return np.asarray(np.linalg.norm(server_delta) * np.average(directions, axis=0, weights=trust_scores))


@dataclass(frozen=True)
class BaselineSimulation:
    """Run rounds under `rule`. As on a ledger, sample counts are capped and a non-finite update is rejected."""

    rule: AggregationRule
    learner: Learner
    clients: Mapping[str, Rows]
    validation: Rows
    adversary: Adversary
    seed: int

    def iter_models(self, rounds: int) -> Iterator[ReadOnlyWeights]:
        """Yield the model after each of `rounds` rounds."""
        model = self.learner.initial_weights(self.seed)
        for round_number in range(1, rounds + 1):
            model = self._run_round(RoundTrainer(self.learner, self.seed, round_number), model)
            yield model

    def _run_round(self, trainer: RoundTrainer, base: ReadOnlyWeights) -> ReadOnlyWeights:
        base_vector = flatten_weights(base)

        def train_server() -> Vector:
            if not self.validation:
                raise FedLedgerError("This defense trains on validation rows, and the table is too small to have any.")
            update = trainer.train_clients(base, {"server": self.validation})["server"]
            return flatten_weights(update.weights) - base_vector

        updates = self.adversary.train_clients(trainer, base, self.clients).values()
        deltas = np.stack([flatten_weights(update.weights) for update in updates]) - base_vector
        max_samples = max(map(len, self.clients.values()))
        sample_counts = np.array([min(update.samples, max_samples) for update in updates], np.float64)
        is_valid = np.isfinite(deltas).all(axis=1) & (sample_counts > 0)
        if not is_valid.any():
            return base
        return {
            **base,
            **add_delta(base, self.rule(RoundDeltas(deltas[is_valid], sample_counts[is_valid], train_server))),
        }
