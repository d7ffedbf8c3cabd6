"""Make a group's forged updates differ from each other, without changing their sum weighted by sample count.

FedAvg gives the same model with and without a mask. A defense that looks for similar updates no longer finds copies.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import AttackContext
from fedledger.simulation.vectors import Vector


def mask_with_honest_updates(
    updates: Sequence[UnsignedUpdate], scene: AttackContext, scale: float
) -> list[UnsignedUpdate]:
    """Return each attacker's own honest delta times `scale`, plus one offset that the group shares."""
    clean_updates = list(scene.trainer.train_clients(scene.base, scene.clean_rows).values())
    return _restore_weighted_mean(scale * scene.stack_deltas(clean_updates), updates, scene)


def mask_with_noise(updates: Sequence[UnsignedUpdate], scene: AttackContext, scale: float) -> list[UnsignedUpdate]:
    """Add zero-sum Gaussian noise, whose norm before centering is `scale` times the median honest delta's norm."""
    honest = scene.stack_honest_deltas(updates)
    median_delta = honest[np.argsort(np.linalg.norm(honest, axis=1))[len(honest) // 2]]
    noise = np.stack([scene.sample_noise(median_delta, scale) for _ in updates])
    return _restore_weighted_mean(scene.stack_deltas(updates) + noise, updates, scene)


def _restore_weighted_mean(
    deltas: Vector, updates: Sequence[UnsignedUpdate], scene: AttackContext
) -> list[UnsignedUpdate]:
    """Return `updates` with `deltas`, all shifted by the offset that keeps the weighted mean of `updates`."""
    sample_counts = [max(1, update.samples) for update in updates]
    offset = np.average(scene.stack_deltas(updates) - deltas, axis=0, weights=sample_counts)
    return [scene.with_delta(update, delta + offset) for update, delta in zip(updates, deltas, strict=True)]


MASKS: dict[str, Callable[[Sequence[UnsignedUpdate], AttackContext, float], list[UnsignedUpdate]]] = {
    "honest": mask_with_honest_updates,
    "noise": mask_with_noise,
}
