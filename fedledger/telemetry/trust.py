"""Compute a trust value for each frame of readings, and decide which devices to prune."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from fedledger.telemetry.availability import Availability, compute_availability
from fedledger.telemetry.components import (
    compute_information_probability,
    compute_outlier_probability,
    compute_pattern_probability,
)
from fedledger.telemetry.frames import (
    FRAME_LENGTH,
    MIN_BASELINE_FRAMES,
    BoolArray,
    FloatArray,
    Frames,
    Series,
    count_baseline_frames,
    split_into_frames,
)
from ledger.errors import FedLedgerError

TRUST_COMPONENTS = ("outlier", "pattern", "information")


@dataclass(frozen=True)
class TrustSettings:
    """Configure trust scoring and pruning."""

    baseline: float = 0.25  # the leading fraction of each device's frames, assumed to be clean
    wavelet: str = "mexh"
    weights: tuple[float, float, float] = (1, 1, 1)  # in the order of TRUST_COMPONENTS
    smoothing: float = 0.9  # the weight of a frame relative to the next one
    prune_below: float = 0.5
    readmit_above: float = 0.8

    def __post_init__(self) -> None:
        if not 0 < self.baseline < 1:
            raise FedLedgerError(f"The baseline is {self.baseline}. Give a fraction between 0 and 1, such as 0.25.")
        if not 0 <= self.smoothing < 1:
            raise FedLedgerError(f"The smoothing is {self.smoothing}. Give a number from 0 to below 1.")
        if not 0 < self.prune_below < self.readmit_above < 1:
            raise FedLedgerError("The thresholds must satisfy 0 < prune_below < readmit_above < 1.")
        if len(self.weights) != len(TRUST_COMPONENTS) or not (
            min(self.weights) >= 0 and 0 < sum(self.weights) < np.inf
        ):
            raise FedLedgerError(
                f"Give a weight for each of {', '.join(TRUST_COMPONENTS)}: none negative, and not all zero."
            )


@dataclass(frozen=True)
class DeviceTrust:
    """Hold one device's trust history, with one entry per frame. Baseline frames have full trust."""

    trust: FloatArray
    pruned: BoolArray
    parts: FloatArray  # (frames, components): the probabilities, before weighting and smoothing
    coverage: float = 1.0  # the lowest fraction of expected readings among its sensors
    missing_sensors: tuple[str, ...] = ()  # sensors whose missing readings put the last trust below `prune_below`
    unjudged_sensors: tuple[str, ...] = ()  # sensors with too few baseline readings to be scored

    @property
    def verdict(self) -> Literal["trusted", "incomplete", "pruned"]:
        """Return the status at the last frame. An incomplete device lacks readings, and is not trusted or pruned."""
        if self.pruned[-1]:
            return "pruned"
        return "incomplete" if self.missing_sensors else "trusted"

    @property
    def pruned_since(self) -> int | None:
        """Return the frame, counted from 1, at which the current pruning began, or None if the device is not pruned."""
        return int(np.flatnonzero(~self.pruned)[-1]) + 2 if self.pruned[-1] else None

    def to_dict(self, every_frame: bool = False) -> dict[str, object]:
        """Return the state at the last frame as JSON-compatible values. `every_frame` adds the trust history."""
        return {
            "verdict": self.verdict,
            "trust": round(float(self.trust[-1]), 4),
            "pruned": bool(self.pruned[-1]),
            "pruned_since": self.pruned_since,
            "lowest_trust": round(float(self.trust.min()), 4),
            "parts": dict(zip(TRUST_COMPONENTS, self.parts[-1].round(4).tolist(), strict=True)),
            "frames": len(self.trust),
            "coverage": round(self.coverage, 4),
            "missing_sensors": list(self.missing_sensors),
            "unjudged_sensors": list(self.unjudged_sensors),
            **({"trust_by_frame": self.trust.round(4).tolist()} if every_frame else {}),
        }


@dataclass(frozen=True)
class TrustReport:
    """Hold the result of `score_fleet`."""

    devices: dict[str, DeviceTrust]
    skipped: dict[str, str]  # the reason for each device that could not be scored


