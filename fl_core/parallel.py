"""A parallel `map` for work that releases the GIL: hashing, signatures, disk I/O and NumPy."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, islice

WORKER_COUNT = min(os.cpu_count() or 1, 8)
# Submitting a task has a fixed overhead, so small items are batched.
_MAX_BATCH_SIZE = 16
_BATCH_BYTES = 4 << 20


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    item_bytes: int = _BATCH_BYTES,
    is_io_bound: bool = False,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on a thread pool.

    Read-ahead is bounded, so `items` need not fit in memory. `item_bytes`, the approximate size of one item, sets the
    batch size. With `is_io_bound`, the pool has more threads than cores.
    """
    thread_count = WORKER_COUNT + ((WORKER_COUNT + 1) // 2 if is_io_bound else 0)
    remaining = iter(items)
    peeked = deque(islice(remaining, 2))
    # Popping releases each peeked item once it is consumed.
    all_items = chain((peeked.popleft() for _ in range(len(peeked))), remaining)
    if thread_count == 1 or len(peeked) < 2:
        yield from map(function, all_items)
        return
    max_size = min(_MAX_BATCH_SIZE, max(1, _BATCH_BYTES // max(1, item_bytes)))
    batches = _iter_batches(all_items, max_size, thread_count)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from chain.from_iterable(
            pool.map(lambda batch: [function(item) for item in batch], batches, buffersize=2 * thread_count)
        )


def _iter_batches[Item](items: Iterator[Item], max_size: int, thread_count: int) -> Iterator[tuple[Item, ...]]:
    """Yield `thread_count` batches of each size below `max_size` first, so that a short input uses every thread."""
    for size in range(1, max_size):
        yield from islice(batched(items, size, strict=False), thread_count)
    yield from batched(items, max_size, strict=False)
