"""Projection of a model on the span of the retained clients' updates (recovery version 2, frozen).

The result is the origin plus a linear combination of retained updates, so it has no term of a removed update. Within
their span, the remaining clients' training determines the weights, and calibration rounds correct them. Outside it,
where a backdoor lies, their training would change nothing, so that component is dropped.

Like aggregation, it is bit-identical on every machine.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from fl_core.aggregation.changed_tensors import update_changed_tensors
from fl_core.aggregation.contribution import Contribution, FloatArray, to_dtype
from fl_core.aggregation.mean import compute_weighted_mean
from fl_core.aggregation.statistics import find_statistic_names
from fl_core.forensics.recovery import solve_least_squares
from fl_core.forensics.stored_round import StoredRound
from fl_core.model.finite_view import to_real
from fl_core.model.tensors import Weights, find_changed_names, is_float

_MAX_DIRECTIONS = 256
_MAX_CLIENT_POOLS = 16
# As many directions as parameters would span every model, and the projection would remove nothing.
_MIN_PARAMETERS_PER_DIRECTION = 16
# The coefficients are fitted on at most this many parameters, which bounds the memory for any model size.
_MAX_FITTED_PARAMETERS = 1 << 16
# A prime stride, so that the fitted parameters do not align with the dimensions of a tensor.
_SAMPLING_STRIDE = 2_654_435_761


@np.errstate(all="ignore")
def project_model(origin: Weights, target: Weights, rounds: Sequence[StoredRound]) -> Weights:
    """Return the model nearest to `target` that is `origin` plus a linear combination of the updates of `rounds`.

    A tensor that is equal in both models stays bit-identical. One that is not a trained parameter, such as a
    BatchNorm statistic or a counter, is the mean of the last round's updates.
    """
    rounds = [round_ for round_ in rounds if any(decision.weight for _, decision in round_.decided_entries)]
    if not rounds:
        return dict(origin)
    changed = find_changed_names(origin, target)
    parameters = sorted(
        name
        for name in changed - find_statistic_names(origin, target)
        if is_float(origin[name]) and np.isfinite(origin[name]).all()
    )
    model = dict(origin)
    if other_names := changed.difference(parameters):
        base = rounds[-1].read_base()
        whitelist = list(rounds[-1].build_whitelist(base).values())
        mean, _ = update_changed_tensors(base.weights, whitelist, _compute_mean_step, origin)
        model |= {name: mean[name] for name in other_names}
    for name, values in _project_parameters(origin, target, rounds, parameters).items() if parameters else ():
        model[name] = origin[name].copy()
        real_view = to_real(model[name])
        real_view[...] = to_dtype(values, real_view)
    return model


def _compute_mean_step(base: Weights, whitelist: Sequence[Contribution], _: Weights) -> tuple[Weights, None]:
    return {name: to_dtype(mean, base[name]) for name, mean in compute_weighted_mean(base, whitelist).items()}, None


def _project_parameters(origin: Weights, target: Weights, rounds: Sequence[StoredRound], names: list[str]) -> Weights:
    """Read the updates twice: to fit one coefficient per direction, and then to combine the directions."""
    result = _flatten_tensors(origin, names)
    fitted_indices = np.arange(min(result.size, _MAX_FITTED_PARAMETERS), dtype=np.int64)
    if result.size > _MAX_FITTED_PARAMETERS:
        fitted_indices = fitted_indices * _SAMPLING_STRIDE % result.size
    directions = _DirectionGrid(rounds, names, result.size)
    rows = np.zeros((directions.count + 1, len(fitted_indices)))
    for index, delta in directions.iter_deltas():
        rows[index] += delta[fitted_indices]
    rows[-1] = (_flatten_tensors(target, names) - result)[fitted_indices]
    coefficients = solve_least_squares(rows)
    for index, delta in directions.iter_deltas():
        result += delta * coefficients[index]
    boundaries = np.cumsum([to_real(origin[name]).size for name in names])[:-1]
    return dict(zip(names, np.split(result, boundaries), strict=True))


class _DirectionGrid:
    """Partition the updates by window of consecutive rounds and by pool of clients. Each cell is one direction."""

    def __init__(self, rounds: Sequence[StoredRound], names: list[str], parameter_count: int) -> None:
        self._rounds = rounds
        self._names = names
        clients = sorted(
            {entry.client for round_ in rounds for entry, decision in round_.decided_entries if decision.weight}
        )
        max_count = max(1, min(_MAX_DIRECTIONS, parameter_count // _MIN_PARAMETERS_PER_DIRECTION))
        self._pool_count = min(_MAX_CLIENT_POOLS, len(clients), max_count)
        self._window_count = min(len(rounds), max_count // self._pool_count)
        self._pools = {client: rank % self._pool_count for rank, client in enumerate(clients)}
        self.count = self._pool_count * self._window_count

    def iter_deltas(self) -> Iterator[tuple[int, FloatArray]]:
        """Yield, for each round and pool, the index of its direction and the pool's mean update minus the base."""
        for position, round_ in enumerate(self._rounds):
            window = position * self._window_count // len(self._rounds)
            decoder = round_.read_base()
            base = _select_real_tensors(decoder.weights, self._names)
            base_values = _flatten_tensors(base, self._names)
            whitelist = {
                client: update._replace(load=partial(self._load_update, update))
                for client, update in round_.build_whitelist(decoder).items()
            }
            for pool in range(self._pool_count):
                if updates := [update for client, update in whitelist.items() if self._pools[client] == pool]:
                    mean = _flatten_tensors(compute_weighted_mean(base, updates), self._names)
                    yield window * self._pool_count + pool, mean - base_values

    def _load_update(self, update: Contribution) -> Weights:
        return _select_real_tensors(update.load(), self._names)


def _select_real_tensors(weights: Weights, names: list[str]) -> Weights:
    return {name: to_real(weights[name]) for name in names}


def _flatten_tensors(weights: Weights, names: list[str]) -> FloatArray:
    return np.concatenate([to_real(weights[name]).reshape(-1).astype(np.float64) for name in names])
