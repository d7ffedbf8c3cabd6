"""Signals from the directions of the updates, computed in near-linear time.

The stored signals:

- `divergence`: the cosine distance to the nearest other update, in thousandths.
- `twin`: the enrollment number of the nearest earlier-enrolled client by direction, or -1 if there is none.
- `twin_distance`: the Euclidean distance between the two unit directions, in thousandths.
- `copy`: 1 if the update duplicates an earlier-enrolled client's, else 0.
- `group`: the number of near-duplicate updates that share one client's weight.
- `opposition`: the moving average of the update's negative agreement with its peers, in thousandths.
- `crowd`: the number of updates in the round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_core.screening.api import Candidate, ScreeningSettings, SignalColumns
from fl_core.screening.summary import SKETCH_WIDTH, Baseline, BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import (
    compute_moving_average,
    compute_peer_mask,
    get_previous_values,
    to_thousandths,
)
from fl_core.screening.v1.sign_correlation import has_trained_difference

IndexArray = NDArray[np.intp]
DirectionMatrix = NDArray[np.float32]

DIRECTION_NORM = 4000
"""The norm of the integer direction vectors. Their dot products stay under 2^24, so float32 BLAS is exact."""
MAX_ALL_PAIRS_UPDATES = 1024
_BLOCK_SIZE = 256
_ORDERING_COUNT = 6

_IDENTICAL_DISTANCE = 0.005
_NEAR_IDENTICAL_DISTANCE = 0.02
_MIN_PARAMETER_COUNT = 64  # with fewer, unrelated updates have the same direction by chance
_MAX_REFERENCE_PEERS = 32
_MAX_NOISE_ALIGNMENT = 1.7

_MAX_PARTITION_SIZE = 96  # a larger round is partitioned, to keep the time linear
_RIDGE = 0.3


@dataclass(frozen=True)
class NearestNeighbors:
    """Hold each row's nearest earlier row, and its squared distances to that row and to the nearest of all rows.

    Without a neighbor, the distance is infinite and `earlier` is the row itself.
    """

    earlier: IndexArray
    to_earlier: NDArray[np.float64]
    to_any: NDArray[np.float64]


def compute_directions(sketches: Sequence[FloatArray]) -> DirectionMatrix:
    """Return each sketch scaled to `DIRECTION_NORM` and rounded. A zero update gives a zero row."""
    directions = np.zeros((len(sketches), SKETCH_WIDTH), np.float32)
    for row, sketch in zip(directions, sketches, strict=True):
        if norm := np.sqrt(np.square(sketch).sum()):
            row[:] = np.rint(sketch * (DIRECTION_NORM / norm))
    return directions


def find_nearest_neighbors(baseline: Baseline, directions: DirectionMatrix) -> NearestNeighbors:
    """Find each row's nearest neighbors, identically on every machine. Approximate above `MAX_ALL_PAIRS_UPDATES`."""
    count = len(directions)
    neighbors = NearestNeighbors(np.arange(count), np.full(count, np.inf), np.full(count, np.inf))
    squared_norms = np.einsum("ij,ij->i", directions, directions).astype(np.float64)
    for block in _iter_blocks(baseline, directions):
        rows = directions[block]
        squared_distances = squared_norms[block, None] + squared_norms[block] - 2 * (rows @ rows.T)
        squared_distances[~np.tri(len(block), k=-1, dtype=bool)] = np.inf
        nearest = squared_distances.argmin(axis=1)
        min_distances = squared_distances.min(axis=1)
        closer = min_distances < neighbors.to_earlier[block]
        neighbors.earlier[block[closer]] = block[nearest[closer]]
        neighbors.to_earlier[block[closer]] = min_distances[closer]
        neighbors.to_any[block] = np.minimum(
            neighbors.to_any[block], np.minimum(min_distances, squared_distances.min(axis=0))
        )
    return neighbors


