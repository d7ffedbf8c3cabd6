"""Calls into user code, for all screening versions: the models that it receives and the signals that it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fl_core.model.tensors import ReadOnlyWeights, is_statistic
from fl_core.screening.api import CUSTOM_SIGNAL_PREFIX, Candidate, Signal, SignalColumns, SignalInfo
from fl_core.screening.summary import Baseline
from ledger.errors import FedLedgerError
from ledger.records.metrics import MILLION

# A client's BatchNorm statistics fit only its own data, so they are evaluated at about their weight in an average.
_STATISTICS_FACTOR = 0.1


def iter_clipped_models(
    baseline: Baseline, base_weights: ReadOnlyWeights, candidates: Sequence[Candidate], clips: Sequence[int]
) -> Iterator[ReadOnlyWeights]:
    """Yield each update as it would be aggregated: scaled toward `base_weights` by its `clips` entry, in millionths."""
    tensor_factors = {name: _STATISTICS_FACTOR if is_statistic(name) else 1 for name in baseline.flat_weights}
    for candidate, clip in zip(candidates, clips, strict=True):
        weights = dict(candidate.load())
        for name, tensor_factor in tensor_factors.items():
            if (factor := tensor_factor * clip / MILLION) < 1:
                base = base_weights[name]
                updated = weights[name]
                weights[name] = np.asarray(
                    (1 - factor) * base.astype(float) + factor * updated.astype(float), base.dtype
                )
        yield weights


def order_tensors(baseline: Baseline, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return `candidates` with loaders that keep the model's tensor order. User code may access tensors by position."""
    return [replace(candidate, load=partial(_load_in_model_order, baseline, candidate)) for candidate in candidates]


def add_custom_signals(
    columns: SignalColumns, signals: Sequence[Signal], baseline: Baseline, candidates: Sequence[Candidate]
) -> list[SignalInfo]:
    """Measure `signals`, add their values to `columns`, and return their descriptions."""
    descriptions = []
    for signal in signals:
        descriptions.append(_describe_custom_signal(signal, columns))
        columns[descriptions[-1].name] = _measure_custom_signal(signal, baseline, candidates)
    return descriptions


def _load_in_model_order(baseline: Baseline, candidate: Candidate) -> ReadOnlyWeights:
    weights = candidate.load()
    return {name: weights[name] for name in baseline.weights}


def _describe_custom_signal(signal: Signal, existing_columns: SignalColumns) -> SignalInfo:
    name = signal.name
    version = signal.version
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 48 and type(version) is int):
        raise FedLedgerError(f"The signal {name!r} needs a name of 1 to 48 printable characters and a whole version.")
    if CUSTOM_SIGNAL_PREFIX + name in existing_columns:
        raise FedLedgerError(f"Two signals are named {name!r}. Rename one.")
    return SignalInfo(CUSTOM_SIGNAL_PREFIX + name, version, recomputable=False, tolerance=0)


def _measure_custom_signal(signal: Signal, baseline: Baseline, candidates: Sequence[Candidate]) -> list[int]:
    penalties = np.asarray(signal.measure(baseline, candidates))
    is_numeric = penalties.shape == (len(candidates),) and penalties.dtype.kind in "iuf"
    if not (is_numeric and np.all((penalties >= 0) & (penalties <= 1000))):
        raise FedLedgerError(
            f"The signal {signal.name!r} must return a number from 0 to 1000 for each of {len(candidates)} candidates."
        )
    return [round(penalty) for penalty in penalties.tolist()]
