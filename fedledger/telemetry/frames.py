"""Split each device's readings into frames, stored in one array for the whole fleet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ledger.errors import FedLedgerError

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]

FRAME_LENGTH = 20
MIN_BASELINE_FRAMES = 5
MIN_PRESENCE = 0.5  # a sensor with a smaller fraction of readings in a frame is not scored in that frame
# Frame values are in units of the sensor's median step. The cap keeps squares and sums finite in float32.
_MAX_DEVIATION = 1e9
_MAX_READING = 1e100  # a larger magnitude counts as missing, like NaN and infinity
_BATCH_SIZE = 4096
_MAX_TRAINING_FRAMES = 20_000


@dataclass(frozen=True)
class Series:
    """Hold one device's readings (rows, sensors), oldest first.

    `times` can have any consistent unit. Without it, the rows of different devices are aligned by index.
    """

    values: FloatArray
    times: FloatArray | None = None
    sensors: Sequence[str] = ()  # the names of the columns of `values`; by default 1, 2, ...


@dataclass(frozen=True)
class Frames:
    """Hold all frames, ordered by device and then by time. Each array has one row per frame."""

    shapes: FloatArray  # (frames, sensors, FRAME_LENGTH): mean-centered readings, in units of the sensor's median step
    is_scorable: BoolArray  # (frames, sensors): whether the sensor has enough readings and varies in the baseline
    presence: FloatArray  # (frames, sensors): the fraction of the frame's rows that have a reading
    device: IntArray
    slot: IntArray  # frames with the same time slot were measured at about the same time
    baseline: BoolArray

    @property
    def frame_counts(self) -> IntArray:
        """Return the frame count of each device."""
        return np.bincount(self.device)

    def iter_batches(self) -> Iterator[slice]:
        """Yield slices that cover all frames in batches of bounded size."""
        return (slice(start, start + _BATCH_SIZE) for start in range(0, len(self.device), _BATCH_SIZE))

    def iter_time_steps(self) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield, for each time step after the baseline, the devices that have a frame there and its row indices."""
        counts = self.frame_counts
        ends = np.cumsum(counts)
        rows = ends - counts + np.bincount(self.device[self.baseline])
        devices = np.arange(len(counts))
        while len(devices):
            yield devices, rows
            has_next = rows + 1 < ends[devices]
            devices = devices[has_next]
            rows = rows[has_next] + 1

    def sample_baseline_indices(self) -> IntArray:
        """Return a deterministic sample of baseline row indices, capped so that fitting takes bounded time."""
        return np.random.default_rng(0).permutation(np.flatnonzero(self.baseline))[:_MAX_TRAINING_FRAMES]


def split_into_frames(fleet: Mapping[str, Series], baseline: float) -> Frames:
    """Split `fleet` into frames of consecutive readings, omitting each device's last frame if it is incomplete.

    `baseline` is the leading fraction of each device's frames that is assumed to be clean.
    """
    counts = np.array([len(series.values) // FRAME_LENGTH for series in fleet.values()])
    baseline_counts = [count_baseline_frames(series, baseline) for series in fleet.values()]
    shapes, is_scorable, presence = zip(
        *map(_normalize_frames, fleet.values(), baseline_counts, strict=True), strict=True
    )
    device = np.repeat(np.arange(len(fleet)), counts)
    position = np.concatenate([np.arange(count) for count in counts])
    return Frames(
        shapes=np.concatenate(shapes),
        is_scorable=np.concatenate(is_scorable),
        presence=np.concatenate(presence),
        device=device,
        slot=_compute_time_slots(list(fleet.values()), position),
        baseline=position < np.array(baseline_counts)[device],
    )


def count_baseline_frames(series: Series, baseline: float) -> int:
    """Return the number of frames in the leading fraction `baseline` of `series`."""
    return int(len(series.values) // FRAME_LENGTH * baseline)


def _normalize_frames(series: Series, baseline_count: int) -> tuple[FloatArray, BoolArray, FloatArray]:
    """Return the `shapes`, `is_scorable` and `presence` arrays of `Frames` for one device."""
    values = np.asarray(series.values, np.float64)
    present = np.abs(values) < _MAX_READING
    frames = _reshape_into_frames(values if present.all() else _fill_missing(values, present))
    presence = _reshape_into_frames(present).mean(axis=2, dtype=np.float32)
    reported = presence >= MIN_PRESENCE
    step = _compute_median_step(frames[:baseline_count], reported[:baseline_count])
    # A sensor that is constant in most of the baseline (a motion detector, a switch) reports events and is not scored.
    varies = step > 1 / _MAX_READING
    shapes = (frames - frames.mean(axis=2, keepdims=True)) / np.where(varies, step, np.inf)[:, None]
    return np.clip(shapes, -_MAX_DEVIATION, _MAX_DEVIATION).astype(np.float32), reported & varies, presence


def _reshape_into_frames(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[: len(rows) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH, rows.shape[1]).swapaxes(1, 2)


def _fill_missing(values: FloatArray, present: BoolArray) -> FloatArray:
    filled: FloatArray = pd.DataFrame(np.where(present, values, np.nan)).ffill().bfill().fillna(0).to_numpy()
    return filled


def _compute_median_step(frames: FloatArray, reported: BoolArray) -> FloatArray:
    steps = np.abs(np.diff(frames)).mean(axis=2)
    if reported.all():  # fast path for the common case
        median: FloatArray = np.median(steps, axis=0)
    else:
        median = pd.DataFrame(steps).where(reported).median().fillna(0).to_numpy()
    return median


def _compute_time_slots(fleet: list[Series], position: IntArray) -> IntArray:
    time_arrays = [series.times for series in fleet if series.times is not None]
    if not time_arrays:
        return position
    if len(time_arrays) < len(fleet):
        raise FedLedgerError("Some devices have times and others have none. Give times for all of them, or for none.")
    ends = np.concatenate([times[FRAME_LENGTH - 1 :: FRAME_LENGTH] for times in time_arrays])
    period = np.median([np.median(np.diff(times[::FRAME_LENGTH])) for times in time_arrays])
    if not period > (ends.max() - ends.min()) / _MAX_READING:
        raise FedLedgerError(
            "The times do not advance from one frame to the next. Give higher-resolution times, or none."
        )
    return np.asarray(np.unique(np.round((ends - ends.min()) / period), return_inverse=True)[1])
