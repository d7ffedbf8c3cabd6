"""Scoring of one update from its stored signals, in integer arithmetic only, so that an audit repeats it exactly.

A penalty lowers the score, and so the client's reputation. A weight factor lowers only the weight in this round.
"""

from collections.abc import Iterator, Mapping

from fl_core.screening.api import CUSTOM_SIGNAL_PREFIX, ScreeningSettings, UpdateScore
from fl_core.screening.v1.scoring import apply_linear_threshold
from fl_core.screening.v2.directions import MAJORITY_DUPLICATE, NOT_DUPLICATE
from fl_core.screening.v2.norms import MAX_NORM_RATIO
from fl_core.screening.v2.parameters import WHITENESS_LIMIT
from fl_core.screening.v2.subspace import NORM_EXEMPT
from ledger.records.parts import MAX_SCORE, UNCLIPPED_SCALE
from ledger.records.reasons import Reason

Signals = Mapping[str, int]

FULL_WEIGHT = 1 << 40
# In doublings. Ten halvings reach the smallest share. A suspected backdoor gets more, because a little weight plants
# it: only a large `validation_weight` restores such a client.
MAX_VALIDATION_WEIGHT = 10
_HALVINGS = 10
_COLLUSION_HALVINGS = 17


def compute_score(signals: Signals, settings: ScreeningSettings) -> UpdateScore:
    """Compute an update's score, weight share and clipping factor. A missing signal has no effect."""
    penalties = sorted((item for item in _iter_penalties(signals, settings) if item[0] > 0), key=lambda item: -item[0])
    score = MAX_SCORE - min(MAX_SCORE, penalties[0][0]) if penalties else MAX_SCORE
    reasons = [reason for _, reason in penalties]
    weight, code = compute_prior_weight(signals, settings)
    if "validation_weight" in signals:
        # One added doubling, so that the ordinary variation between honest clients changes no weight.
        factor = max(_scale_by_doublings(FULL_WEIGHT, signals["validation_weight"] + 1000), _get_min_weight(settings))
        code = "reweighted" if factor < weight else code
        weight = weight * factor // FULL_WEIGHT
    if signals.get("duplicate_of", NOT_DUPLICATE) <= MAJORITY_DUPLICATE:
        weight = 0
        code = "majority_duplicate"
    share = max(1, min(MAX_SCORE, MAX_SCORE * weight // FULL_WEIGHT))
    if share < MAX_SCORE:
        reasons.append(Reason(code))
    scale = compute_scale(signals.get("norm_ratio", 0), settings)
    if scale < UNCLIPPED_SCALE:
        reasons.append(Reason("clipped", {"percent": 100 * scale // UNCLIPPED_SCALE}))
    return UpdateScore(score, share, scale, tuple(reasons))


def compute_scale(norm_ratio: int, settings: ScreeningSettings) -> int:
    """Return the clipping factor, in millionths."""
    if norm_ratio >= MAX_NORM_RATIO > settings.clip:
        return 0
    return UNCLIPPED_SCALE * settings.clip // max(settings.clip, norm_ratio)


def _iter_penalties(signals: Signals, settings: ScreeningSettings) -> Iterator[tuple[int, Reason]]:
    norm_ratio = signals.get("norm_ratio", 1000)
    whiteness = signals.get("whiteness", 0)
    if whiteness != NORM_EXEMPT:
        yield (
            apply_linear_threshold(norm_ratio, settings.size_limit),
            Reason("large_norm", {"ratio": (norm_ratio + 500) // 1000}),
        )
    if whiteness >= WHITENESS_LIMIT:
        # A norm far below the reference is a free rider's.
        deviation = max(norm_ratio, 1000**2 // 3 // max(1, norm_ratio))
        yield apply_linear_threshold(deviation, settings.size_limit // 4), Reason("noise")
    if signals.get("duplicate_of", NOT_DUPLICATE) >= 0:
        yield MAX_SCORE, Reason("duplicate")
    harm, harm_limit = _get_harm_and_limit(signals, settings)
    if "validation_weight" not in signals:
        yield apply_linear_threshold(harm, harm_limit), Reason("excess_loss")
    elif harm > 0:
        # An update that lowers the aggregate's loss is less suspect, and one that raises it more so.
        mitigation = max(-150, min(100, signals["validation_weight"] // 10))
        yield apply_linear_threshold(harm - mitigation, harm_limit), Reason("wrong_labels")
    for name in sorted(signals):
        if name.startswith(CUSTOM_SIGNAL_PREFIX):
            yield signals[name], Reason("custom", {"name": name.removeprefix(CUSTOM_SIGNAL_PREFIX)})


def compute_prior_weight(signals: Signals, settings: ScreeningSettings) -> tuple[int, str]:
    """Return the smallest weight factor before reweighting, out of `FULL_WEIGHT`, and its reason code."""
    # New inputs explain a large distance. Ordinary inputs make it more suspect, and at most double it.
    distance = signals.get("peer_distance", 0)
    distance = min(2 * distance, distance - signals.get("input_novelty", 0))
    distance_level = apply_linear_threshold(distance, settings.distance_limit)
    opposition_level = apply_linear_threshold(signals.get("opposition", 0), settings.opposition_limit)
    harm, harm_limit = _get_harm_and_limit(signals, settings)
    harm_level = apply_linear_threshold(harm, harm_limit * 2 // 5)
    factors = [
        (_scale_by_doublings(FULL_WEIGHT, -_HALVINGS * distance_level), "distant"),
        (FULL_WEIGHT - (FULL_WEIGHT - _get_min_weight(settings)) * opposition_level // 1000, "opposed"),
        (_scale_by_doublings(FULL_WEIGHT, -_HALVINGS * harm_level), "harmful"),
    ]
    # Only validation logits can show that a minority's shared inputs are legitimate, and restore its weight.
    if "validation_weight" in signals:
        collusion_level = apply_linear_threshold(signals.get("collusion", 0), settings.collusion_limit)
        factors.append((_scale_by_doublings(FULL_WEIGHT, -_COLLUSION_HALVINGS * collusion_level), "colluding"))
    return min(factors)


def _get_harm_and_limit(signals: Signals, settings: ScreeningSettings) -> tuple[int, int]:
    is_classifier = "validation_weight" in signals
    return signals.get("validation_harm", 0), settings.erosion_limit if is_classifier else settings.harm_limit


def _get_min_weight(settings: ScreeningSettings) -> int:
    return FULL_WEIGHT * max(1, 1000 - settings.setback_cut) // 1000


def _scale_by_doublings(value: int, thousandths: int) -> int:
    """Return `value` times two to the power of `thousandths` / 1000, interpolated linearly between powers of two."""
    doublings, fraction = divmod(max(-30_000, min(30_000, thousandths)), 1000)
    scaled = value * (1000 + fraction) // 1000
    return scaled << doublings if doublings >= 0 else scaled >> -doublings