def _iter_blocks(baseline: Baseline, directions: DirectionMatrix) -> Iterator[IndexArray]:
    """Yield sorted blocks of row indices to compare. A large round is ordered by locality-sensitive hashing."""
    rows = np.flatnonzero(directions.any(axis=1))
    if len(rows) <= MAX_ALL_PAIRS_UPDATES:
        yield from [rows] if len(rows) else []
        return
    for order in range(_ORDERING_COUNT):
        hyperplanes = np.sign(baseline.generate_random_factors(f"order {order}", 16 * SKETCH_WIDTH)).reshape(
            SKETCH_WIDTH, 16
        )
        projections = (directions @ hyperplanes)[rows]
        ranked = rows[np.lexsort([projections[:, 0], *(projections > np.median(projections, axis=0)).T])]
        # Adjacent blocks share a row, so that a long run of copies stays one group.
        yield from (np.sort(ranked[start : start + _BLOCK_SIZE + 1]) for start in range(0, len(ranked), _BLOCK_SIZE))


def measure_similarity(
    baseline: Baseline, candidates: Sequence[Candidate], directions: DirectionMatrix, settings: ScreeningSettings
) -> SignalColumns:
    """Measure `divergence`, `twin`, `twin_distance`, `copy` and `group`.

    Honest clients with similar data are as close to each other as a noisy copy is to its original. But their difference
    lies along directions in which other clients also move, and added noise does not. If there are too few other clients
    to show that, the sign correlation of the difference does.
    """
    peers = compute_peer_mask(candidates)
    own_index = np.arange(len(candidates))
    neighbors = find_nearest_neighbors(baseline, directions)
    nearest_earlier = neighbors.earlier
    distance, nearest_distance = (
        np.minimum(2, np.sqrt(squared_distance) / DIRECTION_NORM)
        for squared_distance in (neighbors.to_earlier, neighbors.to_any)
    )

    original = _find_identical_sketches(candidates)
    has_earlier = peers & (nearest_earlier != own_index)
    if baseline.parameter_count >= _MIN_PARAMETER_COUNT and has_earlier.any():
        is_noise_like = (
            _measure_alignment(directions, nearest_earlier, distance, peers, baseline.parameter_count)
            < _MAX_NOISE_ALIGNMENT
        )
        is_close = (distance < _NEAR_IDENTICAL_DISTANCE) | (
            is_noise_like & ~_find_noise_majority(candidates) & (distance < settings.copy_distance / 1000)
        )
        # A small distance indicates a copy only if it is well below the median distance.
        is_close &= distance < np.quantile(distance[has_earlier], 0.5, method="lower") / 2 - _IDENTICAL_DISTANCE
        for row in map(
            int, np.flatnonzero(is_close & (original == own_index) & (distance >= _NEAR_IDENTICAL_DISTANCE))
        ):
            is_close[row] = not has_trained_difference(baseline, candidates[nearest_earlier[row]], candidates[row])
        original = np.where(is_close & (original == own_index), nearest_earlier, original)
    copies, group_sizes = _group_copies(original, candidates)
    distance = np.where((original == own_index) | (original == nearest_earlier), distance, 0)
    nearest_earlier = np.where(original == own_index, nearest_earlier, original)
    return {
        "divergence": to_thousandths(np.minimum(nearest_distance**2 / 2, 2)),
        "twin": [
            candidates[other].client if other != row else -1 for row, other in enumerate(nearest_earlier.tolist())
        ],
        "twin_distance": to_thousandths(distance),
        "copy": copies.astype(int).tolist(),
        "group": group_sizes.tolist(),
    }


def _find_identical_sketches(candidates: Sequence[Candidate]) -> IndexArray:
    """Return, for each update, the index of the first update with an identical sketch."""
    first: dict[bytes, int] = {}
    sketches = (candidate.summary.sketch for candidate in candidates)
    return np.array(
        [first.setdefault(sketch.tobytes(), row) if sketch.any() else row for row, sketch in enumerate(sketches)]
    )


def _find_noise_majority(candidates: Sequence[Candidate]) -> BoolArray:
    """Return the mask of clients that declare privacy noise, or an all-false mask if they are not a majority.

    If they are, the differences between honest updates are noise too.
    """
    declared = np.array([candidate.metrics.get("noise_std", 0) > 0 for candidate in candidates])
    return np.asarray(declared & (2 * declared.sum() > len(declared)))


