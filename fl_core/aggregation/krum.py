"""Krum (Blanchard et al., 2017) and Bulyan (El Mhamdi et al., 2018), with Flower's parameters. Aggregation version 3.

Unlike those of the rule `multi-krum`, the distances are neither quantized nor bounded.
"""

from collections.abc import Sequence

import numpy as np

from fl_core.aggregation.contribution import Contribution, FloatArray, TensorChunk, iter_chunks, stack_updates
from fl_core.aggregation.robust_rules import reduce_sorted_values
from fl_core.model.tensors import Weights
from fl_core.parallel import map_parallel

# Part of the arithmetic: it determines the order of the additions.
_CHUNK_LENGTH = 1 << 13


def select_lowest_scores(
    base: Weights, whitelist: Sequence[Contribution], malicious_count: int, select_count: int
) -> list[Contribution]:
    """Return the `select_count` updates with the lowest Krum scores, in enrollment order. Ties favor the earlier."""
    if select_count >= len(whitelist):
        return list(whitelist)
    distances = np.sort(_compute_squared_distances(base, whitelist), axis=1)
    neighbor_count = max(1, len(whitelist) - malicious_count - 2)
    ranked = np.argsort(_sum_rows(distances[:, 1 : 1 + neighbor_count]), kind="stable")
    return [whitelist[index] for index in sorted(ranked[:select_count])]


def compute_mean_around_median(base: Weights, whitelist: Sequence[Contribution], kept_count: int) -> Weights:
    """Average each element's `kept_count` values that are closest to its median. A tie favors the lower value."""

    def select_closest(values: FloatArray) -> FloatArray:
        median = values[(len(values) - 1) // 2] / 2 + values[len(values) // 2] / 2
        indices = np.argsort(np.abs(values - median), axis=0, kind="stable")[:kept_count]
        return np.take_along_axis(values, np.sort(indices, axis=0), axis=0)

    return reduce_sorted_values(base, whitelist, select_closest)


def _compute_squared_distances(base: Weights, whitelist: Sequence[Contribution]) -> FloatArray:
    updates = [contribution.load() for contribution in whitelist]

    @np.errstate(all="ignore")
    def compute_upper_triangle(chunk: TensorChunk) -> FloatArray:
        rows = stack_updates(chunk, base, updates, whitelist)
        triangle = np.zeros((len(rows), len(rows)))
        for index, row in enumerate(rows[:-1]):
            differences = rows[index + 1 :] - row
            differences[np.isnan(differences)] = 0  # both updates hold the base's infinity or NaN
            triangle[index, index + 1 :] = _sum_rows(differences * differences)
        return triangle

    distances = np.zeros((len(updates), len(updates)))
    for triangle in map_parallel(compute_upper_triangle, iter_chunks(dict(sorted(base.items())), _CHUNK_LENGTH)):
        distances += triangle
    return distances + distances.T


def _sum_rows(rows: FloatArray) -> FloatArray:
    """Add each row from left to right. `np.sum` does not specify its order."""
    return np.cumsum(rows, axis=1)[:, -1]
