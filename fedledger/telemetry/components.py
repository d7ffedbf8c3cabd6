"""Compute the three trust components, each a probability that a frame is consistent with its baseline or peers.

- Outlier: a conditional variational autoencoder flags frames, and a learning automaton turns flags into a confidence.
- Pattern: the frame's continuous wavelet scalogram.
- Information: the frame's predictability (a Volterra filter) and its power per band (an FIR filter bank).
"""

import numpy as np
import pandas as pd
import pywt
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import convolution_matrix
from scipy.signal import firwin
from torch import Tensor, nn

from fedledger.telemetry.frames import FRAME_LENGTH, BoolArray, FloatArray, Frames, IntArray
from ledger.errors import FedLedgerError

# Magnitudes are compared as natural logarithms of ratios, so these constants do not depend on the sensor's unit.
_NOISE_FLOOR = 0.03  # fraction of the median magnitude below which all magnitudes count as about equal
_ROUNDING_ERROR = 1e-4  # in median steps: a counter's only variation is float32 rounding error
_RANGE_QUANTILE = 0.99
_MIN_TOLERANCE = np.log(2)
_UPPER_RANGE_FACTOR = 1.5  # a short baseline shows a sensor's noise floor, but underestimates its maximum
_DECAY_RATE = 2.0
_MIN_PEERS = 3


def compute_baseline_log_ratio(frames: Frames, magnitudes: FloatArray) -> FloatArray:
    """Return the log ratio of `magnitudes` (frames, sensors, features) to their medians in the device's baseline."""
    baseline_values = np.where(frames.is_scorable[frames.baseline, :, None], magnitudes[frames.baseline], np.nan)
    median = _compute_group_medians(baseline_values, frames.device[frames.baseline])[frames.device]
    ratio = np.divide(magnitudes, median, out=np.ones_like(magnitudes), where=median > _ROUNDING_ERROR)
    return np.where(frames.is_scorable[..., None], np.log((ratio + _NOISE_FLOOR) / (1 + _NOISE_FLOOR)), np.nan)


def compute_peer_median_change(frames: Frames, change: FloatArray) -> FloatArray:
    """Return the median `change` among the devices in each frame's time slot, or zero if there are too few."""
    has_enough_peers = pd.DataFrame(frames.is_scorable).groupby(frames.slot).sum().to_numpy() >= _MIN_PEERS
    return np.asarray(
        np.where(has_enough_peers[..., None], _compute_group_medians(change, frames.slot), 0)[frames.slot]
    )


def compute_plausibility(frames: Frames, magnitudes: FloatArray) -> FloatArray:
    """Return 1 for a frame within the baseline's range, decaying exponentially with its maximum sensor excess."""
    change = compute_baseline_log_ratio(frames, magnitudes)
    peer_change = compute_peer_median_change(frames, change)
    # Any change between zero and the peer median counts as explained.
    unexplained = change - np.clip(change, np.minimum(peer_change, 0), np.maximum(peer_change, 0))
    max_excess = np.sqrt(np.square(compute_range_excess(frames, unexplained)).mean(axis=2)).max(axis=1)
    probability: FloatArray = np.exp(-_DECAY_RATE * max_excess)
    return probability


def compute_range_excess(frames: Frames, deviation: FloatArray) -> FloatArray:
    """Return the distance of `deviation` outside the fleet's baseline range for each sensor and feature."""
    deviation = np.nan_to_num(deviation)
    rows = frames.sample_baseline_indices()
    low, high = np.zeros((2, *deviation.shape[1:]), deviation.dtype)
    for sensor in np.flatnonzero(frames.is_scorable[rows].any(axis=0)):
        samples = deviation[rows[frames.is_scorable[rows, sensor]], sensor]
        low[sensor], high[sensor] = np.quantile(samples, [1 - _RANGE_QUANTILE, _RANGE_QUANTILE], axis=0)
    low = low.clip(max=-_MIN_TOLERANCE)
    high = high.clip(min=_MIN_TOLERANCE) * _UPPER_RANGE_FACTOR
    excess: FloatArray = np.abs(deviation - np.clip(deviation, low, high))
    return excess


def _compute_group_medians(values: FloatArray, groups: IntArray) -> FloatArray:
    """Return the median of each group, ignoring NaN. Groups are numbered from 0 and none is empty."""
    medians: FloatArray = pd.DataFrame(values.reshape(len(values), -1), copy=False).groupby(groups).median().to_numpy()
    return medians.reshape(-1, *values.shape[1:])


