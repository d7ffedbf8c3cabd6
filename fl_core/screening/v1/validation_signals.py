"""Signals from each update's effect on the validation set, relative to the base model and to the peers.

A client that holds mostly one class shifts every logit toward it. That raises the plain validation loss without being
an attack, so the signals ignore a constant shift per class (skew correction). The margin is the true class's logit
minus another class's.

The stored signals, in thousandths. All but `relief` are moving averages:

- `harm`: excess loss. The increase in loss above the peer median, as a fraction of the label entropy. With a plain loss
  function it is the only signal, and has no skew correction.
- `loss_growth`: the excess loss relative to the base model's loss.
- `erosion`: margin drop. The margin lost beyond the peer median and the sampling error, relative to the median logit
  change.
- `margin_lost`: the margin below the peer median, relative to the base model's margin.
- `inversion`: the margin lost, relative to the update's own logit change.
- `setback`: the negative cosine between the logit change and the descent direction of the loss.
- `relief`: that cosine, not negated and without skew correction.
- `overclaim`: the reported accuracy minus the highest recall of any class.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_core.screening.api import Candidate, SignalColumns
from fl_core.screening.summary import Baseline, FloatArray
from fl_core.screening.user_code import iter_clipped_models
from fl_core.screening.v1.peer_statistics import compute_moving_average, compute_peer_mask, to_thousandths
from fl_core.screening.validation import Validation
from ledger.records.metrics import MILLION

DIVISION_EPSILON = 1e-9
_MIN_PROBABILITY = 1e-3  # bounds one row's loss, so that a few outlier rows cannot dominate
_BIAS_STEPS = 8
_MIN_BASE_LOSS = 0.02  # relative to a base loss near 0, any change would be large

_log = logging.getLogger("fedledger")


class LogitMetrics(NamedTuple):
    """Hold the metrics of one update as scalars, or of all updates as arrays."""

    loss: Any  # the increase after refitting the output bias, as a fraction of the label entropy
    margin: Any  # the mean increase of the true class's logit over another class's
    margin_error: Any  # its sampling error, which is large on a small validation set
    movement: Any  # the RMS logit change, discounted for many classes: all move, but only one is the true class
    descent: Any  # the cosine between the logit change and the base model's residuals
    plain_descent: Any  # the same, without skew correction
    best_recall: Any  # the highest recall of any class, which bounds the accuracy on any class distribution


class LogitComparator:
    """Compare a classifier's logits with the base model's. Internal arrays have shape (classes in `labels`, rows)."""

    def __init__(self, labels: NDArray[np.intp], base_logits: FloatArray) -> None:
        self._labels = labels
        self._classes = np.unique(labels)
        self._one_hot = (self._classes[:, None] == labels).astype(float)
        self._prior = self._one_hot.mean(axis=1)
        self._label_entropy = float(-self._prior @ np.log(self._prior))
        self._contrast = (self._one_hot - self._prior[:, None]) / (1 - self._prior @ self._prior)
        self._raw_base, self._base = self._center_logits(base_logits)
        self._bias = np.log(self._prior)
        probabilities, self._bias = self._refit_bias(self._base, 3 * _BIAS_STEPS)
        self.base_loss = self._compute_loss(probabilities)
        self._residuals = self._one_hot - probabilities
        odds = np.exp(self._raw_base - self._raw_base.max(axis=0))
        self._raw_residuals = self._one_hot - odds / odds.sum(axis=0)
        margin = abs(float(np.vdot(self._base, self._contrast))) / len(labels)
        class_count = len(self._classes)
        self.margin_scale = (1 + margin) / float(np.log2(class_count))
        """Approximately the base model's margin. It is lower with many classes, because flipped labels affect only
        some.
        """

    def compute_metrics(self, logits: FloatArray) -> LogitMetrics:
        """Compute the metrics of `logits`, of shape (rows, classes)."""
        raw, centered = self._center_logits(logits)
        change = centered - self._base
        row_count = len(logits)
        margin_gains = (change * self._contrast).sum(axis=0)
        is_correct = logits.argmax(axis=1) == self._labels
        return LogitMetrics(
            loss=self._compute_loss(self._refit_bias(centered, _BIAS_STEPS)[0]) - self.base_loss,
            margin=margin_gains.mean(),
            margin_error=margin_gains.std() / row_count**0.5,
            movement=(np.vdot(change, change) / row_count) ** 0.5 / (len(change) / 2) ** 0.25,
            descent=_compute_cosine(change, self._residuals),
            plain_descent=_compute_cosine(raw - self._raw_base, self._raw_residuals),
            best_recall=(self._one_hot @ is_correct / self._prior).max() / row_count,
        )

    def _center_logits(self, logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the logits minus each row's mean, which changes no prediction, and those minus each class's mean."""
        raw = logits.T[self._classes]
        raw -= raw.mean(axis=0)
        return raw, raw - raw.mean(axis=1, keepdims=True)

    def _refit_bias(self, logits: FloatArray, steps: int) -> tuple[FloatArray, FloatArray]:
        """Return the probabilities and the bias after `steps` damped Newton steps toward the class frequencies."""
        odds = np.exp(logits - logits.max(axis=0))
        bias = self._bias
        row_count = logits.shape[1]
        squares = np.square(odds)
        for _ in range(steps):
            factors = np.exp(bias)
            inverse = 1 / (factors @ odds)
            frequencies = factors * (odds @ inverse) / row_count
            curvature = frequencies - factors**2 * (squares @ inverse**2) / row_count + _MIN_PROBABILITY
            bias = bias + np.minimum(1.5, np.maximum(-1.5, 0.5 * (self._prior - frequencies) / curvature))
        odds *= np.exp(bias)[:, None]
        return odds / odds.sum(axis=0), bias

    def _compute_loss(self, probabilities: FloatArray) -> float:
        return (
            float(-np.log((probabilities * self._one_hot).sum(axis=0) + _MIN_PROBABILITY).mean()) / self._label_entropy
        )


