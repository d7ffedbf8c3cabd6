"""Label-flip detection: find the clients whose updates move labeled rows toward wrong classes, round after round.

Loss attribution can miss them: it corrects for label skew, and flipped labels resemble a skewed class distribution.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_core.screening.summary import FloatArray
from fl_core.screening.v2.statistics import EPSILON, MIN_PEERS
from fl_core.screening.v2.validation_signals import compute_wrong_class_gains

_MIN_CLASS_ROW_COUNT = 5  # the logits of a rarer class are too noisy to compare
_MAX_ROW_COUNT = 2000
_WINDOW_UPDATE_COUNT = 3
# Both must hold. Label skew alone can raise the inversion, and a rare class or shifted features the gain.
_MIN_GAIN = 0.3
_MIN_INVERSION = 0.28


class FlipSignals(NamedTuple):
    """Hold one update's signals.

    `gain` is how far it moves its worst rows toward a wrong class, beyond the peer median. `inversion` is the negated
    correlation between its change to the logits and the one-hot labels.
    """

    gain: float
    inversion: float


class FlipMeter:
    """Measure updates on a bounded sample of the rows with `labels`, among the classes that have enough rows."""

    def __init__(self, labels: NDArray[np.intp]) -> None:
        rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:_MAX_ROW_COUNT])
        classes, counts = np.unique(labels[rows], return_counts=True)
        self._classes = classes[counts >= _MIN_CLASS_ROW_COUNT]
        self._rows = rows[np.isin(labels[rows], self._classes)]
        self._labels = np.searchsorted(self._classes, labels[self._rows])

    def select_logits(self, logits: FloatArray) -> FloatArray:
        """Reduce `logits` of shape (rows, classes) to the sample, with the shape (classes, rows)."""
        return logits[np.ix_(self._rows, self._classes)].T

    def measure_updates(self, base_logits: FloatArray, update_logits: Sequence[FloatArray]) -> list[FlipSignals]:
        """Return each update's signals from its selected logits, or none without 2 classes and enough peers."""
        if len(self._classes) < 2 or len(update_logits) < MIN_PEERS:
            return []
        peers = np.ones(len(update_logits), bool)
        gains = compute_wrong_class_gains(base_logits, np.stack(update_logits), self._labels, peers)
        one_hot = _center_matrix(np.equal.outer(np.arange(len(self._classes)), self._labels).astype(float))
        signals = []
        for gain, logits in zip(gains, update_logits, strict=True):
            change = _center_matrix(logits - base_logits)
            correlation = np.vdot(change, one_hot) / (np.linalg.norm(change) * np.linalg.norm(one_hot) + EPSILON)
            signals.append(FlipSignals(float(gain), -float(correlation)))
        return signals


def find_label_flippers(updates: Iterable[tuple[int, int, FlipSignals]]) -> dict[int, int]:
    """Return the first bad round of each label flipper. `updates` yields (round, client, signals) in round order."""
    histories: dict[int, list[tuple[int, FlipSignals]]] = defaultdict(list)
    for number, client, signals in updates:
        histories[client].append((number, signals))
    first_rounds = {client: _find_first_flip(history) for client, history in histories.items()}
    return {client: number for client, number in first_rounds.items() if number is not None}


def _find_first_flip(history: Sequence[tuple[int, FlipSignals]]) -> int | None:
    """Return the round that begins the run of raised gains in the first window whose means exceed both thresholds."""
    window: deque[FlipSignals] = deque(maxlen=_WINDOW_UPDATE_COUNT)
    for end, (_, signals) in enumerate(history):
        window.append(signals)
        if len(window) == _WINDOW_UPDATE_COUNT and (np.mean(window, axis=0) >= (_MIN_GAIN, _MIN_INVERSION)).all():
            first = end - int(np.argmax([item.gain for item in reversed(window)]))
            while first and history[first - 1][1].gain > _MIN_GAIN / 3:
                first -= 1
            return history[first][0]
    return None


def _center_matrix(matrix: FloatArray) -> FloatArray:
    """Subtract the row and column means, which removes a change of the output bias."""
    centered = matrix - matrix.mean(axis=0)
    return np.asarray(centered - centered.mean(axis=1, keepdims=True))
