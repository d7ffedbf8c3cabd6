"""The coordinator's validation set, which is accessed only through the user's prediction or loss function."""

import copy
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model.tensors import ReadOnlyWeights
from fl_core.screening.summary import FloatArray
from ledger.errors import FedLedgerError
from ledger.records.metrics import MILLION

MAX_LOSS = 1e12
"""Replaces any greater loss, and NaN. In millionths it fits in 63 bits."""


class Validation:
    """Define a validation set: `Validation(predict, labels)` for a classifier, else `Validation(loss=f)`.

    `predict(weights)` returns logits of shape (rows, classes), or one logit per row for two classes. `loss(weights)`
    returns a number, lower for a better model. Both may return NumPy or torch values. Pass the rows as `features` to
    include them in `digest`.
    """

    def __init__(
        self,
        predict: Callable[[ReadOnlyWeights], Any] | None = None,
        labels: Any = None,
        *,
        loss: Callable[[ReadOnlyWeights], Any] | None = None,
        features: Any = None,
    ) -> None:
        function = predict or loss
        if not callable(function) or (predict and loss) or (predict and labels is None):
            raise FedLedgerError("Give Validation(predict, labels) for a classifier, or Validation(loss=function).")
        self._function = function
        self.labels = _to_class_indices(labels) if predict else None
        """The class indices, or None with a plain loss function."""
        self.digest = _compute_digest(self.labels if predict else labels, features)

    def map_weights(self, convert: Callable[[ReadOnlyWeights], ReadOnlyWeights]) -> Validation:
        """Return a copy that applies `convert` to each model before it evaluates it."""
        mapped = copy.copy(self)
        mapped._function = lambda weights: self._function(convert(weights))
        return mapped

    def compute_logits(self, weights: ReadOnlyWeights) -> FloatArray:
        """Return logits of shape (rows, classes). A non-finite row becomes a confident misclassification."""
        if self.labels is None:
            raise FedLedgerError(
                "This Validation has only a loss function. For logits, use Validation(predict, labels)."
            )
        logits = _to_float_array(self._function(weights))
        row_count = len(self.labels)
        class_count = int(self.labels.max()) + 1
        shape = logits.shape
        if shape in ((row_count,), (row_count, 1)):
            logits = np.column_stack([np.zeros(row_count), logits])
        if logits.ndim != 2 or len(logits) != row_count or logits.shape[1] < class_count:
            raise FedLedgerError(
                f"predict returned shape {shape}, but the labels have {row_count} rows and {class_count} classes. "
                "Return logits of shape (rows, classes)."
            )
        non_finite_rows = np.flatnonzero(~np.isfinite(logits.max(axis=1)))
        logits[non_finite_rows] = 0
        logits[non_finite_rows, self.labels[non_finite_rows]] = -MILLION
        return np.clip(logits, -MILLION, MILLION)

    def loss(self, weights: ReadOnlyWeights) -> float:
        """Return the mean cross-entropy, or the value of the plain loss function."""
        if self.labels is not None:
            return float(compute_row_losses(self.compute_logits(weights), self.labels).mean())
        losses = _to_float_array(self._function(weights))
        loss = float(losses.mean()) if losses.size else np.nan
        return loss if abs(loss) < MAX_LOSS else MAX_LOSS

    def quality(self, weights: ReadOnlyWeights) -> dict[str, int]:
        """Return the loss and, for a classifier, the accuracy, in millionths."""
        if self.labels is None:
            return {"loss": round(self.loss(weights) * MILLION)}
        logits = self.compute_logits(weights)
        return {
            "loss": round(float(compute_row_losses(logits, self.labels).mean()) * MILLION),
            "accuracy": round(float(np.mean(logits.argmax(axis=1) == self.labels)) * MILLION),
        }


def compute_log_softmax(logits: FloatArray) -> FloatArray:
    """Return the log-softmax of each row of `logits`."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def compute_row_losses(logits: FloatArray, labels: NDArray[np.intp]) -> FloatArray:
    """Return the cross-entropy of each row of `logits`."""
    return -compute_log_softmax(logits)[np.arange(len(labels)), labels]


def _to_float_array(values: Any) -> FloatArray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FedLedgerError(f"Validation needs arrays of numbers ({error}). Encode labels as 0, 1, 2...") from error


def _to_class_indices(labels: Any) -> NDArray[np.intp]:
    numbers = _to_float_array(labels)
    if numbers.shape[1:] == (1,):
        numbers = numbers[:, 0]
    if numbers.ndim != 1 or not numbers.size or not np.all((numbers >= 0) & (numbers < 2**31) & (numbers % 1 == 0)):
        raise FedLedgerError(
            "Validation labels must be one class number (0, 1, 2...) for each of at least one row. "
            "For regression, give Validation(loss=function)."
        )
    return numbers.astype(np.intp)


def _compute_digest(*parts: Any) -> bytes:
    digest = hashlib.sha256(b"fedledger validation 1")
    for part in parts:
        array = _to_float_array([] if part is None else part)
        digest.update(repr(array.shape).encode() + array.astype("<f8").tobytes())
    return digest.digest()
