"""The similarity of each update of a round to the suspects' updates, in the weights that only the suspects change.

An attacker with few rows of the target class barely changes the model's predictions. But it trains on the same trigger,
so its update has the same pattern in the weights that respond to the trigger.
"""

from collections.abc import Iterator

import numpy as np

from fl_core.aggregation.optimizers import is_parameter
from fl_core.forensics.stored_round import StoredRound
from fl_core.model.finite_view import FiniteView
from fl_core.screening.summary import BoolArray, FloatArray

_EPSILON = 1e-30


def compute_suspect_similarity(round_: StoredRound, suspects: BoolArray) -> FloatArray:
    """Return each whitelisted client's similarity to the `suspects`, in enrollment order.

    Updates are read twice, so that only one is in memory at a time.
    """
    suspect_mask = suspects[[entry.client for entry, decision in round_.decided_entries if decision.weight]]
    if suspect_mask.all() or not suspect_mask.any():
        return np.zeros(len(suspect_mask))
    mean_difference = np.zeros(1)
    mean_square = np.zeros(1)
    for is_suspect, direction in zip(suspect_mask, _iter_directions(round_), strict=True):
        if is_suspect:
            mean_difference = mean_difference + direction / suspect_mask.sum()
        else:
            mean_difference = mean_difference - direction / (~suspect_mask).sum()
            mean_square = mean_square + np.square(direction) / (~suspect_mask).sum()
    mean_square += mean_square.mean() / 100 + _EPSILON
    # Weighting by the squared difference again selects the most distinctive weights, and not the suspects' label skew.
    distinctiveness = np.square(mean_difference) / mean_square
    pattern = mean_difference * distinctiveness / mean_square / (np.sqrt((distinctiveness**3).sum()) + _EPSILON)
    return np.array([direction @ pattern for direction in _iter_directions(round_)])


def _iter_directions(round_: StoredRound) -> Iterator[FloatArray]:
    base = round_.read_comparable_base()
    view = FiniteView(base.weights)
    base_weights = view.project(base.weights)
    names = [name for name, tensor in base_weights.items() if is_parameter(name, tensor)]
    for contribution in round_.build_whitelist(base).values():
        weights = view.project(contribution.load())
        with np.errstate(all="ignore"):
            steps = [np.subtract(weights[name], base_weights[name], dtype=float).reshape(-1) for name in names]
            step = np.concatenate([np.zeros(1), *steps])  # a model of integers has no parameters
            direction = np.nan_to_num(step / np.linalg.norm(step), posinf=0, neginf=0)
        yield direction
