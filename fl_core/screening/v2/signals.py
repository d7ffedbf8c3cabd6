"""The table of built-in signals, and the function that measures all signals of a round."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from fl_core.model.tensors import ReadOnlyWeights, is_statistic
from fl_core.screening.api import Candidate, ScreeningResult, ScreeningSettings, Signal, SignalInfo, to_signal_rows
from fl_core.screening.summary import Baseline
from fl_core.screening.user_code import add_custom_signals, iter_clipped_models, order_tensors
from fl_core.screening.v1.peer_statistics import compute_peer_mask
from fl_core.screening.v2.directions import find_duplicates, measure_disagreement, select_peers
from fl_core.screening.v2.norms import compute_norms, compute_size_factors, measure_norms
from fl_core.screening.v2.parameters import WHITENESS_LIMIT
from fl_core.screening.v2.scoring import compute_scale
from fl_core.screening.v2.subspace import measure_subspace_signals
from fl_core.screening.v2.validation_signals import measure_validation_signals
from fl_core.screening.validation import Validation
from fl_core.screening.validation_outputs import evaluate_models

_MAX_STATISTICS_UPDATES = 15

SIGNALS = {
    signal.name: signal
    for signal in (
        # The norm over the reference norm, in thousandths.
        SignalInfo("norm_ratio", 2, recomputable=True, tolerance=20),
        # The natural logarithm of the norm that is expected of this client, in thousandths.
        SignalInfo("reference_norm", 2, recomputable=True, tolerance=5),
        # The enrollment number of the client whose update this one copies, or a negative number.
        SignalInfo("duplicate_of", 2, recomputable=True, tolerance=0),
        # The effective rank of the update relative to white noise, in thousandths.
        SignalInfo("whiteness", 2, recomputable=True, tolerance=1),
        # The log ratio to the peers of the energy in input directions that most updates lack, in thousandths.
        SignalInfo("input_novelty", 2, recomputable=True, tolerance=5),
        # The strength of a sparse input direction that the client shares with a minority, in thousandths.
        SignalInfo("collusion", 2, recomputable=True, tolerance=5),
        # The log ratio to the peers of the median distance to other updates, in thousandths.
        SignalInfo("peer_distance", 2, recomputable=True, tolerance=5),
        # The negated sum of the coefficients that express the update by its peers' updates, in thousandths.
        SignalInfo("opposition", 2, recomputable=True, tolerance=5),
        # The next two follow from the stored validation outputs, and not from the updates alone.
        # The gain of a wrong class on the worst validation rows, or the excess loss, beyond the peers'.
        SignalInfo("validation_harm", 2, recomputable=False, tolerance=5),
        # The base-2 logarithm of the weight factor that minimizes the aggregate's validation loss, in thousandths.
        SignalInfo("validation_weight", 2, recomputable=False, tolerance=20),
    )
}


def measure_signals(
    baseline: Baseline,
    candidates: Sequence[Candidate],
    settings: ScreeningSettings,
    validation: Validation | None = None,
    extra: Sequence[Signal] = (),
) -> ScreeningResult:
    """Measure the built-in signals and the custom signals `extra` for each candidate."""
    if not candidates:
        return ScreeningResult([], [])
    duplicates = find_duplicates(baseline, candidates, compute_peer_mask(candidates), settings)
    peers = select_peers(candidates, duplicates)
    norms = compute_norms(candidates, peers)
    size_factors = compute_size_factors(candidates, norms, peers)
    subspace_columns = measure_subspace_signals(candidates, peers, baseline.parameter_count)
    is_white = np.array(subspace_columns["whiteness"]) >= WHITENESS_LIMIT
    columns = measure_norms(candidates, norms / size_factors, peers, is_white, settings)
    columns |= {"duplicate_of": duplicates, **subspace_columns}
    columns |= measure_disagreement(baseline, candidates, size_factors, peers)
    if validation is not None or extra:
        candidates = order_tensors(baseline, candidates)
    outputs = None
    if validation is not None:
        scales = [compute_scale(norm_ratio, settings) for norm_ratio in columns["norm_ratio"]]
        base = _use_median_statistics(baseline, candidates)
        models = chain([base], iter_clipped_models(baseline, base, candidates, scales))
        outputs = evaluate_models(validation, models, len(candidates) + 1)
    if outputs:
        columns |= measure_validation_signals(candidates, to_signal_rows(columns), outputs, settings)
    signals = [SIGNALS[name] for name in columns]
    signals += add_custom_signals(columns, extra, baseline, candidates)
    return ScreeningResult(signals, to_signal_rows(columns), bytes(outputs) if outputs else None)


def _use_median_statistics(baseline: Baseline, candidates: Sequence[Candidate]) -> ReadOnlyWeights:
    """Return the base model with the updates' median normalization statistics, which the aggregate's will be near."""
    names = [name for name in baseline.flat_weights if is_statistic(name)]
    if not names:
        return baseline.weights
    updates = (candidate.load() for candidate in candidates[:: -(-len(candidates) // _MAX_STATISTICS_UPDATES)])
    statistics = [[update[name].astype(float) for name in names] for update in updates]
    return dict(baseline.weights) | {
        name: np.asarray(np.median(values, axis=0), baseline.weights[name].dtype)
        for name, values in zip(names, zip(*statistics, strict=True), strict=True)
    }
