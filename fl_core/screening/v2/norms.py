"""The signals `norm_ratio` and `reference_norm`. Both are continuous in the norms, whose last bits vary by machine."""

from collections.abc import Sequence

import numpy as np

from fl_core.screening.api import Candidate, ScreeningSettings, SignalColumns
from fl_core.screening.summary import BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import get_previous_values, to_thousandths
from fl_core.screening.v2.statistics import EPSILON, MIN_PEERS

MAX_NORM_RATIO = 1_000_000
"""The cap on `norm_ratio`, which keeps its rounding error within the audit's tolerance."""
_MAX_LOG_NORM = 300
_MAX_SLOPE_PEERS = 128
# Normalization statistics differ between honest sites far more than trained parameters do.
_STATISTICS_WEIGHT = 0.1


def compute_norms(candidates: Sequence[Candidate], peers: BoolArray) -> FloatArray:
    """Return each update's norm, with the peers' median statistics scaled to a tenth of their median parameters."""
    parameters = np.array([candidate.summary.parameter_norm for candidate in candidates])
    statistics = np.array([candidate.summary.statistics_norm for candidate in candidates])
    median_parameters = np.median(parameters[peers])
    median_statistics = np.median(statistics[peers])
    scale = _STATISTICS_WEIGHT * median_parameters / median_statistics if median_parameters * median_statistics else 1
    return np.asarray(np.hypot(parameters, scale * statistics) + EPSILON)


def compute_size_factors(candidates: Sequence[Candidate], norms: FloatArray, peers: BoolArray) -> FloatArray:
    """Return the factor by which each client's sample count explains a norm above the median.

    More samples mean more steps. The exponent is the Theil-Sen slope of log norm on log samples, between 1/2 for a
    random walk and 1 for a straight path.
    """
    samples = np.array([max(1, candidate.samples) for candidate in candidates], float)
    rows = np.flatnonzero(peers)[:: -(-int(peers.sum()) // _MAX_SLOPE_PEERS)]
    sample_differences = np.subtract.outer(np.log(samples[rows]), np.log(samples[rows]))
    norm_differences = np.subtract.outer(np.log(norms[rows]), np.log(norms[rows]))
    exponent = 0.5
    if (pairs := sample_differences > 0).any():
        # Integer weights, so that ties in the weighted median resolve identically on every machine.
        weights = np.ceil(1000 * sample_differences[pairs] ** 2)
        slopes = norm_differences[pairs] / sample_differences[pairs]
        exponent = float(np.clip(np.quantile(slopes, 0.5, weights=weights, method="inverted_cdf"), 0.5, 1))
    return np.asarray(np.maximum(1, samples / np.median(samples[peers])) ** exponent)


def measure_norms(
    candidates: Sequence[Candidate],
    norms: FloatArray,
    peers: BoolArray,
    is_white: BoolArray,
    settings: ScreeningSettings,
) -> SignalColumns:
    """Measure `norm_ratio` and `reference_norm` from `norms`, which are corrected for the sample counts.

    The reference is the peer median. A client with hard rows keeps sending large updates after its peers have
    converged, so its reference falls no faster than its own norm does, unless its update `is_white` noise.
    """
    previous_references = np.exp(np.minimum(get_previous_values("reference_norm", candidates, -np.inf), _MAX_LOG_NORM))
    previous_ratios = np.maximum(0, get_previous_values("norm_ratio", candidates))
    median = np.median(norms[peers])
    if len(candidates) < MIN_PEERS and previous_references.max() > 2 * EPSILON:
        # One of two updates can set the median, so these clients' previous clipped norms bound it.
        median = min(median, (previous_references * np.clip(previous_ratios, 1, settings.clip / 1000)).max())
    references = np.maximum(median, previous_references * np.minimum(1, previous_ratios) * ~is_white)
    return {
        "norm_ratio": to_thousandths(np.minimum(norms / references, MAX_NORM_RATIO / 1000)),
        "reference_norm": to_thousandths(np.log(references)),
    }
