"""Train simulated clients for one round."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedledger.models.learner import Learner, UnsignedUpdate
from fedledger.tables.rows import Rows
from fl_core.model.tensors import ReadOnlyWeights

if TYPE_CHECKING:
    from fedledger.simulation.privacy import DpSgdTrainer


@dataclass(frozen=True)
class RoundTrainer:
    """Train clients in round `round_number`. A client's result does not depend on the other participants."""

    learner: Learner
    seed: int
    round_number: int
    privacy: DpSgdTrainer | None = None

    def train_clients(self, base: ReadOnlyWeights, clients: Mapping[str, Rows]) -> dict[str, UnsignedUpdate]:
        """Return each client's update after it trains from `base` on its rows."""
        seeds = {name: self._derive_seed(name) for name in clients}
        if self.privacy:
            trained = [self.privacy.train(name, base, rows, seeds[name]) for name, rows in clients.items()]
        else:
            trained = self.learner.train(base, list(clients.values()), list(seeds.values()), self.round_number)
        return {
            name: UnsignedUpdate(weights, len(rows), metrics)
            for (name, rows), (weights, metrics) in zip(clients.items(), trained, strict=True)
        }

    def _derive_seed(self, name: str) -> int:
        entropy = [self.seed, self.round_number, zlib.crc32(name.encode())]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])
