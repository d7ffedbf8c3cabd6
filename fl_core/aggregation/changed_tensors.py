"""Aggregation version 3: the rule and the server optimizer see only the tensors that an update changed.

Every other tensor stays bit-identical. The changed tensors are presented in a `FiniteView`. An element that is not
finite in the base model, such as a quantization observer's initial bound, has no delta to screen or clip. It takes the
median of the updates' finite values if most updates have one, so that a minority cannot remove a -inf mask.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fl_core.aggregation.contribution import Contribution, to_dtype
from fl_core.model.finite_view import FiniteView, to_real
from fl_core.model.tensors import Weights, find_changed_names, is_identical

type AggregationStep[State] = Callable[[Weights, Sequence[Contribution], Weights], tuple[Weights, State]]
"""Maps the base model, the whitelist and the starting model to the next model and any other result."""


def update_changed_tensors[State](
    base: Weights, whitelist: Sequence[Contribution], step: AggregationStep[State], start: Weights
) -> tuple[Weights, State]:
    """Run `step` on the tensors that `whitelist` changed from `base`. The other tensors keep their values in `start`.

    `step` must have no side effects: it runs a second time if it loads a
    later update that changes a tensor that the first one does not.
    """
    first_update = whitelist[0].load()
    whitelist = [whitelist[0]._replace(load=first_update.copy), *whitelist[1:]]
    changed = find_changed_names(base, first_update)
    while True:
        selection = _TensorSelection(base, changed)
        projected = [item._replace(load=partial(selection.load_update, item)) for item in whitelist]
        model, state = step(selection.project(base), projected, selection.project_start(start))
        if not selection.missed_names:
            break
        changed |= selection.missed_names
    model = selection.view.restore(model)
    _resolve_non_finite_elements(model, selection.view, whitelist)
    return {name: model[name] if name in changed else tensor.copy() for name, tensor in start.items()}, state


class _TensorSelection:
    """Project models onto the tensors `names`, and collect in `missed_names` the others that an update changes."""

    def __init__(self, base: Weights, names: set[str]) -> None:
        self._selected = {name: tensor for name, tensor in base.items() if name in names}
        self._omitted = {name: tensor for name, tensor in base.items() if name not in names}
        self._lock = threading.Lock()
        self.view = FiniteView(self._selected)
        self.missed_names: set[str] = set()

    def project(self, weights: Weights) -> Weights:
        return dict(self.view.project({name: weights[name] for name in self._selected}))

    def project_start(self, start: Weights) -> Weights:
        """A replayed model may still have a non-finite element that is finite in the round's base model."""
        projected = self.project(start)
        base = self.project(self._selected)
        return {
            name: tensor if tensor is base[name] else np.where(np.isfinite(tensor), tensor, base[name])
            for name, tensor in projected.items()
        }

    def load_update(self, contribution: Contribution) -> Weights:
        update = contribution.load()
        if not self._omitted and self.view.is_identity:
            return update
        missed_names = {name for name, tensor in self._omitted.items() if not is_identical(tensor, update[name])}
        with self._lock:
            self.missed_names |= missed_names
        return self.project(update)


@np.errstate(all="ignore")
def _resolve_non_finite_elements(model: Weights, view: FiniteView, whitelist: Sequence[Contribution]) -> None:
    if not view.masks:
        return
    rows: dict[str, list[np.ndarray]] = {name: [] for name in view.masks}
    for contribution in whitelist:
        update = contribution.load()
        for name, mask in view.masks.items():
            values = to_real(update[name])[mask]
            if np.isfinite(values).any():
                rows[name].append(values)
    for name, mask in view.masks.items():
        if 2 * len(rows[name]) <= len(whitelist):
            continue
        stacked = np.array(rows[name], np.float64)
        is_finite = np.isfinite(stacked)
        counts = is_finite.sum(axis=0)
        # Adding 0 maps -0 to +0, whose order in a sort differs between machines.
        ordered = np.sort(np.where(is_finite, stacked + 0.0, np.inf), axis=0)
        columns = np.arange(len(counts))
        medians = ordered[(counts - 1) // 2, columns] / 2 + ordered[counts // 2, columns] / 2
        tensor = to_real(model[name])
        tensor[mask] = np.where(2 * counts > len(whitelist), to_dtype(medians, tensor[mask]), tensor[mask])
