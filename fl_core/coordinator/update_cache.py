"""Memory for a round's updates, which is reused across rounds to avoid page faults."""

# The round of benchmarks/round.py takes 20% longer with a `bytes` copy of each update (120 clients x 800k parameters),
# and 26% longer if it retains the decrypted envelopes instead (900 x 120k).

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from ledger.records.encoding import Buffer

# Updates stay in memory up to this size. The rest are read back from the evidence when they are needed.
MAX_CACHE_BYTES = 448 << 20
_ALIGNMENT = 64

_free_pages: deque[mmap.mmap] = deque(maxlen=1)


class UpdateCache:
    """A bump allocator. Another cache reuses its pages only when no reference to them remains, even in user code."""

    def __init__(self) -> None:
        try:
            pages = _free_pages.pop()
        except IndexError:
            pages = mmap.mmap(-1, MAX_CACHE_BYTES, mmap.MAP_PRIVATE)
        self._memory = np.frombuffer(pages, np.uint8)
        weakref.finalize(self._memory, _recycle_pages, pages).atexit = False
        self._used_bytes = 0
        self._lock = threading.Lock()

    def store_update(self, data: Buffer, min_bytes: int) -> memoryview | None:
        """Return a read-only copy of `data` that reserves at least `min_bytes`, or None if the cache is full."""
        size = max(len(data), min_bytes)
        with self._lock:
            start = self._used_bytes
            if start + size > len(self._memory):
                return None
            self._used_bytes += size + -size % _ALIGNMENT
        copy = self._memory[start : start + len(data)]
        copy[:] = np.frombuffer(data, np.uint8)
        return copy.data.toreadonly()


def _recycle_pages(pages: mmap.mmap) -> None:
    with suppress(OSError, AttributeError):  # some builds of Python, such as conda's, lack MADV_FREE
        pages.madvise(mmap.MADV_FREE)  # the kernel may reclaim the pages under memory pressure
    _free_pages.append(pages)
