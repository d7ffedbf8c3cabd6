"""Statistics that the signals share: comparison with the peers, and averaging over a client's rounds."""

from collections.abc import Sequence

import numpy as np

from fl_core.screening.api import Candidate
from fl_core.screening.summary import BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import get_previous_values, to_thousandths

_MAX_MAGNITUDE = 10

EPSILON = 1e-30
MIN_PEERS = 3
"""With fewer, a median does not separate an outlier from the others."""


def compute_log_ratios(values: FloatArray, peers: BoolArray) -> FloatArray:
    """Return the natural logarithm of each of `values` minus the median of the peers' logarithms."""
    logs = np.log(values + EPSILON)
    return np.asarray(logs - np.median(logs[peers]))


def get_bounded_previous(name: str, candidates: Sequence[Candidate], default: FloatArray | float = 0.0) -> FloatArray:
    """Return each client's previous value of the signal `name`, clamped so that a forged value does not persist."""
    return np.clip(get_previous_values(name, candidates, default), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def compute_median(values: FloatArray) -> FloatArray:
    """Return the median along the first axis. For many short columns, sorting is faster than `np.median`."""
    ordered = np.sort(values, axis=0)
    return np.asarray((ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2)


def update_average(name: str, candidates: Sequence[Candidate], current: FloatArray, memory: float = 0.5) -> list[int]:
    """Return the exponential moving average of the signal `name` in thousandths. It starts at the first value."""
    return to_thousandths(memory * get_bounded_previous(name, candidates, current) + (1 - memory) * current)
