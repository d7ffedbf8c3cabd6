"""Score rows, compare each score with its device's adaptive threshold, and recommend a response."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedledger.detectors.alerts import Alert
from fedledger.detectors.responses.responders import (
    RESPONSES,
    Responder,
    ResponseState,
    ScoreStream,
    ThresholdResponder,
)
from fedledger.tables import splitting
from fedledger.tables.dataset import get_row_file_names
from fedledger.tables.encoding import normalize_label
from fedledger.tables.preprocessing import Preprocessing
from fedledger.tables.table import Table
from ledger.errors import FedLedgerError

type Features = NDArray[np.float32]

_NORMAL_CLASS_NAMES = {"0", "false", "no", "normal", "benign", "stable", "ok", "healthy"}
_TIME_COLUMN_NAMES = ("time", "timestamp", "datetime", "date", "ts")
_SMOOTHING_FACTOR = 0.01  # the newest score's weight in the moving average, which spans about 100 scores
_THRESHOLD_SIGMAS = 3.0
_COOLDOWN_ROWS = 20  # scores that fall below the floor during an attack must not count as normal


@dataclass
class AdaptiveThreshold:
    """Track a threshold three standard deviations above a device's mean normal score, clamped to [floor, ceiling].

    This suppresses marginal alerts from a noisy device. Scores above `floor`, and scores shortly after an alert, do not
    update the statistics, so a sustained attack cannot raise the threshold. Scores above `ceiling` always alert.
    """

    floor: float = 0.5
    ceiling: float = 0.9
    mean: float = 0.0
    variance: float = 0.0
    rows_to_skip: int = 0

    @property
    def value(self) -> float:
        """Return the current threshold."""
        return max(self.floor, min(self.ceiling, self.mean + _THRESHOLD_SIGMAS * sqrt(self.variance)))

    def update(self, score: float) -> None:
        """Update the moving mean and variance with `score`, if it counts as normal."""
        if score > self.value:
            self.rows_to_skip = _COOLDOWN_ROWS
        elif self.rows_to_skip:
            self.rows_to_skip -= 1
        elif score <= self.floor:
            deviation = score - self.mean
            self.mean += _SMOOTHING_FACTOR * deviation
            self.variance = (1 - _SMOOTHING_FACTOR) * (self.variance + _SMOOTHING_FACTOR * deviation**2)


class ScoringModel(Protocol):
    """Score rows with a checkpoint's model. `fedledger.models.inference.load_model` returns an implementation."""

    @property
    def preprocessing(self) -> Preprocessing:
        """Return the encoder and window settings."""

    @property
    def learner(self) -> Any:
        """Return the learner that runs the weights."""

    @property
    def weights(self) -> Mapping[str, NDArray[Any]]:
        """Return the checkpoint's weights."""

    def predict(self, table: Table, device_column: str | None = None) -> tuple[NDArray[np.intp], Features]:
        """Return the scored row indices and their logits."""


class Detection(NamedTuple):
    """Hold the result for one row."""

    score: float  # 1 minus the probability of the normal class
    threshold: float
    suspected: str  # the most probable class other than normal
    response: str

    @property
    def alert(self) -> bool:
        """Return whether the score exceeds the threshold."""
        return self.score > self.threshold


class ScanResult(NamedTuple):
    """Hold the result of `Detector.scan`."""

    scored: int  # with a window, each device's first rows have no score
    alerts: list[Alert]
    muted: int  # rows that scored above the floor, but not above their device's threshold


@dataclass
class _DeviceState:
    threshold: AdaptiveThreshold
    response_state: ResponseState
    readings: deque[Features]


