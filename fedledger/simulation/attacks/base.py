"""Define the attack interface and the context that an attack receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.training import RoundTrainer
from fedledger.simulation.vectors import Vector, add_delta, flatten_weights
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.model.tensors import ReadOnlyWeights


@dataclass(frozen=True)
class AttackContext:
    """Expose one round to the attackers. It includes every honest update, the worst case for a defense."""

    base: ReadOnlyWeights
    honest: Sequence[UnsignedUpdate]
    random: np.random.Generator
    task_spec: TaskSpec
    clean_rows: Mapping[str, Rows]
    """The unpoisoned rows of each attacker in the group, in the order of their updates."""
    trainer: RoundTrainer
    """Runs further local training for the attackers, without differential privacy."""

    def flatten(self, weights: ReadOnlyWeights) -> Vector:
        """Concatenate the floating-point tensors of `weights` into one vector."""
        return flatten_weights(weights)

    def delta(self, update: UnsignedUpdate) -> Vector:
        """Return the update minus the base model as one vector, excluding integer tensors."""
        return flatten_weights(update.weights) - self._base_vector

    def with_delta(self, update: UnsignedUpdate, delta: Vector) -> UnsignedUpdate:
        """Return a copy of `update` whose weights are the base model plus `delta`."""
        return replace(update, weights={**update.weights, **add_delta(self.base, delta)})

    def stack_deltas(self, updates: Sequence[UnsignedUpdate]) -> Vector:
        """Return the deltas of `updates`, one per row."""
        return np.stack([self.delta(update) for update in updates])

    def stack_honest_deltas(self, fallback: Sequence[UnsignedUpdate]) -> Vector:
        """Return the honest clients' deltas, or those of `fallback` if the round has no honest client."""
        return self.stack_deltas(self.honest or fallback)

    def sample_noise(self, reference: Vector, strength: float) -> Vector:
        """Sample Gaussian noise whose norm is about `strength` times the norm of `reference`."""
        return self.random.normal(0, strength * np.sqrt(np.mean(reference**2)), reference.size)

    @cached_property
    def _base_vector(self) -> Vector:
        return flatten_weights(self.base)


class Attack(Protocol):
    """Poison training rows, updates or both. Subclass it and override either method."""

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return the rows that one attacker trains on. `random` has the same initial state in every round."""
        return rows

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the updates that the attackers sign instead of `updates`: one each, in enrollment order."""
        return updates
