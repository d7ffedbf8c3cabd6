"""Implement a backdoor attack that is designed against the signals of screening version 2.

- Against `collusion` and `duplicate_of`, the attackers take turns. Too few send the backdoor in one round to count
  as a coalition, each trains it separately, and the others send honest updates.
- Against `opposition` and `peer_distance`, the backdoor is an offset from the mean update, within the peers' distances.
- Against clipping, the norm stays within the peers' range, and each author reports their largest sample count.
- Against validation, the offset shrinks until the loss on the attackers' clean rows is at most the peers' median.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.backdoors import BackdoorAttack
from fedledger.simulation.attacks.base import AttackContext
from fedledger.simulation.vectors import Vector, normalize_vector
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.screening.validation import compute_row_losses

_MAX_POOLED_ROWS = 640
_CLIP_FACTOR = 3  # screening clips at this multiple of the median norm
_COALITION_DIVISOR = 8  # screening looks for a client with more partners than the round's size divided by this
_STEP_FRACTIONS = 0.8 ** np.arange(16)


@dataclass(frozen=True)
class AdaptiveBackdoorAttack(BackdoorAttack):
    """Send a backdoor from a few attackers per round, in rotation, scaled to the limits that their peers set."""

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` unchanged. The round's authors train on poisoned rows in `poison_updates`."""
        return rows

    def poison_updates(self, updates: Sequence[UnsignedUpdate], scene: AttackContext) -> Sequence[UnsignedUpdate]:
        """Return `updates` with the updates of this round's authors replaced."""
        peers = [*scene.honest, *updates]
        author_count = min(len(updates), len(peers) // _COALITION_DIVISOR + 1)
        first_author = scene.trainer.round_number * author_count
        limits = _PeerLimits(peers, _sample_pooled_rows(scene), scene)
        max_samples = max(peer.samples for peer in peers)
        forged = list(updates)
        for position, offset in enumerate(self._train_offsets(author_count, scene), first_author):
            index = position % len(updates)
            forged[index] = replace(limits.apply_offset(updates[index], offset), samples=max_samples)
        return forged

    def _train_offsets(self, count: int, scene: AttackContext) -> Vector:
        """Return `count` differences between training on poisoned and on clean rows, in the same batch order."""
        clean = {f"pool-{index}": _sample_pooled_rows(scene) for index in range(count)}
        poisoned = {
            name: BackdoorAttack.poison_rows(self, rows, scene.task_spec, scene.random) for name, rows in clean.items()
        }
        poisoned_deltas, clean_deltas = (
            scene.stack_deltas(list(scene.trainer.train_clients(scene.base, pools).values()))
            for pools in (poisoned, clean)
        )
        return poisoned_deltas - clean_deltas


def _sample_pooled_rows(scene: AttackContext) -> Rows:
    """Return a random sample of all attackers' rows, which has less label skew than one client's rows."""
    pooled = Rows(
        np.concatenate([rows.features for rows in scene.clean_rows.values()]),
        np.concatenate([rows.labels for rows in scene.clean_rows.values()]),
    )
    return pooled.take(scene.random.permutation(len(pooled))[:_MAX_POOLED_ROWS])


class _PeerLimits:
    """Hold the bounds that `peers` set on an update's norm, median distance and loss on `rows`."""

    def __init__(self, peers: Sequence[UnsignedUpdate], rows: Rows, scene: AttackContext) -> None:
        self._rows = rows
        self._scene = scene
        self._deltas = scene.stack_deltas(peers)
        norms = np.linalg.norm(self._deltas, axis=1)
        self._max_norm = min(norms.max(), _CLIP_FACTOR * np.median(norms))
        self._max_distance = np.median(squareform(pdist(self._deltas)), axis=1).max()
        self._max_loss = np.median([self._compute_loss(peer) for peer in peers])

    def apply_offset(self, update: UnsignedUpdate, offset: Vector) -> UnsignedUpdate:
        """Return the peers' mean plus the longest step along `offset` within the bounds, or else `update`."""
        mean = self._deltas.mean(axis=0)
        for fraction in _STEP_FRACTIONS:
            delta = mean + fraction * self._max_norm * normalize_vector(offset)
            candidate = self._scene.with_delta(update, delta)
            if (
                np.linalg.norm(delta) <= self._max_norm
                and np.median(cdist(delta[None], self._deltas)) <= self._max_distance
                and self._compute_loss(candidate) <= self._max_loss
            ):
                return candidate
        return update

    def _compute_loss(self, update: UnsignedUpdate) -> float:
        outputs = self._scene.trainer.learner.predict(update.weights, self._rows.features).astype(np.float64)
        if self._scene.task_spec.classes:
            return float(compute_row_losses(outputs, self._rows.labels).mean())
        return float(np.square(outputs[:, 0] - self._rows.labels).mean())