class Detector:
    """Detect attacks per device, keeping each device's threshold, response and latest window between calls."""

    def __init__(
        self,
        model: ScoringModel,
        *,
        normal: str | None = None,
        responder: Responder | None = None,
        floor: float = AdaptiveThreshold.floor,
        ceiling: float = AdaptiveThreshold.ceiling,
    ) -> None:
        if not (0 <= floor < 1 and 0 <= ceiling < 1):
            raise FedLedgerError("A threshold's floor and ceiling must be at least 0 and below 1.")
        if floor > ceiling:
            raise FedLedgerError(f"The floor, {floor}, is above the ceiling, {ceiling}. Lower it or raise the ceiling.")
        self.model = model
        self._floor = floor
        self._encoder = model.preprocessing.encoder
        self._window = model.preprocessing.window
        self._normal_index = _find_normal_class(self._encoder.classes, normal)
        self._responder = responder or ThresholdResponder()
        self._devices: dict[object, _DeviceState] = defaultdict(
            lambda: _DeviceState(AdaptiveThreshold(floor, ceiling), ResponseState(), deque(maxlen=self._window))
        )
        learner = model.learner
        weights = model.weights
        has_predictor = hasattr(learner, "build_predictor")
        self._predict = learner.build_predictor(weights) if has_predictor else partial(learner.predict, weights)

    def observe(self, row: Mapping[str, Any], device: str = "") -> Detection | None:
        """Score one `row` of `device`. Return None until the device has filled the model's window."""
        state = self._devices[device]
        example = self._encoder.encode_row(row)
        if self._window:
            state.readings.append(example)
            if len(state.readings) < self._window:
                return None
            example = np.stack(state.readings)
        scores, class_indices = self._compute_scores(self._predict(example[None]))
        return self._apply_threshold(state, float(scores[0]), int(class_indices[0]))

    def scan(self, table: Table, device_column: str | None = None, time_column: str | None = None) -> ScanResult:
        """Score every row of `table`, in which each device's rows must be in time order."""
        devices = self._get_device_names(table, device_column)
        times = _get_row_times(table, time_column)
        rows, logits = self.model.predict(table, device_column)
        scores, class_indices = self._compute_scores(logits)
        files = [Path(file).name for file in table.files]
        row_numbers = table.get_file_row_numbers()
        alerts = []
        for row, score, class_index in zip(rows.tolist(), scores.tolist(), class_indices.tolist(), strict=True):
            detection = self._apply_threshold(self._devices[devices[row]], score, class_index)
            if detection.alert:
                source = files[table.file_of_row[row]]
                alerts.append(Alert(devices[row], times[row], *detection, source, int(row_numbers[row])))
        return ScanResult(len(rows), alerts, int((scores > self._floor).sum()) - len(alerts))

    def collect_warnings(self, table: Table, device_column: str | None = None) -> list[str]:
        """Return warnings about properties of `table` that can make its scores unreliable."""
        order_warnings = splitting.collect_time_order_warnings(table, self._get_device_columns(table, device_column))
        return [*table.notes, *self._encoder.collect_warnings(table), *order_warnings]

    def build_score_streams(self, table: Table, device_column: str | None = None) -> list[ScoreStream]:
        """Return each device's scores with the table's labels, for training a responder."""
        attacks = self._encoder.target.encode(table) != self._normal_index
        rows, logits = self.model.predict(table, device_column)
        all_devices = ScoreStream(self._compute_scores(logits)[0], attacks[rows])
        devices = splitting.compute_device_indices(table, self._get_device_columns(table, device_column))[rows]
        groups = np.split(np.argsort(devices, kind="stable"), np.cumsum(np.bincount(devices))[:-1])
        return [ScoreStream(all_devices.scores[group], all_devices.attacks[group]) for group in groups if len(group)]

    def _get_device_names(self, table: Table, device_column: str | None) -> NDArray[np.object_]:
        """Return each row's device name from the device columns, or else its file name."""
        columns = [
            table.get_identifiers(name, entity_type="device") for name in self._get_device_columns(table, device_column)
        ]
        if not columns:
            return get_row_file_names(table)
        return np.array(["/".join(parts) for parts in zip(*columns, strict=True)], object)

    def _get_device_columns(self, table: Table, device_column: str | None) -> list[str]:
        stream_columns = self.model.preprocessing.stream_columns
        return [device_column] if device_column else list(filter(table.has_column, stream_columns))

    def _compute_scores(self, logits: Features) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return each row's attack score and its most probable attack class."""
        if not np.isfinite(logits).all():
            raise FedLedgerError("The model's scores are not finite, so it would never alert. Roll it back.")
        exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        scores = 1 - exponentials[:, self._normal_index] / exponentials.sum(axis=1)
        exponentials[:, self._normal_index] = -1
        return scores, exponentials.argmax(axis=1)

    def _apply_threshold(self, state: _DeviceState, score: float, class_index: int) -> Detection:
        threshold = state.threshold.value
        state.threshold.update(score)
        state.response_state.update_score(score)
        state.response_state.response = self._responder.select_response(state.response_state)
        return Detection(score, threshold, self._encoder.classes[class_index], RESPONSES[state.response_state.response])


def _find_normal_class(classes: Sequence[str], normal: str | None) -> int:
    if not classes:
        raise FedLedgerError("This model predicts a number, so it raises no alerts. Use `fedledger predict`.")
    expected = _NORMAL_CLASS_NAMES if normal is None else {normalize_label(normal)}
    indices = [index for index, name in enumerate(classes) if normalize_label(name) in expected]
    if len(indices) != 1:
        raise FedLedgerError(f"Set --normal to the class that means no attack, one of: {', '.join(classes[:20])}.")
    return indices[0]


def find_time_column(table: Table) -> str | None:
    """Return the only column of ISO times, or else the only column with a common time name, in any format."""
    datetime_columns = [name for name in table.column_names if table.columns[name].dtype.kind == "M"]
    candidates = datetime_columns or [
        table.resolve_column(name) for name in _TIME_COLUMN_NAMES if table.has_column(name)
    ]
    if len(candidates) > 1:
        raise FedLedgerError(f"Several columns contain times: {', '.join(candidates)}. Choose one with --time-column.")
    return candidates[0] if candidates else None


def _get_row_times(table: Table, column: str | None) -> NDArray[np.object_]:
    if column := column or find_time_column(table):
        return np.array([time.removesuffix(".000000") for time in table.get_text(column)], object)
    return np.full(len(table), datetime.now(UTC).isoformat(timespec="seconds"), object)
