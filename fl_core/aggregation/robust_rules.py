"""Byzantine-robust aggregation rules, which hold all of a round's updates in memory.

The coordinate-wise trimmed mean and median (Yin et al., 2018) ignore weights. Multi-Krum (Blanchard et al., 2017)
selects the updates that are closest to their neighbors.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fl_core.aggregation.contribution import (
    MAX_QUANTIZATION_STEPS,
    Contribution,
    FloatArray,
    TensorChunk,
    compute_exact_gram_matrix,
    iter_chunks,
    stack_updates,
)
from fl_core.model.tensors import Weights, is_float
from fl_core.parallel import map_parallel

_MAX_STACKED_VALUES = 1 << 20
_KRUM_CHUNK_LENGTH = 1 << 13


def compute_trimmed_mean(base: Weights, whitelist: Sequence[Contribution], trim_count: int) -> Weights:
    """Average each element without its `trim_count` lowest and highest values. The maximum count gives the median."""
    return reduce_sorted_values(base, whitelist, lambda values: values[trim_count : len(values) - trim_count])


def reduce_sorted_values(
    base: Weights, whitelist: Sequence[Contribution], select_rows: Callable[[FloatArray], FloatArray]
) -> Weights:
    """Average the rows that `select_rows` returns for a matrix with one element's sorted values in each column."""
    updates = [contribution.load() for contribution in whitelist]
    means = {name: np.zeros(tensor.shape) for name, tensor in base.items()}

    @np.errstate(all="ignore")
    def compute_chunk(chunk: TensorChunk) -> None:
        mean = chunk.select_values(means)
        rows = select_rows(np.sort(stack_updates(chunk, base, updates, whitelist), axis=0))
        scale = 1 / (1 << len(rows).bit_length())
        for row in rows:
            mean += row * scale
        mean /= len(rows) * scale

    list(map_parallel(compute_chunk, iter_chunks(base, max(256, _MAX_STACKED_VALUES // len(updates)))))
    return means


def select_by_krum(base: Weights, whitelist: Sequence[Contribution], outlier_count: int) -> list[Contribution]:
    """Drop the `outlier_count` worst-scoring updates, keeping enrollment order. A tie favors the earlier client."""
    if not outlier_count:
        return list(whitelist)
    distances = np.sort(_compute_squared_distances(base, whitelist), axis=1)
    neighbor_count = max(1, len(whitelist) - outlier_count - 2)
    scores = [sum(row[1 : 1 + neighbor_count].tolist()) for row in distances]
    ranked = sorted(range(len(whitelist)), key=scores.__getitem__)
    return [whitelist[index] for index in sorted(ranked[:-outlier_count])]


def _compute_squared_distances(base: Weights, whitelist: Sequence[Contribution]) -> np.ndarray:
    updates = [contribution.load() for contribution in whitelist]
    chunks = list(iter_chunks({name: tensor for name, tensor in base.items() if is_float(tensor)}, _KRUM_CHUNK_LENGTH))
    max_deltas = np.zeros(len(updates))
    for chunk in chunks:
        deltas = stack_updates(chunk, base, updates, whitelist) - chunk.select_values(base).astype(np.float64)
        np.maximum(max_deltas, np.abs(deltas).max(axis=1), out=max_deltas)
    # The range derives from the median client, so that one huge update cannot quantize the others to zero.
    step = max(4 * np.sort(max_deltas)[len(max_deltas) // 2] / MAX_QUANTIZATION_STEPS, 1e-300)
    gram_matrix = np.zeros((len(updates), len(updates)), np.int64)
    for chunk in chunks:
        deltas = stack_updates(chunk, base, updates, whitelist) - chunk.select_values(base).astype(np.float64)
        gram_matrix += compute_exact_gram_matrix(deltas, step)
    squared_norms = gram_matrix.diagonal()
    return np.asarray(squared_norms[:, None] + squared_norms[None, :] - 2 * gram_matrix)
