"""The peer test: find a minority of clients that share a sparse input direction that the other clients lack."""

from collections.abc import Collection, Iterator

import numpy as np

from fl_core.forensics.backdoors.detection import Detection
from fl_core.forensics.backdoors.subspace import (
    EPSILON,
    DeltaBatch,
    Float32Array,
    IndexArray,
    compute_principal_directions,
    compute_whitener,
    find_excess_direction,
)
from fl_core.screening.summary import FloatArray

MIN_CLIENT_COUNT = 4
EARLY_UPDATE_COUNT = 2
"""A model learns a trigger fast, so a client's first updates show it best."""

_MAX_GROUP_FRACTION = 0.4
_MAX_MEDIAN_CLIENT_COUNT = 48
_SEED_COUNT = 3
_SEED_RIDGE = 0.3
_RIDGE = 0.1
_REFINEMENT_COUNT = 2
_MIN_RELATIVE_ENERGY = 0.2
_MIN_LOG_RATIO = 1.5
_SPARSITY_WEIGHT = 2.5
_SCORE_THRESHOLD = 11.0
_CONVOLUTIONAL_SCORE_THRESHOLD = 8.0  # a receptive field spreads a patch over more columns
_LATE_PENALTY = 2.5  # for a group with no new client: rare honest rows dominate the updates of a trained model


def find_outlier_groups(window: DeltaBatch, new_clients: Collection[int], is_convolutional: bool) -> list[Detection]:
    """Test each client's first updates in `window`, and then all of its updates there, against the other clients'.

    A single client is detected only if it is in `new_clients`, whose first updates are in `window`.
    """
    if len(np.unique(window.clients)) < MIN_CLIENT_COUNT:
        return []
    is_early = np.zeros(len(window.clients), bool)
    for client in np.unique(window.clients):
        is_early[np.flatnonzero(window.clients == client)[:EARLY_UPDATE_COUNT]] = True
    threshold = _CONVOLUTIONAL_SCORE_THRESHOLD if is_convolutional else _SCORE_THRESHOLD
    detections = []
    for tested in (window,) if is_early.all() else (window.select_updates(is_early), window):
        # Over many rounds, one rare honest row of a table resembles one client's trigger.
        min_client_count = 1 if is_convolutional or len(tested.clients) == is_early.sum() else 2
        for candidate in _GroupSearch(window, tested).iter_candidates():
            is_new = any(client in new_clients for client in candidate.clients)
            log_ratio = np.log(candidate.ratio)
            score = log_ratio + _SPARSITY_WEIGHT * candidate.excess.compute_sparsity(len(candidate.clients))
            if (
                len(candidate.clients) >= (min_client_count if is_new else 2)
                and log_ratio >= _MIN_LOG_RATIO
                and score >= threshold + _LATE_PENALTY * (not is_new)
            ):
                detections.append(candidate)
    return detections


class _GroupSearch:
    """Alternate between a group's excess direction in `tested` and the clients that have it.

    `tested` holds some updates of every client of `window`. A group is an array of indices into `_clients`.
    """

    def __init__(self, window: DeltaBatch, tested: DeltaBatch) -> None:
        self._window = window
        self._tested = tested
        self._clients = np.unique(window.clients)
        self._max_group_size = int(_MAX_GROUP_FRACTION * len(self._clients))

    def iter_candidates(self) -> Iterator[Detection]:
        """Yield the groups that grow from the clients with the strongest sparse directions."""
        directions, strengths = self._compute_seed_directions()
        for _ in range(_SEED_COUNT):
            seed = int(strengths.argmax())
            group = np.array([seed])
            # The seed's accomplices must not be in the reference, where they would cancel its direction.
            excluded = np.argsort(-self._average_energies(self._tested, directions[seed]))[: self._max_group_size]
            for step in range(_REFINEMENT_COUNT + 1):
                whitener = compute_whitener(self._compute_reference(np.union1d(group, excluded)), _RIDGE)
                excess = find_excess_direction(self._select_deltas(group), whitener)
                energies = self._average_energies(self._tested, excess.direction)
                if step < _REFINEMENT_COUNT:
                    group = _split_top_group(energies, self._max_group_size)
                    excluded = group
            strengths[[seed, *group]] = -np.inf
            peers = np.delete(np.arange(len(energies)), group)
            if energies[group].min() > energies[peers].max():
                # An honest client with one of the trigger's columns can join a group, but with far less energy.
                group = group[energies[group] >= _MIN_RELATIVE_ENERGY * np.median(energies[group])]
                energy = float(np.exp(np.log(energies[group]).mean()))
                baseline = max(1.0, float(self._average_energies(self._window, excess.direction)[peers].max()))
                clients = self._clients[group].tolist()
                yield Detection("peers", clients, int(self._window.rounds[0]), excess, energy, energy / baseline)

    def _compute_seed_directions(self) -> tuple[Float32Array, FloatArray]:
        """Return each client's principal direction against a robust reference, and its energy times its kurtosis."""
        indices = np.arange(len(self._clients))
        sampled = np.array_split(indices, min(len(indices), _MAX_MEDIAN_CLIENT_COUNT))
        covariances = np.stack([self._compute_reference(np.delete(indices, part[0])) for part in sampled])
        whitener = compute_whitener(np.median(covariances, axis=0, overwrite_input=True), _SEED_RIDGE)
        totals = self._average_by_client(self._tested, np.square(self._tested.deltas @ whitener).sum(axis=(1, 2)))
        whitener = compute_whitener(self._compute_reference(np.argsort(-totals)[: self._max_group_size]), _SEED_RIDGE)
        patterns = []
        strengths = []
        for index in indices:
            whitened = self._select_deltas(np.array([index])) @ whitener
            pattern = compute_principal_directions(whitened.reshape(1, -1, len(whitener)))[0]
            patterns.append(pattern)
            strengths.append(np.square(whitened @ pattern).sum() / len(whitened) * (pattern**4).sum())
        return np.stack(patterns) @ whitener, np.array(strengths, float)

    def _select_deltas(self, group: IndexArray) -> Float32Array:
        return self._tested.deltas[np.isin(self._tested.clients, self._clients[group])]

    def _compute_reference(self, excluded: IndexArray) -> Float32Array:
        """Return the covariance of the clients that are not `excluded`, with half the weight on tested updates."""
        batches = [self._window] if self._tested is self._window else [self._window, self._tested]
        covariances = [
            batch.select_updates(~np.isin(batch.clients, self._clients[excluded])).compute_covariance()
            for batch in batches
        ]
        return np.asarray(np.mean(covariances, axis=0))

    def _average_energies(self, batch: DeltaBatch, direction: Float32Array) -> FloatArray:
        return self._average_by_client(batch, batch.compute_energies(direction))

    def _average_by_client(self, batch: DeltaBatch, values: Float32Array) -> FloatArray:
        indices = np.searchsorted(self._clients, batch.clients)
        return np.asarray(np.bincount(indices, values) / np.bincount(indices) + EPSILON)


def _split_top_group(energies: FloatArray, max_size: int) -> IndexArray:
    """Return the indices of the highest `energies`, split where the logarithms' means and neighbors differ most."""
    order = np.argsort(-energies)
    logarithms = np.log(energies[order])

    def measure_separation(size: int) -> float:
        mean_difference = logarithms[:size].mean() - logarithms[size:].mean()
        gap = logarithms[size - 1] - logarithms[size]
        return float(mean_difference * (size * (len(order) - size)) ** 0.25 + 2 * gap)

    return order[: max(range(1, max_size + 1), key=measure_separation)]
