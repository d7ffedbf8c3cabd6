"""Implement the backdoor attacks. All use the same trigger, so their success rates are comparable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import Attack, AttackContext
from fedledger.tables.rows import Rows, TaskSpec

_NEUROTOXIN_KEPT_FRACTION = 0.95


@dataclass(frozen=True)
class BackdoorAttack(Attack):
    """Give a fraction `strength` of the rows a trigger and the label `target` (Gu et al., BadNets, 2017)."""

    strength: float = 0.5
    target: int = 0

    def apply_trigger(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a copy of `features` with three evenly spaced features set to 3."""
        triggered = features.copy()
        triggered[..., np.arange(1, 4) * features.shape[-1] // 4] = 3
        return triggered

    def build_triggered_rows(self, rows: Rows) -> Rows:
        """Return the rows whose label is not `target`, with the trigger applied and their true labels."""
        non_target_rows = rows.take(rows.labels != self.target)
        return Rows(self.apply_trigger(non_target_rows.features), non_target_rows.labels)

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` with a random subset triggered and relabeled."""
        is_poisoned = random.random(len(rows)) < self.strength
        features = rows.features.copy()
        labels = rows.labels.copy()
        features[is_poisoned] = self.apply_trigger(features[is_poisoned])
        labels[is_poisoned] = self.target
        return Rows(features, labels)


@dataclass(frozen=True)
class ModelReplacementAttack(BackdoorAttack):
    """Train a backdoor, then scale the deltas so that they survive averaging (Bagdasaryan et al., 2020)."""

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with each delta divided by the attackers' fraction of the FedAvg weight."""
        factor = 1 + sum(update.samples for update in scene.honest) / sum(update.samples for update in updates)
        return [scene.with_delta(update, factor * scene.delta(update)) for update in updates]


@dataclass(frozen=True)
class NeurotoxinAttack(BackdoorAttack):
    """Train a backdoor in the 95% of coordinates that honest training changes least (Zhang et al., 2022).

    The paper projects after every SGD step. A `Learner` exposes whole passes, so this projects after each of two.
    """

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` after a second pass, with zero deltas in the coordinates of the largest honest change."""
        magnitudes = np.abs(scene.stack_honest_deltas(updates).mean(axis=0))
        is_kept = magnitudes <= np.quantile(magnitudes, _NEUROTOXIN_KEPT_FRACTION)
        forged = []
        for update, (name, rows) in zip(updates, scene.clean_rows.items(), strict=True):
            projected = scene.with_delta(update, is_kept * scene.delta(update))
            poisoned_rows = self.poison_rows(rows, scene.task_spec, scene.random)
            retrained = scene.trainer.train_clients(projected.weights, {name: poisoned_rows})[name]
            forged.append(scene.with_delta(update, is_kept * scene.delta(retrained)))
        return forged