_HIDDEN_SIZE = 32
_LATENT_SIZE = 2
_TRAINING_STEPS = 150
_BATCH_SIZE = 256
_RECONSTRUCTION_VARIANCE = 0.25
_CLIP_QUANTILE = 0.01
_OUTLIER_MARGIN = 0.25  # with many features, one is often slightly outside its range
_RETENTION = 0.6


def compute_outlier_probability(frames: Frames) -> FloatArray:
    """Return the outlier component for each frame."""
    return compute_automaton_confidence(frames, _detect_outliers(frames))


def compute_automaton_confidence(frames: Frames, is_outlier: BoolArray) -> FloatArray:
    """Run a Bayesian learning automaton per device, and return the Beta posterior mean that each frame is normal.

    A normal frame increments alpha and an outlier increments beta. Both decay, so that a long normal history cannot
    mask a change. The prior is the steady state of a device whose frames are all normal.
    """
    device_count = len(frames.frame_counts)
    alpha = np.full(device_count, 1 / (1 - _RETENTION))
    beta = np.zeros(device_count)
    means = np.ones(len(is_outlier))
    for device, rows in frames.iter_time_steps():
        alpha[device] = _RETENTION * alpha[device] + ~is_outlier[rows]
        beta[device] = _RETENTION * beta[device] + is_outlier[rows]
        means[rows] = alpha[device] / (alpha[device] + beta[device])
    return means


