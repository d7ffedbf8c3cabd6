"""Implement PoisonedFL, which moves the model in one random direction over many rounds (Xie, Fang and Gong)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import Attack, AttackContext
from fedledger.simulation.vectors import Vector, normalize_vector

_TEST_INTERVAL_ROUNDS = 5  # the reference code uses 50, which exceeds the length of most simulated runs
_TEST_Z_SCORE = NormalDist().inv_cdf(0.99)
_SCALE_DECAY = 0.7
_MIN_SCALE = 0.5


@dataclass
class _State:
    signs: Vector
    scale: float
    previous_model: Vector
    previous_delta: Vector
    tested_model: Vector
    round_count: int = 0


class PoisonedFlAttack(Attack):
    """Send a delta with fixed random signs, and `strength` times the norm of the model's last change.

    The attack reads only the global models. It lowers its scale while the model does not follow the signs.
    """

    def __init__(self, strength: float = 8.0) -> None:
        self.strength = strength
        self._state: _State | None = None

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return the shared delta for every attacker. The first call records the model and returns `updates`."""
        model = scene.flatten(scene.base)
        if (state := self._state) is None:
            signs = scene.random.choice([-1.0, 1.0], model.size)
            self._state = _State(signs, self.strength, model, np.zeros_like(model), model)
            return updates
        state.round_count += 1
        if state.round_count % _TEST_INTERVAL_ROUNDS == 0:
            if not _follows_signs(model - state.tested_model, state.signs) and state.scale * _SCALE_DECAY >= _MIN_SCALE:
                state.scale *= _SCALE_DECAY
            state.tested_model = model
        change = model - state.previous_model
        change_norm = float(np.linalg.norm(change))
        # The change minus the attackers' rescaled contribution estimates the honest clients' contribution.
        magnitudes = normalize_vector(np.abs(change - change_norm * normalize_vector(state.previous_delta)))
        state.previous_delta = state.scale * change_norm * magnitudes * state.signs
        state.previous_model = model
        return [scene.with_delta(update, state.previous_delta) for update in updates]


def _follows_signs(change: Vector, signs: Vector) -> bool:
    """Return whether more coordinates of `change` match `signs` than chance explains (one-sided binomial test)."""
    return bool(np.sign(change) @ signs > _TEST_Z_SCORE * math.sqrt(np.count_nonzero(change)))
