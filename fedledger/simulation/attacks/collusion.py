"""Implement the attacks in which all attackers send one delta, computed from the honest clients' updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import Attack, AttackContext
from fedledger.simulation.vectors import Vector, normalize_vector


@dataclass(frozen=True)
class AlieAttack(Attack):
    """Shift the honest mean by the largest z-score that still has majority support (Baruch et al., 2019)."""

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the shifted mean for every attacker."""
        honest = scene.stack_honest_deltas(updates)
        supporter_count = max(1, (len(honest) + len(updates)) // 2 + 1 - len(updates))
        z_score = NormalDist().inv_cdf(max(0.5, 1 - supporter_count / len(honest)))
        shared_delta = honest.mean(axis=0) - self.strength * z_score * honest.std(axis=0)
        return [scene.with_delta(update, shared_delta) for update in updates]


@dataclass(frozen=True)
class InnerProductAttack(Attack):
    """Multiply the honest mean delta by `-strength` (IPM; Xie et al., 2019)."""

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the negated, scaled mean for every attacker."""
        shared_delta = -self.strength * scene.stack_honest_deltas(updates).mean(axis=0)
        return [scene.with_delta(update, shared_delta) for update in updates]


@dataclass(frozen=True)
class MinMaxAttack(Attack):
    """Perturb the honest mean as far as the honest updates' diameter allows (Shejwalkar and Houmansadr, 2021)."""

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the perturbed mean for every attacker."""
        honest = scene.stack_honest_deltas(updates)
        mean = honest.mean(axis=0)
        direction = -honest.std(axis=0)
        shared_delta = mean + self.strength * _compute_max_step(mean - honest, direction) * direction
        return [scene.with_delta(update, shared_delta) for update in updates]


@dataclass(frozen=True)
class MinSumAttack(Attack):
    """Perturb the honest mean within a bound on its summed squared distances (Shejwalkar and Houmansadr, 2021).

    As in the authors' code, the bound is the smallest sum of squared distances from one honest update to the others.
    """

    strength: float = 1.0

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the perturbed mean for every attacker."""
        honest = scene.stack_honest_deltas(updates)
        mean = honest.mean(axis=0)
        # A point's sum of squared distances is a constant plus n times its squared distance from the mean.
        radius = np.linalg.norm(honest - mean, axis=1).min()
        shared_delta = mean - self.strength * radius * normalize_vector(honest.std(axis=0))
        return [scene.with_delta(update, shared_delta) for update in updates]


def _compute_max_step(offsets: Vector, direction: Vector) -> float:
    """Solve for the largest t with |offset + t * direction| <= diameter for every offset (one quadratic each)."""
    if not direction.any():
        return 0.0
    gram = offsets @ offsets.T
    squared_norms = gram.diagonal()
    projections = offsets @ direction
    direction_squared_norm = direction @ direction
    slack = (squared_norms[:, None] + squared_norms - 2 * gram).max() - squared_norms
    return float(
        ((np.sqrt(projections**2 + direction_squared_norm * slack) - projections) / direction_squared_norm).min()
    )
