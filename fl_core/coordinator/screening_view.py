"""Runs screening on the tensors that it can measure, while user code still receives the whole model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fl_core.model.codecs import PARTIAL_PREFIX
from fl_core.model.tensors import ReadOnlyWeights, find_changed_names
from fl_core.policy import Policy
from fl_core.screening import Baseline, Candidate, Signal, Validation, get_screening_version, summarize_update
from fl_core.screening.api import ScreeningResult


def screen_candidates(
    policy: Policy,
    baseline: Baseline,
    candidates: Sequence[Candidate],
    codecs: Iterable[str],
    validation: Validation | None = None,
    signals: Sequence[Signal] = (),
) -> ScreeningResult:
    """Measure the signals of `candidates` in the baseline's finite view.

    If any of the updates' `codecs` is partial, the built-in signals ignore the tensors that no candidate changed. They
    would otherwise sample a frozen model's largest matrices, and count its parameters.
    """
    screen = get_screening_version(policy.screening_version).measure_signals
    view = baseline.view
    has_partial_updates = any(codec.startswith(PARTIAL_PREFIX) for codec in codecs)
    if view.is_identity and not has_partial_updates:
        return screen(baseline, candidates, policy.thresholds, validation, signals)
    candidates = [replace(item, load=partial(_load_projected, baseline, item.load)) for item in candidates]
    signals = [_BoundSignal(signal, baseline, candidates) for signal in signals]
    whole_model = dict(baseline.weights)
    if validation:
        validation = validation.map_weights(lambda weights: view.restore(whole_model | dict(weights)))
    if has_partial_updates and (
        changed := {name for item in candidates for name in find_changed_names(whole_model, item.load())}
    ):
        baseline = Baseline({name: tensor for name, tensor in whole_model.items() if name in changed}, baseline.seed)
        candidates = [replace(item, summary=summarize_update(baseline, item.load())) for item in candidates]
    return screen(baseline, candidates, policy.thresholds, validation, signals)


def _load_projected(baseline: Baseline, load: Callable[[], ReadOnlyWeights]) -> ReadOnlyWeights:
    return baseline.view.project(load())


@dataclass(frozen=True)
class _BoundSignal:
    """A custom signal that measures against the whole model, whichever baseline screening passes to it."""

    signal: Signal
    baseline: Baseline
    candidates: Sequence[Candidate]

    @property
    def name(self) -> str:
        return self.signal.name

    @property
    def version(self) -> int:
        return self.signal.version

    def measure(self, baseline: Baseline, candidates: Sequence[Candidate]) -> Sequence[int]:
        return self.signal.measure(self.baseline, self.candidates)
