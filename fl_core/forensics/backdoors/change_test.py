"""The change test: find an update with an input direction that was absent from all recent updates."""

from collections.abc import Iterator, Sequence

import numpy as np

from fl_core.forensics.backdoors.detection import Detection
from fl_core.forensics.backdoors.subspace import (
    EPSILON,
    DeltaBatch,
    Float32Array,
    compute_principal_directions,
    compute_whitener,
    find_excess_direction,
)

_REFERENCE_ROUND_COUNT = 3
_RIDGE = 0.01
_MIN_LOG_RATIO = 3.0
_SPARSITY_WEIGHT = 0.75
_SCORE_THRESHOLD = 6.25
_UNCONFIRMED_PENALTY = 1.5  # if the client's next update does not repeat the direction
_SHORT_HISTORY_PENALTY = 1.0  # if the client has only one earlier update


def find_changes(earlier: Sequence[DeltaBatch], current: DeltaBatch, later: Sequence[DeltaBatch]) -> list[Detection]:
    """Test each update of the round `current` against the rounds `earlier`, and confirm it in the rounds `later`."""
    if not earlier:
        return []
    whitener = compute_whitener(DeltaBatch.concatenate(earlier[-_REFERENCE_ROUND_COUNT:]).compute_covariance(), _RIDGE)
    directions = compute_principal_directions(current.deltas @ whitener) @ whitener
    energies = np.square(current.deltas @ directions[..., None]).sum(axis=(1, 2))
    detections: list[Detection] = []
    for index in np.argsort(-energies):
        energy = float(energies[index])
        if energy < np.exp(_MIN_LOG_RATIO):
            break
        client = int(current.clients[index])
        delta = current.deltas[index]
        direction = directions[index]
        past_energies = list(_iter_client_energies(earlier, client, direction))
        if not past_energies or any(_is_explained(delta, detection) for detection in detections):
            continue
        peer_energies = np.delete(current.compute_energies(direction), index)
        baseline = max(1.0, *past_energies, float(np.median(peer_energies)) if peer_energies.size else 0.0)
        confirmed_energy = min(energy, next(_iter_client_energies(later, client, direction), 0.0))
        log_ratio = max(np.log(confirmed_energy / baseline + EPSILON), np.log(energy / baseline) - _UNCONFIRMED_PENALTY)
        log_ratio -= _SHORT_HISTORY_PENALTY * (len(past_energies) == 1)
        if log_ratio < _MIN_LOG_RATIO:
            continue
        excess = find_excess_direction(delta, whitener)
        if log_ratio + _SPARSITY_WEIGHT * excess.compute_sparsity(client_count=1) >= _SCORE_THRESHOLD:
            detections.append(Detection("change", [client], int(current.rounds[0]), excess, energy, energy / baseline))
    return detections


def _iter_client_energies(batches: Sequence[DeltaBatch], client: int, direction: Float32Array) -> Iterator[float]:
    for batch in batches:
        yield from batch.select_updates(batch.clients == client).compute_energies(direction).tolist()


def _is_explained(delta: Float32Array, detection: Detection) -> bool:
    """Return whether `delta` has so much of the detected direction that it needs no detection of its own."""
    return float(np.square(delta @ detection.excess.direction).sum()) >= detection.energy / 4
