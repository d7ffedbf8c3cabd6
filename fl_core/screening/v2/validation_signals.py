"""The signals `validation_harm` and `validation_weight`, computed from a round's stored validation outputs alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fl_core.screening.api import Candidate, ScreeningSettings, SignalColumns
from fl_core.screening.summary import BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import to_thousandths
from fl_core.screening.v2.directions import select_peers
from fl_core.screening.v2.parameters import NOVELTY_LIMIT, REWEIGHTING_PENALTY, TAIL_FRACTION
from fl_core.screening.v2.scoring import MAX_VALIDATION_WEIGHT, compute_prior_weight
from fl_core.screening.v2.statistics import EPSILON, MIN_PEERS, get_bounded_previous, update_average
from fl_core.screening.validation_outputs import ValidationOutputs

# The cap ends the effect of one bad round within two further rounds.
_HARM_RANGE = (-0.1, 2)
_GAIN_UNIT = 2.5  # in logits; it makes the default `erosion_limit` the boundary between honest clients and flippers
_MIN_PROBABILITY = 1e-3  # bounds one row's loss, so that a few mislabeled rows cannot dominate
_MIN_LOSS = 0.02  # relative to a loss near 0, any change would be large
_DESCENT_STEPS = 30
_OVERFIT_ROWS = 15
_INVERSION_RANGE = (0.68, 0.78)  # a change that points almost exactly against the labels counts double


def measure_validation_signals(
    candidates: Sequence[Candidate],
    other_signals: Sequence[Mapping[str, int]],
    stored: ValidationOutputs,
    settings: ScreeningSettings,
) -> SignalColumns:
    """Measure the validation signals. `other_signals` has each candidate's values of the other built-in signals."""
    peers = select_peers(candidates, [values["duplicate_of"] for values in other_signals])
    outputs = stored.outputs.astype(np.float64)
    if not stored.labels.size:
        excess = _compute_excess_losses(outputs[1:], peers)
        return {"validation_harm": update_average("validation_harm", candidates, np.clip(excess, *_HARM_RANGE))}
    gains = compute_wrong_class_gains(outputs[0], outputs[1:], stored.labels, peers) * (len(candidates) >= MIN_PEERS)
    samples = np.array([max(1, candidate.samples) for candidate in candidates], float)
    median_samples = np.median(samples[peers])
    # Training on novel inputs disturbs other rows, and more so once the site has lost weight. Only its first round
    # separates such a site from a label flipper, so a site that is excused then stays excused.
    novelty = np.array([values["input_novelty"] for values in other_signals])
    is_novel = novelty > np.where(2 * samples < median_samples, 2, 1) * NOVELTY_LIMIT  # few rows always look novel
    first_round_excess = gains - settings.erosion_limit / 1000 * 2 / 3
    gains[is_novel & (get_bounded_previous("validation_harm", candidates, first_round_excess) <= 0)] = 0
    inversions = [_compute_inversion(logits - outputs[0], stored.labels) for logits in outputs[1:]]
    gains *= np.interp(inversions, _INVERSION_RANGE, (1, 2))
    # A client overfits a few correct rows, which also disturbs others.
    gains *= np.minimum(1, (1 + _OVERFIT_ROWS / median_samples) / (1 + _OVERFIT_ROWS / samples))
    harms = update_average("validation_harm", candidates, np.clip(gains, *_HARM_RANGE))
    prior = [
        max(1, candidate.samples)
        * compute_prior_weight({**values, "validation_harm": harm, "validation_weight": 0}, settings)[0]
        for candidate, values, harm in zip(candidates, other_signals, harms, strict=True)
    ]
    carried = get_bounded_previous("validation_weight", candidates) / 2
    log_prior = np.log(np.array(prior, float)) + carried * math.log(2)
    doublings = carried + _minimize_loss(outputs[1:], stored.labels, log_prior) / math.log(2)
    return {
        "validation_harm": harms,
        "validation_weight": to_thousandths(np.clip(doublings, -MAX_VALIDATION_WEIGHT, MAX_VALIDATION_WEIGHT)),
    }