def _measure_alignment(
    directions: DirectionMatrix,
    nearest_earlier: IndexArray,
    distance: FloatArray,
    peers: BoolArray,
    parameter_count: int,
) -> FloatArray:
    """Measure how much each update's difference from its nearest earlier update aligns with the reference peers.

    It is projected on their updates, and on their own such differences. Pure noise gives about 1.
    """
    reference_rows = np.flatnonzero(peers)[:: -(-int(peers.sum()) // _MAX_REFERENCE_PEERS)]
    cosines, neighbor_cosines = (
        (directions @ directions[rows].T).astype(float) / DIRECTION_NORM**2
        for rows in (reference_rows, nearest_earlier[reference_rows])
    )
    projections = np.hstack(
        [cosines, (cosines - neighbor_cosines) / np.maximum(distance[reference_rows], _IDENTICAL_DISTANCE)]
    )
    # Exclude the pair from the reference set, because it contains the noise under test.
    is_distinct = [
        np.maximum(cosine, cosine[nearest_earlier]) < 1 - np.square(distance)[:, None] / 8
        for cosine in (cosines, neighbor_cosines)
    ]
    is_distinct[0] &= directions[reference_rows].any(axis=1)
    usable = np.hstack(
        [is_distinct[0], is_distinct[0] & is_distinct[1] & (distance[reference_rows] > _IDENTICAL_DISTANCE)]
    )
    # The neighbor is either another copy with its own noise, or the original, from which noise rotated the copy.
    scales = (np.ones_like(distance), 1 - np.square(distance) / 2)
    observed = np.minimum(
        *(
            (np.square(projections - scale[:, None] * projections[nearest_earlier]) * usable).sum(axis=1)
            for scale in scales
        )
    )
    expected = usable.sum(axis=1) * np.square(distance) / min(parameter_count, SKETCH_WIDTH)
    return np.asarray(np.sqrt(np.divide(observed, expected, out=np.full_like(observed, np.inf), where=expected > 0)))


def _group_copies(original: IndexArray, candidates: Sequence[Candidate]) -> tuple[BoolArray, IndexArray]:
    """Return the mask of copies, and for each client the number of clients that share its weight.

    A group's first member is never marked as a copy. Nor is a majority, which may be honest clients that agree.
    """
    roots = original
    while (roots != roots[roots]).any():
        roots = roots[roots]
    member_counts = np.bincount(roots)[roots]
    copies = (roots != np.arange(len(roots))) & (2 * member_counts <= len(roots))
    counted = ~copies & np.array([not candidate.quarantined for candidate in candidates])
    sharing_counts = np.bincount(roots[counted], minlength=len(roots))[roots]
    return copies, np.where(member_counts == len(roots), 1, np.maximum(1, sharing_counts))


def measure_opposition(candidates: Sequence[Candidate], directions: DirectionMatrix) -> SignalColumns:
    """Measure `opposition` and `crowd`.

    The angle to the peer mean is uninformative under label skew, because clients with different classes oppose each
    other. Instead, ridge regression expresses each direction as a combination of the others, and the coefficients are
    summed. The sum is positive for an honest update and negative for a sign-flipped one. Clients with high previous
    `opposition` count with the opposite sign, so the two clusters separate within a few rounds.
    """
    cluster_signs = np.clip(1 - 6 * get_previous_values("opposition", candidates), -1, 1)
    agreement = np.zeros(len(candidates))
    partition_count = -(-len(candidates) // _MAX_PARTITION_SIZE)
    for partition in (slice(first, None, partition_count) for first in range(partition_count)):
        cosines = (directions[partition] @ directions[partition].T).astype(np.float64) / DIRECTION_NORM**2
        inverse = np.linalg.inv(cosines + _RIDGE * np.eye(len(cosines)))
        # The closed form of all leave-one-out predictions.
        agreement[partition] = cluster_signs[partition] - inverse @ cluster_signs[partition] / inverse.diagonal()
    return {
        "opposition": compute_moving_average("opposition", candidates, -agreement, -1.5, 1.5),
        "crowd": [len(candidates)] * len(candidates),
    }
