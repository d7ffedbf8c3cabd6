"""The weighted mean (FedAvg; McMahan et al., 2017), streamed: only a few updates are in memory at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call

import numpy as np

from fl_core import parallel
from fl_core.aggregation.contribution import Contribution, TensorChunk, clip_values, iter_chunks
from fl_core.model.tensors import Weights
from fl_core.parallel import map_parallel

_GROUP_BYTES = 64 << 20
# The running sum of a chunk stays in the CPU cache while a group of clients is added to it.
_PIECE_LENGTH = 1 << 17
# Below either size, threads cost more than they save.
_MIN_BYTES_FOR_THREADS = 16 << 20
_MIN_MODEL_BYTES = 256 << 10


def compute_weighted_mean(base: Weights, whitelist: Sequence[Contribution]) -> Weights:
    """Return the weighted mean of the clipped updates in `whitelist`, in float64."""
    total_weight = sum(contribution.weight for contribution in whitelist)
    # Scaling by a power of two is exact, and keeps the sum from overflowing.
    weight_scale = math.ldexp(1, -total_weight.bit_length())
    sums = {name: np.zeros(tensor.shape) for name, tensor in base.items()}
    # With one thread, it is fastest to add each update while it is still in the CPU cache.
    max_group_bytes = _GROUP_BYTES if parallel.WORKER_COUNT > 1 else 0
    model_bytes = sum(tensor.nbytes for tensor in base.values())
    group_size = max(1, max_group_bytes // max(1, model_bytes))
    use_threads = len(whitelist) * model_bytes >= _MIN_BYTES_FOR_THREADS and model_bytes >= _MIN_MODEL_BYTES
    map_chunks: Callable[..., Iterator[None]] = map_parallel if use_threads else map
    for start in range(0, len(whitelist), group_size):
        contributions = whitelist[start : start + group_size]
        loaders = (contribution.load for contribution in contributions)
        load_in_parallel = use_threads and not any(contribution.streamed for contribution in contributions)
        updates = (
            map_parallel(call, loaders, item_bytes=model_bytes, is_io_bound=True)
            if load_in_parallel
            else map(call, loaders)
        )
        group = [
            (update, contribution.weight * weight_scale, contribution.scale)
            for update, contribution in zip(updates, contributions, strict=True)
        ]
        list(map_chunks(partial(_accumulate_chunk, sums, base, group), iter_chunks(base, _PIECE_LENGTH)))
        del group
    for tensor in sums.values():
        tensor /= total_weight * weight_scale
    return sums


def _accumulate_chunk(
    sums: Weights, base: Weights, group: Sequence[tuple[Weights, float, int]], chunk: TensorChunk
) -> None:
    chunk_sum = chunk.select_values(sums)
    base_values = chunk.select_values(base)
    term = np.empty_like(chunk_sum)
    for update, weight, scale in group:
        term[:] = clip_values(chunk.select_values(update), base_values, scale)
        term *= weight
        chunk_sum += term
