"""Simulated attacks on real readings. Each takes a device's readings and returns forged values for `rows`."""

import numpy as np
from scipy.integrate import solve_ivp

from fedledger.telemetry.frames import FloatArray

Rng = np.random.Generator


def inject_noise(values: FloatArray, rows: slice, rng: Rng, decibels: float = 3) -> FloatArray:
    """Add white noise whose power is `decibels` above the variance of the readings before `rows`."""
    deviation = values[: rows.start].std(axis=0) * 10 ** (decibels / 20)
    forged: FloatArray = values[rows] + rng.normal(size=values[rows].shape) * deviation
    return forged


def inject_false_data(values: FloatArray, rows: slice, rng: Rng) -> FloatArray:
    """Return a smooth trajectory with the device's standard deviation, starting at the reading before `rows`."""
    trajectory = _generate_trajectory(values[rows].shape, rng)
    forged: FloatArray = values[rows.start - 1] + (trajectory - trajectory[0]) * values[: rows.start].std(axis=0)
    return forged


def inject_disguised_false_data(values: FloatArray, rows: slice, rng: Rng) -> FloatArray:
    """Return the trajectory of `inject_false_data`, plus noise at the sensor's estimated noise level."""
    jitter = np.median(np.abs(np.diff(values[: rows.start], 2, axis=0)), axis=0) / (0.6745 * np.sqrt(6))
    forged: FloatArray = inject_false_data(values, rows, rng) + rng.normal(size=values[rows].shape) * jitter
    return forged


def _generate_trajectory(shape: tuple[int, ...], rng: Rng) -> FloatArray:
    """Integrate one Van der Pol oscillator per sensor by Runge-Kutta 4(5), with periods from 1 hour to 1 day."""
    length, sensor_count = shape
    angular_frequency = 2 * np.pi / np.exp(rng.uniform(np.log(60), np.log(1440), sensor_count))
    damping = rng.uniform(0.2, 2, sensor_count)

    def compute_derivative(_: float, state: FloatArray) -> FloatArray:
        x, v = state.reshape(2, sensor_count)
        return np.concatenate([angular_frequency * v, angular_frequency * (damping * (1 - x * x) * v - x)])

    trajectory = (
        solve_ivp(compute_derivative, (0, length), rng.uniform(-2, 2, 2 * sensor_count), t_eval=np.arange(length))
        .y[:sensor_count]
        .T
    )
    standardised: FloatArray = trajectory / trajectory.std(axis=0)
    return standardised