def compute_wrong_class_gains(
    base_logits: FloatArray, update_logits: FloatArray, labels: NDArray[np.int64], peers: BoolArray
) -> FloatArray:
    """Return how far each update moves its worst rows toward a wrong class, beyond the peer median.

    Logits have the shape (classes, rows). A client that holds mostly one class raises that class's logit on every row,
    but most on that class's own rows. Only wrong labels raise it more on another class's rows. Averaging the worst rows
    alone keeps an attack on one subgroup visible.
    """
    is_label = np.arange(len(base_logits))[:, None] == labels
    # A class without validation rows is compared with its mean over all rows.
    own_rows = is_label | ~is_label.any(axis=1, keepdims=True)
    own_row_weights = own_rows / own_rows.sum(axis=1, keepdims=True)
    tail_size = math.ceil(TAIL_FRACTION * len(labels))
    gains = np.empty(len(update_logits))
    movements = np.empty(len(update_logits))
    for index, logits in enumerate(update_logits):
        change = logits - base_logits
        change -= change.mean(axis=0)
        own_change = np.maximum(0, np.vecdot(change, own_row_weights))
        row_gains = (change - own_change[:, None]).max(axis=0, where=~is_label, initial=-np.inf)
        gains[index] = np.partition(row_gains, -tail_size)[-tail_size:].mean()
        movements[index] = math.sqrt(np.vdot(change, change) / change.size)
    return np.asarray((gains - np.median(gains[peers])) / (_GAIN_UNIT * (1 + np.median(movements[peers]))))


def _compute_inversion(change: FloatArray, labels: NDArray[np.int64]) -> float:
    """Return the negated cosine between a logit `change` and the one-hot labels, both centered."""
    change = change - change.mean(axis=0)
    change -= change.mean(axis=1, keepdims=True)
    row_counts = np.bincount(labels)
    label_energy = len(labels) - row_counts @ row_counts / len(labels)
    return float(
        -change[labels, np.arange(len(labels))].sum() / math.sqrt(np.vdot(change, change) * label_energy + EPSILON)
    )


def _compute_excess_losses(losses: FloatArray, peers: BoolArray) -> FloatArray:
    """Return each loss above the peer median. A plain loss cannot be corrected for skew, so the unit is large."""
    median = np.median(losses[peers])
    return np.asarray((losses - median) / (2 * abs(median) + 10 * np.median(np.abs(losses[peers] - median)) + EPSILON))


def _minimize_loss(update_logits: FloatArray, labels: NDArray[np.int64], log_prior: FloatArray) -> FloatArray:
    """Return the log factors on the prior weights that minimize the loss of the weighted mean of `update_logits`.

    The objective is the log of the loss plus a penalty on the Kullback-Leibler divergence from the prior. Mirror
    descent takes a fixed number of steps, so that an audit repeats it without depending on a solver's release.
    """
    class_count = update_logits.shape[1]
    flat_logits = update_logits.reshape(len(update_logits), -1)
    is_label = np.arange(class_count)[:, None] == labels
    log_prior = log_prior - np.logaddexp.reduce(log_prior)

    def evaluate(log_factors: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        log_factors = log_factors - np.logaddexp.reduce(log_prior + log_factors)
        weights = np.exp(log_prior + log_factors)
        logits = (weights @ flat_logits).reshape(class_count, -1)
        probabilities = np.exp(logits - logits.max(axis=0))
        probabilities /= probabilities.sum(axis=0)
        correct = (probabilities * is_label).sum(axis=0)
        loss = _MIN_LOSS - np.log(correct + _MIN_PROBABILITY).mean()
        residuals = (probabilities - is_label) * correct / (correct + _MIN_PROBABILITY)
        gradient = flat_logits @ residuals.reshape(-1) / (len(labels) * loss) + REWEIGHTING_PENALTY * log_factors
        return math.log(loss) + REWEIGHTING_PENALTY * float(weights @ log_factors), gradient, log_factors

    objective, gradient, log_factors = evaluate(np.zeros(len(log_prior)))
    step = 1 / REWEIGHTING_PENALTY
    for _ in range(_DESCENT_STEPS):
        trial = evaluate(log_factors - step * gradient)
        # A margin, so that rounding, which varies by machine, does not decide a step at the optimum.
        if trial[0] < objective - 1e-9:
            objective, gradient, log_factors = trial
            step = min(1 / REWEIGHTING_PENALTY, 1.5 * step)
        else:
            step /= 3
    return log_factors
