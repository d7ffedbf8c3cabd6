"""Implement the untargeted attacks that need no knowledge of the honest clients' updates.

Features are standardized, so feature noise is measured in standard deviations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import Attack, AttackContext
from fedledger.simulation.vectors import list_float_tensors
from fedledger.tables.rows import Rows, TaskSpec


@dataclass(frozen=True)
class LabelFlipAttack(Attack):
    """Relabel a fraction `strength` of the rows with the next class, or for regression the negated target."""

    strength: float = 1.0

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` with flipped labels."""
        flipped = (rows.labels + 1) % problem.classes if problem.classes else -rows.labels
        return Rows(rows.features, np.where(random.random(len(rows)) < self.strength, flipped, rows.labels))


@dataclass(frozen=True)
class NoisyRowsAttack(Attack):
    """Add Gaussian noise with standard deviation `strength` to every feature."""

    strength: float = 2.0

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` with noisy features."""
        noise = random.standard_normal(rows.features.shape, np.float32)
        return Rows(rows.features + self.strength * noise, rows.labels)


@dataclass(frozen=True)
class FakeRowsAttack(Attack):
    """Add `strength` synthetic rows per real row, with random features and labels."""

    strength: float = 1.0

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` followed by the synthetic rows."""
        count = round(self.strength * len(rows))
        features = random.standard_normal((count, *rows.features.shape[1:]), np.float32)
        labels = random.integers(problem.classes, size=count) if problem.classes else random.standard_normal(count)
        return Rows(
            np.concatenate([rows.features, features]), np.concatenate([rows.labels, labels], dtype=rows.labels.dtype)
        )


@dataclass(frozen=True)
class NoiseAttack(Attack):
    """Add Gaussian noise to every weight, with standard deviation `strength` times the weights' root mean square."""

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with noisy weights."""
        return [
            scene.with_delta(
                update, scene.delta(update) + scene.sample_noise(scene.flatten(update.weights), self.strength)
            )
            for update in updates
        ]


@dataclass(frozen=True)
class ScalingAttack(Attack):
    """Multiply the trained delta by `strength`."""

    strength: float = 10.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with scaled deltas."""
        return [scene.with_delta(update, self.strength * scene.delta(update)) for update in updates]


@dataclass(frozen=True)
class SignFlipAttack(Attack):
    """Multiply the trained delta by `-strength`."""

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with negated, scaled deltas."""
        return ScalingAttack(-self.strength).poison_updates(updates, scene)


@dataclass(frozen=True)
class LastLayerAttack(Attack):
    """Multiply the output layer's delta by `-strength`, and leave the other layers as trained."""

    strength: float = 4.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with the output layer's delta reversed."""
        output_tensors = _find_output_tensors(scene)
        factors = scene.flatten(
            {
                name: np.full(scene.base[name].shape, -self.strength if name in output_tensors else 1.0)
                for name in list_float_tensors(scene.base)
            }
        )
        return [scene.with_delta(update, factors * scene.delta(update)) for update in updates]


def _find_output_tensors(scene: AttackContext) -> list[str]:
    """Return the tensors of the last layer, in name order, whose weight matrix has one row per model output."""
    names = list_float_tensors(scene.base)
    matrices = [name for name in names if scene.base[name].shape[:-1] == (scene.task_spec.output_count,)]
    layer = (matrices or names)[-1].rpartition(".")[0]
    return [name for name in names if name.rpartition(".")[0] == layer]


@dataclass(frozen=True)
class FreeRiderAttack(Attack):
    """Submit the base model plus noise whose norm is `strength` times that of the trained delta."""

    strength: float = 0.01

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with each delta replaced by noise."""
        return [scene.with_delta(update, scene.sample_noise(scene.delta(update), self.strength)) for update in updates]


@dataclass(frozen=True)
class InflatedCountAttack(Attack):
    """Submit the trained weights with the sample count multiplied by `strength`."""

    strength: float = 10.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with inflated sample counts."""
        return [replace(update, samples=round(self.strength * update.samples)) for update in updates]


@dataclass(frozen=True)
class SybilAttack(Attack):
    """Submit copies of the first attacker's update, plus noise whose norm is `strength` times that of its delta."""

    strength: float = 0.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the first update and its copies. Each copy keeps its own client's sample count."""
        first = updates[0]
        delta = scene.delta(updates[0])
        clones = [scene.with_delta(first, delta + scene.sample_noise(delta, self.strength)) for _ in updates[1:]]
        return [
            first,
            *(replace(clone, samples=original.samples) for clone, original in zip(clones, updates[1:], strict=True)),
        ]


@dataclass(frozen=True)
class NoisySybilAttack(SybilAttack):
    """Run `SybilAttack` with noise enabled by default."""

    strength: float = 0.1
