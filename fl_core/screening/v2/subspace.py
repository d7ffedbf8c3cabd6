"""The signals `whiteness`, `input_novelty` and `collusion`, from the input directions of the weight matrices.

A gradient of a weight matrix is a sum of outer products with the layer's inputs. So the covariance of an update's rows
shows which inputs the client trained on, whatever their labels were.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from fl_core.screening.api import Candidate, SignalColumns
from fl_core.screening.matrix_samples import MIN_HIDDEN_ROWS, MatrixSample
from fl_core.screening.summary import BoolArray, FloatArray
from fl_core.screening.v1.peer_statistics import to_thousandths
from fl_core.screening.v2.parameters import MEMORY, NOVELTY_LIMIT, WHITENESS_LIMIT
from fl_core.screening.v2.statistics import (
    EPSILON,
    MIN_PEERS,
    compute_log_ratios,
    compute_median,
    get_bounded_previous,
    update_average,
)
from ledger.records.metrics import MILLION

NORM_EXEMPT = -1
"""The `whiteness` of an update whose norm is not penalized: declared privacy noise explains it, or it has no peers."""

_MIN_WHITENESS_ROWS = 8
_MAX_REFERENCE_UPDATES = 64
_BATCH_SIZE = 64
_MAX_COLLUSION = 3
_OUTPUT_LAYER_DISCOUNT = 0.3
# Members of a coalition have a cosine near 0.9 with its direction, and other clients a cosine near 0.
_MEMBERSHIP_COSINES = (0.2, 0.4)


class InputAnalysis(NamedTuple):
    """Hold one round's values for each update, from one weight matrix."""

    novelty: FloatArray
    """The log ratio, to the peer median, of the update's energy in input directions that most updates lack."""
    collusion: FloatArray
    """The strength of the strongest coalition for its members, and 0 for the other updates."""


def compute_whiteness(matrices: FloatArray) -> FloatArray:
    """Return each matrix's effective rank relative to that of white noise, or 0 if it is zero or has too few rows."""
    row_count, column_count = matrices.shape[-2:]
    if row_count < _MIN_WHITENESS_ROWS:
        return np.zeros(len(matrices))
    matrices = _normalize_matrices(matrices)
    concentration = np.square(matrices @ matrices.mT).sum(axis=(1, 2))
    noise_concentration = 1 / row_count + 1 / column_count
    return np.asarray(np.minimum(1, noise_concentration / np.maximum(concentration, EPSILON)) * (concentration > 0))


