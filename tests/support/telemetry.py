"""Simulated devices for the telemetry tests."""

import numpy as np

from fedledger.telemetry import Series

ROW_COUNT = 2400  # 120 frames, of which 30 are the baseline
ONSET_ROW = 1600


def generate_honest_values(seed, rows=ROW_COUNT):
    """Return readings of two sensors with a daily cycle, and of a motion detector that is mostly zero."""
    rng = np.random.default_rng(seed)
    cycle = np.sin(np.arange(rows) * 2 * np.pi / 1440)
    return np.column_stack(
        [
            20 + seed + 2 * cycle + rng.normal(0, 0.05, rows),
            500 + 80 * cycle + rng.normal(0, 4, rows),
            (rng.random(rows) < 0.005) * 30,
        ]
    )


def add_noise(values, rows=slice(ONSET_ROW, None)):
    noisy_values = values.copy()
    noisy_values[rows] += np.random.default_rng(99).normal(0, np.sqrt(2) * values.std(axis=0), noisy_values[rows].shape)
    return noisy_values


def build_fleet(*arrays):
    return {f"d{number}": Series(values) for number, values in enumerate(arrays)}


def write_csv(path, values):
    times = np.datetime64("2024-01-01T00:00") + np.arange(len(values)) * np.timedelta64(1, "m")
    rows = (",".join([str(time), *map(str, row)]) for time, row in zip(times, values.round(4), strict=True))
    path.write_text("\n".join(["timestamp,temperature,co2,motion", *rows]) + "\n")
    return path
