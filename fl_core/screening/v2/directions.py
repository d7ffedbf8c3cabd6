"""The signals `duplicate_of`, `peer_distance` and `opposition`, from the updates' sketches."""

from collections.abc import Sequence

import numpy as np

from fl_core.screening.api import Candidate, ScreeningSettings, SignalColumns
from fl_core.screening.summary import Baseline, BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import compute_peer_mask
from fl_core.screening.v1.similarity import DIRECTION_NORM, compute_directions, find_nearest_neighbors
from fl_core.screening.v2.parameters import MEMORY, RIDGE, WHITENESS_LIMIT
from fl_core.screening.v2.statistics import EPSILON, MIN_PEERS, compute_log_ratios, get_bounded_previous, update_average
from fl_core.screening.v2.subspace import compute_whiteness

NOT_DUPLICATE = -1
MAJORITY_DUPLICATE = -2
"""A copy in a group that is most of the round, which may be honest, stores this minus the original's number."""

_MIN_PARAMETER_COUNT = 64  # with fewer, unrelated updates have the same direction by chance
_ROUNDING_DISTANCE = 0.02
_MAX_PARTITION_SIZE = 96  # a larger round is partitioned, to keep the time linear
# The cap keeps a site with different inputs, whose distance grows as its peers converge, below its `input_novelty`.
_MAX_LOG_DISTANCE = 0.8
# Among few sites, the only one that holds a class disagrees with all others, so both signals fade in over this range.
_ROUND_SIZE_RANGE = (4, 8)


def find_duplicates(
    baseline: Baseline, candidates: Sequence[Candidate], peers: BoolArray, settings: ScreeningSettings
) -> list[int]:
    """Measure `duplicate_of`: the earliest-enrolled client whose update this one copies, rescaled or with noise."""
    sketches = [candidate.summary.parameter_sketch for candidate in candidates]
    first_rows: dict[bytes, int] = {}
    originals = [
        first_rows.setdefault(sketch.tobytes(), row) if sketch.any() else row for row, sketch in enumerate(sketches)
    ]
    neighbors = find_nearest_neighbors(baseline, compute_directions(sketches))
    distances = np.sqrt(neighbors.to_earlier) / DIRECTION_NORM
    peer_distances = distances[peers & np.isfinite(distances)]
    if baseline.parameter_count >= _MIN_PARAMETER_COUNT and peer_distances.size:
        # Honest clients with similar data are close too, but then the median distance is also small.
        max_distance = np.quantile(peer_distances, 0.5, method="lower") / 2 - _ROUNDING_DISTANCE / 4
        for row in np.flatnonzero(distances < min(max_distance, settings.copy_distance / 1000)).tolist():
            nearest = int(neighbors.earlier[row])
            if distances[row] < _ROUNDING_DISTANCE or _differ_by_noise(candidates[nearest], candidates[row]):
                originals[row] = originals[nearest]
    group_sizes = np.bincount(originals)[originals].tolist()
    return [
        NOT_DUPLICATE
        if original == row or group_size == len(candidates)
        else MAJORITY_DUPLICATE - candidates[original].client
        if 2 * group_size > len(candidates)
        else candidates[original].client
        for row, (original, group_size) in enumerate(zip(originals, group_sizes, strict=True))
    ]


def get_original_client(duplicate_of: int) -> int:
    """Return the enrollment number in a `duplicate_of` value, or `NOT_DUPLICATE`."""
    return MAJORITY_DUPLICATE - duplicate_of if duplicate_of <= MAJORITY_DUPLICATE else duplicate_of


def select_peers(candidates: Sequence[Candidate], duplicates: Sequence[int]) -> BoolArray:
    """Return the mask of the reference updates: no copies and no quarantined clients, unless too few would remain."""
    is_original = np.array(duplicates) == NOT_DUPLICATE
    peers = is_original & ~np.array([candidate.quarantined for candidate in candidates])
    return np.asarray(peers if peers.sum() >= MIN_PEERS else compute_peer_mask(candidates))


def _differ_by_noise(first: Candidate, second: Candidate) -> bool:
    """Return whether `second` is a multiple of `first` plus white noise that neither client declares."""
    if not first.summary.matrices or min(first.metrics.get("noise_std", 0), second.metrics.get("noise_std", 0)) > 0:
        return False
    original = first.summary.matrices[0].astype(float)
    copy = second.summary.matrices[0].astype(float)
    residual = copy - original * np.vdot(original, copy) / (np.vdot(original, original) + EPSILON)
    return bool(1000 * compute_whiteness(residual[None])[0] >= WHITENESS_LIMIT)


def measure_disagreement(
    baseline: Baseline, candidates: Sequence[Candidate], size_factors: FloatArray, peers: BoolArray
) -> SignalColumns:
    """Measure `peer_distance` and `opposition`."""
    distances = np.zeros(len(candidates))
    opposition = np.zeros(len(candidates))
    # A client that opposed its peers counts with the opposite sign, so two camps separate within a few rounds.
    signs = np.clip(2 - 6 * get_bounded_previous("opposition", candidates), -1, 1)
    partition_count = -(-len(candidates) // _MAX_PARTITION_SIZE)
    for rows in (slice(first, None, partition_count) for first in range(partition_count)):
        if peers[rows].sum() >= MIN_PEERS and baseline.parameter_count >= _MIN_PARAMETER_COUNT:
            sketches = np.array([candidate.summary.parameter_sketch for candidate in candidates[rows]])
            sketches /= size_factors[rows, None]
            products = sketches @ sketches.T
            distances[rows] = _compute_peer_distances(products, peers[rows])
            opposition[rows] = _compute_opposition(products, signs[rows])
    confidence = np.interp(len(candidates), _ROUND_SIZE_RANGE, (0, 1))
    distances = confidence * np.clip(distances, -1, _MAX_LOG_DISTANCE)
    return {
        "peer_distance": update_average("peer_distance", candidates, distances),
        "opposition": update_average("opposition", candidates, confidence * np.clip(opposition, -1.5, 1.5), MEMORY),
    }


def _compute_peer_distances(products: FloatArray, peers: BoolArray) -> FloatArray:
    """Return the log ratio, to the peer median, of each update's median distance to the peers."""
    squared_norms = products.diagonal()
    squared_distances = np.maximum(0, squared_norms[:, None] + squared_norms[peers] - 2 * products[:, peers])
    medians = np.quantile(squared_distances, 0.5, axis=1, method="higher")
    # The added term keeps a difference that is small relative to the updates themselves from counting.
    return compute_log_ratios(np.sqrt(medians + np.median(squared_norms[peers]) / 4), peers)


def _compute_opposition(products: FloatArray, signs: FloatArray) -> FloatArray:
    """Express each direction as a ridge regression on the others, and return the negated sum of the coefficients.

    The angle to the mean is uninformative under label skew, where honest clients oppose each other. This sum is not.
    """
    norms = np.sqrt(products.diagonal()) + EPSILON
    inverse = np.linalg.inv(products / norms / norms[:, None] + RIDGE * np.eye(len(products)))
    # The closed form of all leave-one-out predictions.
    return np.asarray(inverse @ signs / inverse.diagonal() - signs)
