"""Define the interface between the simulator and a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedledger.tables.rows import Rows, TaskSpec
from fl_core.model.tensors import ReadOnlyWeights
from fl_core.screening import Validation

TrainingResult = tuple[ReadOnlyWeights, dict[str, float]]  # new weights, and the metrics that the client signs
# The variance compares updates: it ignores the constant offset that an honest client with skewed targets learns.
# The mean squared error compares global models, in which an offset is an error.
type RegressionLoss = Literal["error_variance", "mean_squared_error"]


class Learner(Protocol):
    """Train and run a model. A learner has no trainable state: weights are passed in and returned."""

    def initial_weights(self, seed: int) -> ReadOnlyWeights:
        """Return the initial weights for `seed`."""

    def train(
        self, base: ReadOnlyWeights, clients: Sequence[Rows], seeds: Sequence[int], round_number: int = 1
    ) -> list[TrainingResult]:
        """Train each client from `base` with its own seed.

        Metrics are those of the trained weights on the client's own rows: "loss", and "accuracy" for classes.
        """

    def predict(self, weights: ReadOnlyWeights, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return logits (rows, classes), or for regression the standardized targets (rows, 1)."""

    def attachments(self) -> dict[str, bytes]:
        """Return what `predict` needs besides the weights, such as frozen parts. The checkpoint pins each by hash."""


@dataclass(frozen=True)
class UnsignedUpdate:
    """Hold a client's update before it is signed."""

    weights: ReadOnlyWeights
    samples: int
    metrics: Mapping[str, float]


def build_learner_validation(
    learner: Learner, rows: Rows | None, task_spec: TaskSpec, regression_loss: RegressionLoss = "error_variance"
) -> Validation | None:
    """Build a `Validation` that evaluates `learner` on `rows`. Return None if there are no rows."""
    if not rows:
        return None
    if task_spec.classes:
        return Validation(lambda weights: learner.predict(weights, rows.features), rows.labels, features=rows.features)

    def compute_loss(weights: ReadOnlyWeights) -> float:
        errors = learner.predict(weights, rows.features)[:, 0].astype(np.float64) - rows.labels
        return float(np.var(errors) if regression_loss == "error_variance" else np.square(errors).mean())

    return Validation(labels=rows.labels, loss=compute_loss, features=rows.features)
