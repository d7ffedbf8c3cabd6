"""The first-order effect of each update of a round on a model's loss, and the part that label skew explains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_core.aggregation.optimizers import is_parameter
from fl_core.forensics.label_flips import FlipMeter, FlipSignals
from fl_core.forensics.stored_round import StoredRound
from fl_core.model.tensors import Weights, is_float
from fl_core.screening import Validation
from fl_core.screening.summary import FloatArray
from fl_core.screening.validation import compute_log_softmax
from ledger.errors import FedLedgerError
from ledger.records.parts import UNCLIPPED_SCALE


class RoundInfluence(NamedTuple):
    """Hold one round's measurements, with one array element per client.

    A projection is a model's logits projected on the loss gradient. `influence` and `spread` are the mean and the
    standard deviation, over the rows, of an update's change to it. `skew` is the change that label skew predicts.
    `flips` is empty if the rows cannot reveal flipped labels.
    """

    round: int
    base_projection: float
    clients: np.ndarray
    shares: FloatArray
    influence: FloatArray
    spread: FloatArray
    skew: FloatArray
    flips: Sequence[FlipSignals] = ()


class _ModelEvaluation(NamedTuple):
    projections: FloatArray
    skew: float
    flip_logits: FloatArray


class InfluenceEstimator:
    """Project models on the gradient of the `suspect` model's loss on `rows`. `reference` holds clean rows."""

    def __init__(self, suspect: Weights, rows: Validation, reference: Validation | None) -> None:
        if not isinstance(rows, Validation) or not isinstance(reference, Validation | None):
            raise FedLedgerError("Give the rows as Validation(predict, labels), or as Validation(loss=function).")
        if reference and (rows.labels is None or reference.labels is None):
            raise FedLedgerError("Reference rows help only with a classifier's logits. Leave them out.")
        self._rows = rows
        self._labels = rows.labels
        self._reference = reference
        self._tensor_names = list(suspect)
        if self._labels is not None:
            self._gradient = np.exp(compute_log_softmax(rows.compute_logits(suspect)))
            self._gradient[np.arange(len(self._labels)), self._labels] -= 1
            # Label skew appears in the output bias: the model's last vector with one value per logit.
            class_count = self._gradient.shape[1]
            shapes = [(class_count,), (1,)] if class_count == 2 else [(class_count,)]
            self._bias_names = [
                name for name, tensor in suspect.items() if is_float(tensor) and tensor.shape in shapes
            ][-1:]
        flip_labels = (reference or rows).labels
        self._flip_meter = FlipMeter(np.zeros(0, np.intp) if flip_labels is None else flip_labels)
        self.suspect_projection = float(self._evaluate_model(suspect).projections.mean())

    def measure_round(self, round_: StoredRound) -> RoundInfluence:
        """Measure the influence of each whitelisted update of `round_`."""
        base = round_.read_comparable_base()
        whitelist = round_.build_whitelist(base)
        base_weights = self._reorder_tensors(base.weights)
        before = self._evaluate_model(base_weights)
        # Use the base model's BatchNorm statistics: an attacker's own absorb its trigger, and would mask its influence.
        statistics = {
            name: tensor for name, tensor in base_weights.items() if is_float(tensor) and not is_parameter(name, tensor)
        }
        measurements = []
        flip_logits = []
        for contribution in whitelist.values():
            after = self._evaluate_model(self._reorder_tensors(contribution.load() | statistics))
            change = after.projections - before.projections
            measurements.append([change.mean(), change.std(), after.skew - before.skew])
            flip_logits.append(after.flip_logits)
        total_weight = sum(contribution.weight for contribution in whitelist.values())
        shares = np.array([c.weight / total_weight * c.scale / UNCLIPPED_SCALE for c in whitelist.values()])
        influence, spread, skew = np.array(measurements).T
        flips = self._flip_meter.measure_updates(before.flip_logits, flip_logits)
        base_projection = float(before.projections.mean())
        return RoundInfluence(
            round_.number, base_projection, np.array(list(whitelist)), shares, influence, spread, skew, flips
        )

    def _reorder_tensors(self, weights: Weights) -> Weights:
        """Restore the model's tensor order: stored tensors are sorted by name, and user code may use positions."""
        return {name: weights[name] for name in self._tensor_names}

    def _evaluate_model(self, weights: Weights) -> _ModelEvaluation:
        """Predict once for each set of rows. The skew is the projection on the reference rows or the output bias."""
        if self._labels is None:
            return _ModelEvaluation(np.array([self._rows.loss(weights)]), 0, np.zeros(0))
        logits = self._rows.compute_logits(weights)
        projections = (logits * self._gradient).sum(axis=1)
        mean_gradient = self._gradient.mean(axis=0)
        if self._reference:
            logits = self._reference.compute_logits(weights)
            skew = float(logits.mean(axis=0) @ mean_gradient)
        else:
            skew = sum(
                float(weights[name].astype(float) @ mean_gradient[-weights[name].size :]) for name in self._bias_names
            )
        return _ModelEvaluation(projections, skew, self._flip_meter.select_logits(logits))
