"""The outputs of the base model and of each update on the validation set, which a round stores as evidence."""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_core.model import tensors
from fl_core.model.tensors import ReadOnlyWeights
from fl_core.screening.validation import Validation
from ledger.errors import DecodeError

# A larger validation set is subsampled, to bound the evidence and the memory per update.
_MAX_ROWS = 4096
_MAX_LOGITS = 1 << 18
_MAX_ROUND_LOGITS = 1 << 25
# Another machine's kernels give slightly different outputs. The tolerance is relative to a row's largest output.
_RELATIVE_TOLERANCE = 0.02

_log = logging.getLogger("fedledger")


class ValidationOutputs(NamedTuple):
    """Hold one entry of `outputs` for the base model, and then one per screened update.

    For a classifier an entry is logits of shape (classes, rows). For a loss function it is the loss, and `labels` is
    empty.
    """

    outputs: NDArray[np.float32]
    labels: NDArray[np.int64]

    def __bytes__(self) -> bytes:
        return tensors.encode(self._asdict())

    def find_mismatches(self, other: ValidationOutputs) -> list[int]:
        """Return the indices of the entries of `outputs` that differ from `other`'s by more than rounding."""
        if self.outputs.shape != other.outputs.shape or not np.array_equal(self.labels, other.labels):
            return list(range(len(self.outputs)))
        return [
            index
            for index, (stored, measured) in enumerate(zip(self.outputs, other.outputs, strict=True))
            if (np.abs(stored - measured) > _compute_row_tolerances(measured)).any()
        ]


def _compute_row_tolerances(outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    magnitudes = np.abs(np.atleast_1d(outputs))
    return np.asarray(_RELATIVE_TOLERANCE * np.maximum(magnitudes.max(axis=0), np.median(magnitudes)))


def evaluate_models(
    validation: Validation, models: Iterable[ReadOnlyWeights], model_count: int
) -> ValidationOutputs | None:
    """Evaluate `models`, of which the first is the base model. Return None if the labels have only one class."""
    if validation.labels is None:
        losses = [validation.loss(model) for model in models]
        return ValidationOutputs(np.array(losses, np.float32), np.zeros(0, np.int64))
    if len(np.unique(validation.labels)) < 2:
        # On single-class rows, every honest client of another class would appear harmful.
        _log.warning("The validation rows are all of one class, so screening leaves them out. Add the other classes.")
        return None
    max_logits = min(_MAX_LOGITS, _MAX_ROUND_LOGITS // model_count)
    outputs = []
    for model in models:
        logits = validation.compute_logits(model)
        row_step = math.ceil(len(logits) / max(1, min(_MAX_ROWS, max_logits // logits.shape[1])))
        # Ordering by label first makes the subsample stratified.
        rows = np.argsort(validation.labels, kind="stable")[::row_step]
        outputs.append(logits[rows].T.astype(np.float32, order="C"))
    return ValidationOutputs(np.stack(outputs), validation.labels[rows].astype(np.int64))


def decode_validation_outputs(data: bytes, update_count: int) -> ValidationOutputs:
    """Decode the outputs of a round with `update_count` screened updates. Raises `DecodeError` if malformed."""
    stored = tensors.decode(data)
    if stored.keys() != set(ValidationOutputs._fields):
        raise DecodeError("The stored validation logits must have the tensors 'outputs' and 'labels'.")
    outputs = stored["outputs"]
    labels = stored["labels"]
    is_valid = (
        (outputs.dtype.name, labels.dtype.name, labels.ndim) == ("float32", "int64", 1)
        and outputs.shape[:1] == (update_count + 1,)
        and outputs.ndim == (3 if labels.size else 1)
        and np.isfinite(outputs).all()
    )
    if is_valid and labels.size:
        class_count, row_count = outputs.shape[1:]
        is_valid = row_count == labels.size and class_count > 1 and 0 <= labels.min() <= labels.max() < class_count
    if not is_valid:
        raise DecodeError(f"The stored validation logits are not finite outputs for {update_count} updates.")
    return ValidationOutputs(outputs, labels)