def analyze_inputs(matrices: Sequence[MatrixSample], peers: BoolArray) -> InputAnalysis:
    """Compare the input covariances of `matrices`, one per update, after whitening by the peers' median covariance.

    A backdoor's trigger is an input direction that its authors share, that most clients lack, and that involves few
    input features. Honest sites with their own kind of rows share directions that involve many features.
    """
    # Quarantined clients are in the search for a coalition, because the others in it must stay visible.
    searched = np.arange(len(matrices))[:: -(-len(matrices) // _MAX_REFERENCE_UPDATES)]
    is_reference = peers[searched] if peers[searched].sum() >= MIN_PEERS else np.ones(len(searched), bool)
    reference = _normalize_matrices(np.array([matrices[row] for row in searched.tolist()], float))
    eigenvalues, eigenvectors = np.linalg.eigh(compute_median((reference.mT @ reference)[is_reference]))
    variances = np.abs(eigenvalues)
    if variances.mean() < EPSILON:
        return InputAnalysis(np.zeros(len(matrices)), np.zeros(len(matrices)))
    whitening = eigenvectors / np.sqrt(variances + variances.mean()) @ eigenvectors.T

    def compute_covariances(rows: Sequence[int]) -> FloatArray:
        whitened = _normalize_matrices(np.array([matrices[row] for row in rows], float)) @ whitening
        return np.asarray(whitened.mT @ whitened)

    covariances = compute_covariances(searched.tolist())
    median = compute_median(covariances[is_reference])
    median_energy = np.median(np.square(covariances[is_reference]).sum(axis=(1, 2)))
    strength, direction = _find_coalition((covariances - median) / np.sqrt(median_energy + EPSILON))
    energies = []
    cosines = []
    for rows in batched(range(len(matrices)), _BATCH_SIZE, strict=False):
        flat = compute_covariances(rows).reshape(len(rows), -1)
        energies.append(np.sqrt(np.vecdot(flat, flat)))
        flat -= median.reshape(-1)
        cosines.append(flat @ direction / (np.sqrt(np.vecdot(flat, flat)) + EPSILON))
    return InputAnalysis(
        compute_log_ratios(np.concatenate(energies), peers),
        strength * np.interp(np.concatenate(cosines), _MEMBERSHIP_COSINES, (0, 1)),
    )


def _find_coalition(excesses: FloatArray) -> tuple[float, FloatArray]:
    """Return the strength and unit direction of the sparse excess covariance that an eighth of the updates share."""
    flat = excesses.reshape(len(excesses), -1)
    diagonals = np.maximum(0, excesses.diagonal(axis1=1, axis2=2))
    # The product of the diagonals is large only if the shared excess is concentrated on few features.
    affinities = np.sqrt(np.maximum(0, flat @ flat.T) * (diagonals @ diagonals.T))
    np.fill_diagonal(affinities, 0)
    partners = np.argsort(-affinities, axis=1, kind="stable")[:, : len(excesses) // 8 + 1]
    strengths = np.take_along_axis(affinities, partners, axis=1)[:, -1]
    center = int(strengths.argmax())
    direction = flat[[center, *partners[center]]].sum(axis=0)
    return min(_MAX_COLLUSION, float(strengths[center])), direction / (np.linalg.norm(direction) + EPSILON)


def _normalize_matrices(matrices: FloatArray) -> FloatArray:
    return np.asarray(matrices / (np.linalg.norm(matrices, axis=(1, 2), keepdims=True) + EPSILON))


def measure_subspace_signals(candidates: Sequence[Candidate], peers: BoolArray, parameter_count: int) -> SignalColumns:
    """Measure `whiteness`, `input_novelty` and `collusion`. Each is the greatest value over the sampled matrices."""
    layers = list(zip(*(candidate.summary.matrices for candidate in candidates), strict=True))
    zeros = np.zeros(len(candidates))
    analyses = [analyze_inputs(layer, peers) for layer in layers if len(candidates) >= MIN_PEERS]
    if len(analyses) > 1 and len(layers[-1][0]) < MIN_HIDDEN_ROWS:
        # The output layer's inputs show a shift that leaves the first layer's covariance unchanged, such as inverted
        # images. Label skew shows there too, so its novelty is discounted, and it is not searched for a coalition.
        analyses[-1] = InputAnalysis(analyses[-1].novelty - _OUTPUT_LAYER_DISCOUNT, zeros)
    novelty, collusion = np.max(analyses or [InputAnalysis(zeros, zeros)], axis=0)
    return {
        "whiteness": _measure_whiteness(candidates, layers, peers, parameter_count),
        "input_novelty": _update_novelty(candidates, novelty),
        # A peak hold, because the evidence fades once the model has learned the trigger.
        "collusion": to_thousandths(np.maximum(collusion, MEMORY * get_bounded_previous("collusion", candidates))),
    }


def _update_novelty(candidates: Sequence[Candidate], current: FloatArray) -> list[int]:
    """Return the moving average of the novelty, which is high only if it was in the client's first round.

    A site's inputs do not change, but the evidence of them fades as the model learns, so a high value is kept. The
    novelty of an excluded attacker grows as the model moves away from it, so a low value cannot become high.
    """
    previous = np.rint(1000 * get_bounded_previous("input_novelty", candidates, np.nan))
    average = update_average("input_novelty", candidates, np.clip(current, -0.4, 3), MEMORY)
    later_values = np.where(previous > NOVELTY_LIMIT, previous, np.minimum(average, NOVELTY_LIMIT * 4 // 5))
    return list(np.where(np.isnan(previous), average, later_values).astype(int).tolist())


def _measure_whiteness(
    candidates: Sequence[Candidate], layers: Sequence[Sequence[MatrixSample]], peers: BoolArray, parameter_count: int
) -> list[int]:
    whiteness = np.zeros(len(candidates))
    for layer in layers[:1]:
        batches = batched(layer, _BATCH_SIZE, strict=False)
        whiteness = np.concatenate([compute_whiteness(np.array(batch, float)) for batch in batches])
    is_white = 1000 * whiteness >= WHITENESS_LIMIT
    # The sketch's norm, unlike the exact one, has the same bits on every machine.
    norms = np.sqrt([np.square(candidate.summary.parameter_sketch).sum() for candidate in candidates])
    noise_stds = np.array([candidate.metrics.get("noise_std", 0) for candidate in candidates]) / MILLION
    declared_norms = noise_stds * np.sqrt(parameter_count)
    is_declared = (declared_norms > norms / 2) & (declared_norms < norms * 2) & (is_white | (whiteness == 0))
    # If most updates are white, as under differential privacy, whiteness does not identify an attacker.
    whiteness *= 2 * is_white[peers].sum() < peers.sum()
    return list(np.where(is_declared | (len(candidates) < MIN_PEERS), NORM_EXEMPT, to_thousandths(whiteness)).tolist())
