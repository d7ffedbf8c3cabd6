"""The table of built-in signals, and the function that measures all signals of a round.

This module stores `in_quarantine`: 1 if the client is in quarantine, else 0. The others are defined where they are
measured:

- `norms`: `size`, `reach`, `usual_size`, `outlier`, `clip`, `idle`, `weight_share`, `length`, `jump`, `known_length`.
- `sign_correlation`: `grain`, `learned`.
- `similarity`: `divergence`, `twin`, `twin_distance`, `copy`, `group`, `opposition`, `crowd`.
- `validation_signals`: `harm`, `loss_growth`, `erosion`, `margin_lost`, `inversion`, `setback`, `relief`, `overclaim`.
  These are asserted: an auditor has no validation set, and cannot recompute them.
"""

from collections.abc import Sequence

from fl_core.screening.api import (
    Candidate,
    ScreeningResult,
    ScreeningSettings,
    Signal,
    SignalInfo,
    to_signal_rows,
)
from fl_core.screening.summary import Baseline
from fl_core.screening.user_code import add_custom_signals, order_tensors
from fl_core.screening.v1.norms import measure_log_norms, measure_relative_norms
from fl_core.screening.v1.sign_correlation import measure_large_norm_updates
from fl_core.screening.v1.similarity import compute_directions, measure_opposition, measure_similarity
from fl_core.screening.v1.validation_signals import measure_validation_signals
from fl_core.screening.validation import Validation

# Norms come from BLAS, whose last bits vary between machines. Similarity is computed exactly.
_TOLERANCES = {"size": 50, "usual_size": 50, "outlier": 50, "clip": 200, "idle": 10, "opposition": 2, "weight_share": 0}
_TOLERANCES |= dict.fromkeys(("divergence", "twin", "twin_distance", "copy", "group", "grain", "crowd"), 0)
_TOLERANCES |= {"reach": 50, "length": 10, "jump": 10, "learned": 2, "known_length": 0, "in_quarantine": 0}
_ASSERTED_SIGNALS = ("harm", "loss_growth", "erosion", "margin_lost", "inversion", "setback", "relief", "overclaim")

BUILT_IN_SIGNALS = {
    name: SignalInfo(name, 1, recomputable=True, tolerance=tolerance) for name, tolerance in _TOLERANCES.items()
}
BUILT_IN_SIGNALS |= {name: SignalInfo(name, 1, recomputable=False, tolerance=0) for name in _ASSERTED_SIGNALS}


def measure_signals(
    baseline: Baseline,
    candidates: Sequence[Candidate],
    settings: ScreeningSettings,
    validation: Validation | None = None,
    extra: Sequence[Signal] = (),
) -> ScreeningResult:
    """Measure the built-in signals and the custom signals `extra` for each candidate.

    Recomputable values depend on neither `validation` nor `extra`, so an auditor needs neither.
    """
    if not candidates:
        return ScreeningResult([], [])
    directions = compute_directions([candidate.summary.sketch for candidate in candidates])
    columns = measure_similarity(baseline, candidates, directions, settings)
    columns |= measure_relative_norms(baseline, candidates, columns["divergence"], settings)
    columns |= measure_log_norms(candidates, settings) | measure_large_norm_updates(baseline, candidates)
    columns |= measure_opposition(candidates, directions)
    columns["in_quarantine"] = [int(candidate.quarantined) for candidate in candidates]
    if validation is not None or extra:
        candidates = order_tensors(baseline, candidates)
    if validation is not None:
        columns |= measure_validation_signals(baseline, candidates, columns["clip"], validation)
    signals = [BUILT_IN_SIGNALS[name] for name in columns]
    signals += add_custom_signals(columns, extra, baseline, candidates)
    return ScreeningResult(signals, to_signal_rows(columns))