def _compute_cosine(first: FloatArray, second: FloatArray) -> float:
    return float(np.vdot(first, second) / ((np.vdot(first, first) * np.vdot(second, second)) ** 0.5 + DIVISION_EPSILON))


def measure_validation_signals(
    baseline: Baseline, candidates: Sequence[Candidate], clips: Sequence[int], validation: Validation
) -> SignalColumns:
    """Measure the validation signals on each update as it would be aggregated: scaled by its factor in `clips`."""
    models = iter_clipped_models(baseline, baseline.weights, candidates, clips)
    if validation.labels is None:
        return _measure_plain_loss(candidates, np.array([validation.loss(model) for model in models]))
    if (class_count := len(np.unique(validation.labels))) < 2:
        # On single-class rows, every honest client of another class would have a high excess loss.
        _log.warning("The validation rows are all of one class, so screening leaves them out. Add the other classes.")
        return {}
    comparator = LogitComparator(validation.labels, validation.compute_logits(baseline.weights))
    metric_rows = np.array([comparator.compute_metrics(validation.compute_logits(model)) for model in models])
    metrics = LogitMetrics(*metric_rows.T)
    median = LogitMetrics(*np.median(metric_rows[compute_peer_mask(candidates)], axis=0))
    reported_accuracy = np.array([candidate.metrics.get("accuracy", 0) for candidate in candidates]) / MILLION
    margin_drop = min(0, median.margin) - metrics.margin - metrics.margin_error
    excess_loss = metrics.loss - max(0, median.loss)
    class_factor = (class_count / 2) ** (1 / 3)  # flipped labels affect only some of many classes
    return {
        "harm": compute_moving_average("harm", candidates, excess_loss, -0.1, 3),
        "loss_growth": compute_moving_average(
            "loss_growth", candidates, excess_loss / (comparator.base_loss + _MIN_BASE_LOSS), -0.1, 2
        ),
        "erosion": compute_moving_average(
            "erosion", candidates, margin_drop / (median.movement + DIVISION_EPSILON), -0.3, 2.5
        ),
        "margin_lost": compute_moving_average(
            "margin_lost", candidates, (median.margin - metrics.margin) / comparator.margin_scale, -0.1, 1
        ),
        "inversion": compute_moving_average(
            "inversion", candidates, -metrics.margin / (metrics.movement + DIVISION_EPSILON) * class_factor, -0.1, 1.5
        ),
        "setback": compute_moving_average("setback", candidates, -metrics.descent, -1, 1),
        "relief": to_thousandths(metrics.plain_descent),
        "overclaim": compute_moving_average("overclaim", candidates, reported_accuracy - metrics.best_recall, 0, 1),
    }


def _measure_plain_loss(candidates: Sequence[Candidate], losses: FloatArray) -> SignalColumns:
    """Measure `harm` from plain losses. They cannot be corrected for skew, so they are divided by a large scale."""
    peer_losses = losses[compute_peer_mask(candidates)]
    median = np.median(peer_losses)
    scale = 2 * abs(median) + 10 * np.median(np.abs(peer_losses - median)) + DIVISION_EPSILON
    return {"harm": compute_moving_average("harm", candidates, (losses - median) / scale, -0.1, 3)}