def score_fleet(fleet: Mapping[str, Series], settings: TrustSettings | None = None) -> TrustReport:
    """Score every device that has enough readings. All must list the same sensors in the same order."""
    settings = settings or TrustSettings()
    _check_shapes(fleet)
    skipped = {
        name: reason for name, series in fleet.items() if (reason := _describe_short_series(series, settings.baseline))
    }
    usable = {name: series for name, series in fleet.items() if name not in skipped}
    if not usable:
        name, reason = next(iter(skipped.items()))
        raise FedLedgerError(f"No device can be scored. '{name}': {reason}. Give more readings or a larger baseline.")
    frames = split_into_frames(usable, settings.baseline)
    components = compute_component_probabilities(frames, settings.wavelet)
    availability = compute_availability(list(usable.values()), frames, settings.smoothing)
    evidence = np.average(components, axis=1, weights=settings.weights)
    trust, pruned = compute_trust_history(frames, evidence, settings, availability.by_frame.min(axis=1))
    devices = {}
    for index, (name, end, frame_count) in enumerate(
        zip(usable, np.cumsum(frames.frame_counts), frames.frame_counts, strict=True)
    ):
        rows = slice(end - frame_count, end)
        if not frames.is_scorable[rows].any():
            cause = "has enough readings in" if availability.is_sparse[index].all() else "varies through"
            skipped[name] = f"none of its sensors {cause} the baseline"
            continue
        sensors = usable[name].sensors or [str(number + 1) for number in range(frames.is_scorable.shape[1])]
        devices[name] = DeviceTrust(
            trust[rows],
            pruned[rows],
            components[rows],
            coverage=float(availability.coverage[index]),
            missing_sensors=tuple(
                compress(sensors, _find_missing_sensors(availability, int(end) - 1, trust[end - 1], settings))
            ),
            unjudged_sensors=tuple(compress(sensors, availability.is_sparse[index])),
        )
    return TrustReport(devices, skipped)


def _find_missing_sensors(availability: Availability, frame: int, trust: float, settings: TrustSettings) -> BoolArray:
    """If `trust` is below `prune_below`, mark the least available sensor and all with availability below it."""
    by_sensor = availability.by_frame[frame]
    is_worst = (by_sensor == by_sensor.min()) & (by_sensor < 1)
    is_missing: BoolArray = (trust < settings.prune_below) & (is_worst | (by_sensor < settings.prune_below))
    return is_missing


def compute_component_probabilities(frames: Frames, wavelet: str) -> FloatArray:
    """Return the probability that each frame is honest according to each component, as (frames, components)."""
    pattern = compute_pattern_probability(frames, wavelet)  # first, so that an invalid wavelet fails early
    return np.stack([compute_outlier_probability(frames), pattern, compute_information_probability(frames)], axis=1)


def compute_trust_history(
    frames: Frames, evidence: FloatArray, settings: TrustSettings, availability: FloatArray | None = None
) -> tuple[FloatArray, BoolArray]:
    """Return each frame's trust and pruned flag, by exponential smoothing of `evidence` and pruning with hysteresis.

    Trust is the smoothed evidence times `availability`. Pruning uses the evidence alone, but readmission uses the
    product, so that a pruned device cannot be readmitted by withholding the sensor that it falsified.
    """
    availability = np.ones(len(evidence)) if availability is None else availability
    plausibility = np.ones(len(evidence))
    pruned = np.zeros(len(evidence), bool)
    for _, rows in frames.iter_time_steps():
        weight = (1 - settings.smoothing) * frames.is_scorable[rows].any(axis=1)
        plausibility[rows] = (1 - weight) * plausibility[rows - 1] + weight * evidence[rows]
        remains_pruned = pruned[rows - 1] & (plausibility[rows] * availability[rows] <= settings.readmit_above)
        pruned[rows] = remains_pruned | (plausibility[rows] < settings.prune_below)
    return plausibility * availability, pruned


def _check_shapes(fleet: Mapping[str, Series]) -> None:
    if not fleet:
        raise FedLedgerError("There are no readings to score. Give at least one device.")
    sensors = np.shape(next(iter(fleet.values())).values)[1:]
    for name, series in fleet.items():
        shape = np.shape(series.values)
        times = series.times
        if len(shape) != 2 or shape[1:] != sensors or not shape[1]:
            raise FedLedgerError(
                f"'{name}' has readings of shape {shape}. Give (rows, sensors), with the same sensors."
            )
        if len(series.sensors) not in (0, shape[1]):
            raise FedLedgerError(f"'{name}' has {shape[1]} sensors and {len(series.sensors)} sensor names.")
        if times is not None and not (len(times) == shape[0] and np.isfinite(times).all() and all(np.diff(times) >= 0)):
            raise FedLedgerError(f"The times of '{name}' do not match its readings. Give one per row, oldest first.")


def _describe_short_series(series: Series, baseline: float) -> str | None:
    """Return the reason if `series` has too few baseline frames, and otherwise None."""
    if count_baseline_frames(series, baseline) >= MIN_BASELINE_FRAMES:
        return None
    return f"its {len(series.values)} readings give a baseline of under {MIN_BASELINE_FRAMES} frames of {FRAME_LENGTH}"