class _Autoencoder(nn.Module):
    """Encode a frame's features conditioned on its peers'. Tanh layers saturate, so they cannot extrapolate."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(2 * features, _HIDDEN_SIZE), nn.Tanh(), nn.Linear(_HIDDEN_SIZE, 2 * _LATENT_SIZE)
        )
        self.decoder = nn.Sequential(
            nn.Linear(_LATENT_SIZE + features, _HIDDEN_SIZE), nn.Tanh(), nn.Linear(_HIDDEN_SIZE, features)
        )

    def forward(self, features: Tensor, peers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstruction error and the latent code's Kullback-Leibler divergence from the prior."""
        mean, log_variance = self.encoder(torch.cat([features, peers], 1)).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        error = features - peers - self.decoder(torch.cat([code, peers], 1))
        return error, (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2


def _detect_outliers(frames: Frames) -> BoolArray:
    change = compute_baseline_log_ratio(
        frames, np.concatenate([_extract_features(frames.shapes[batch]) for batch in frames.iter_batches()])
    )
    features, peers = (
        torch.from_numpy(np.nan_to_num(np.where(frames.is_scorable[..., None], part, 0))).flatten(1)
        for part in (change, compute_peer_median_change(frames, change))
    )
    rows = torch.from_numpy(frames.sample_baseline_indices())
    # Clip the features: one baseline outlier would train the model to reconstruct extremes in both directions.
    low, high = features[rows].quantile(torch.tensor([_CLIP_QUANTILE, 1 - _CLIP_QUANTILE]), dim=0)
    model = _train_autoencoder(features[rows].clamp(low, high), peers[rows])
    with torch.no_grad():
        errors = torch.cat([model(features[batch], peers[batch])[0] for batch in frames.iter_batches()])
    excess = compute_range_excess(frames, errors.numpy().reshape(change.shape)) * frames.is_scorable[..., None]
    outliers: BoolArray = excess.max(axis=(1, 2)) > _OUTLIER_MARGIN
    return outliers


def _extract_features(shapes: FloatArray) -> FloatArray:
    """Return each sensor's mean absolute value, first difference and second difference."""
    return np.stack([np.abs(np.diff(shapes, order)).mean(axis=2) for order in range(3)], axis=2)


def _train_autoencoder(features: Tensor, peers: Tensor) -> _Autoencoder:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _Autoencoder(features.shape[1])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for batch in torch.randint(len(features), (_TRAINING_STEPS, _BATCH_SIZE)):
            error, divergence = model(features[batch], peers[batch])
            loss = error.square().sum(1) / (2 * _RECONSTRUCTION_VARIANCE) + divergence
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()
    return model.eval()


_PERIODS = np.array([2.5, 3.5, 5, 8])  # in readings


def compute_pattern_probability(frames: Frames, wavelet: str) -> FloatArray:
    """Return the pattern component for each frame, using the continuous wavelet named `wavelet`."""
    transform = _build_wavelet_matrix(wavelet)
    scalograms = [_compute_mean_scalogram(frames.shapes[batch], transform) for batch in frames.iter_batches()]
    return compute_plausibility(frames, np.concatenate(scalograms))


def _build_wavelet_matrix(wavelet: str) -> FloatArray:
    """Return the wavelet transform as a matrix. It is linear, so its impulse responses apply to all frames at once."""
    try:
        family = pywt.ContinuousWavelet(wavelet)
        scales = pywt.frequency2scale(family, 1 / _PERIODS)
        coefficients, _ = pywt.cwt(np.eye(FRAME_LENGTH - 1), scales, family)
    except (ValueError, TypeError) as error:
        raise FedLedgerError(
            f"'{wavelet}' is not a usable continuous wavelet. Choose mexh, morl, gaus1 to gaus8, cgau1 to cgau8, "
            "or a family with its parameters, such as cmor1.5-1.0."
        ) from error
    matrix: FloatArray = coefficients.swapaxes(0, 1).reshape(FRAME_LENGTH - 1, -1)
    return matrix.astype(np.complex64 if family.complex_cwt else np.float32)


def _compute_mean_scalogram(shapes: FloatArray, transform: FloatArray) -> FloatArray:
    """Return the mean magnitude per scale. Steps are centered, since a trend causes edge ringing at all scales."""
    steps = np.diff(shapes).reshape(-1, FRAME_LENGTH - 1)
    coefficients = (steps - steps.mean(axis=1, keepdims=True)) @ transform
    magnitude: FloatArray = np.abs(coefficients).reshape(*shapes.shape[:2], len(_PERIODS), -1).mean(axis=3)
    return magnitude


_LAG_COUNT = 3
_LAG_PAIRS = np.triu_indices(_LAG_COUNT)
_MAX_STEP = 5.0  # in median steps: unclipped, one outlier would dominate the fit and the quadratic terms
_TAP_COUNT = 7
_BANDS = ((1 / 3, "lowpass"), ((1 / 3, 2 / 3), "bandpass"), (2 / 3, "highpass"))  # cutoffs / Nyquist frequency


def compute_information_probability(frames: Frames) -> FloatArray:
    """Return the information component for each frame."""
    kernels = _fit_volterra(np.diff(frames.shapes[frames.sample_baseline_indices()]))
    bank = _build_filter_bank()
    residuals = []
    amplitudes = []
    for batch in frames.iter_batches():
        steps = np.diff(frames.shapes[batch])
        residuals.append(_compute_volterra_residual(steps, kernels))
        amplitudes.append(_compute_band_amplitudes(steps, bank))
    return (
        compute_plausibility(frames, np.concatenate(residuals))
        + compute_plausibility(frames, np.concatenate(amplitudes))
    ) / 2


def _compute_volterra_terms(steps: FloatArray) -> FloatArray:
    """Return the second-order Volterra terms: the previous steps and their pairwise products."""
    lagged = sliding_window_view(np.clip(steps[..., :-1], -_MAX_STEP, _MAX_STEP), _LAG_COUNT, axis=-1)
    return np.concatenate([lagged, lagged[..., _LAG_PAIRS[0]] * lagged[..., _LAG_PAIRS[1]]], axis=-1)


def _fit_volterra(steps: FloatArray) -> FloatArray:
    """Fit one least-squares predictor of the next step for each sensor, shared by the fleet."""
    kernels = []
    for sensor in steps.swapaxes(0, 1):
        targets = np.clip(sensor[:, _LAG_COUNT:], -_MAX_STEP, _MAX_STEP).ravel()
        kernels.append(np.linalg.lstsq(_compute_volterra_terms(sensor).reshape(len(targets), -1), targets)[0])
    return np.stack(kernels)


def _compute_volterra_residual(steps: FloatArray, kernels: FloatArray) -> FloatArray:
    error = steps[..., _LAG_COUNT:] - np.einsum("fstk,sk->fst", _compute_volterra_terms(steps), kernels)
    # A constant error is a trend, which the lowest band reports.
    residual: FloatArray = np.abs(error - error.mean(axis=2, keepdims=True)).mean(axis=2, keepdims=True)
    return residual


def _build_filter_bank() -> FloatArray:
    filters = (firwin(_TAP_COUNT, cutoff, pass_zero=kind) for cutoff, kind in _BANDS)
    return np.concatenate([convolution_matrix(taps, FRAME_LENGTH - 1, "valid") for taps in filters]).T.astype("f4")


def _compute_band_amplitudes(steps: FloatArray, bank: FloatArray) -> FloatArray:
    """Return the root mean square amplitude in each band."""
    filtered = (steps.reshape(-1, FRAME_LENGTH - 1) @ bank).reshape(*steps.shape[:2], len(_BANDS), -1)
    amplitudes: FloatArray = np.sqrt(np.square(filtered).mean(axis=3))
    return amplitudes
