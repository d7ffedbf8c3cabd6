"""Comparison of a recovered model with the head on a validation set."""

from dataclasses import dataclass
from typing import Literal

from fl_core.model.tensors import ReadOnlyWeights
from fl_core.screening import Validation
from ledger.records.metrics import MILLION

DEFAULT_MAX_DROP = 2.0
# The relative change from a loss of 0 would be infinite.
_MIN_LOSS = 1e-12


@dataclass(frozen=True)
class QualityComparison:
    """The `metric` of the head and of a candidate: accuracy as a fraction, or the loss if there are no classes.

    `drop` is how much worse the candidate is: in percentage points of accuracy, or in percent of the head's loss.
    """

    metric: Literal["accuracy", "loss"]
    head: float
    candidate: float
    drop: float

    def format_value(self, value: float) -> str:
        """Format `value` in the unit of `metric`."""
        return f"{value:.1%}" if self.metric == "accuracy" else f"{value:.4g}"

    def format_summary(self) -> str:
        """Return both values as one phrase."""
        candidate, head = map(self.format_value, (self.candidate, self.head))
        return f"validation {self.metric} {candidate}, against the head's {head}"


def compare_quality(validation: Validation, head: ReadOnlyWeights, candidate: ReadOnlyWeights) -> QualityComparison:
    """Evaluate `head` and `candidate` on `validation`."""
    if validation.labels is not None:
        head_accuracy, accuracy = (validation.quality(weights)["accuracy"] for weights in (head, candidate))
        drop = 100 * (head_accuracy - accuracy) / MILLION
        return QualityComparison("accuracy", head_accuracy / MILLION, accuracy / MILLION, drop)
    head_loss, loss = map(validation.loss, (head, candidate))
    return QualityComparison("loss", head_loss, loss, 100 * (loss - head_loss) / max(abs(head_loss), _MIN_LOSS))
