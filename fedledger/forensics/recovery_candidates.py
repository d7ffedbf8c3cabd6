"""Computation of a recovery's candidate models, and the choice among them."""

from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Literal, NamedTuple

from msgspec.structs import replace

from fedledger.forensics.quality import QualityComparison, compare_quality
from fedledger.forensics.recovery_plan import RecoveryPlan
from fedledger.forensics.stored_rounds import read_decisions
from fl_core.forensics.recipes import attach_version_2_recipe, compute_recovery
from fl_core.forensics.recovery import RebuiltCheckpoint
from fl_core.model import checkpoints, tensors
from fl_core.model.lineage import RecoveryRecipe
from fl_core.screening import Validation
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger
from ledger.rules.state import LedgerState

type CalibrationRounds = int | Literal["auto"]

_MAX_CALIBRATION_ROUNDS = 1_000_000
# "auto" selects one calibration round for this many rounds that retraining would repeat.
_ROUNDS_PER_CALIBRATION_ROUND = 4


@dataclass(frozen=True)
class RecoveryOptions:
    """The options of `Forensics.recover` that select and check the rebuilt model."""

    validation: Validation | None
    max_drop: float
    calibration_rounds: CalibrationRounds

    def __post_init__(self) -> None:
        if self.validation is not None and not isinstance(self.validation, Validation):
            raise FedLedgerError(f"validation must be a Validation, got {type(self.validation).__name__}.")
        if not isinstance(self.max_drop, Real) or not self.max_drop >= 0:
            raise FedLedgerError(f"max_drop must be a number of points from 0 up, got {self.max_drop!r}.")
        rounds = self.calibration_rounds
        if rounds != "auto" and not (type(rounds) is int and 0 <= rounds <= _MAX_CALIBRATION_ROUNDS):
            raise FedLedgerError(
                f'calibration_rounds must be "auto" or an integer from 0 to {_MAX_CALIBRATION_ROUNDS}, got {rounds!r}.'
            )


class RecoveryCandidate(NamedTuple):
    """A rebuilt checkpoint with its recipe. `quality` is None if there is no validation set."""

    rebuilt: RebuiltCheckpoint
    recipe: RecoveryRecipe
    quality: QualityComparison | None


def select_candidate(
    ledger: Ledger, state: LedgerState, plan: RecoveryPlan, options: RecoveryOptions
) -> RecoveryCandidate:
    """Return the model to propose for `plan`. Raise `FedLedgerError` if it is uncalibrated and exceeds `max_drop`.

    `state` has cached every round that this reads, so the home need not be locked.
    """
    if plan.omitted_rounds and not options.calibration_rounds:
        raise FedLedgerError(
            f"The updates of round {plan.omitted_rounds[0]} are pruned, or have variable shapes. Roll back to round "
            f"{plan.parent} instead, or recover with calibration rounds (--calibrate)."
        )
    best = min(
        _build_candidates(ledger, state, plan, options),
        key=lambda candidate: candidate.quality.drop if candidate.quality else 0,
    )
    round_count = options.calibration_rounds
    if round_count == "auto":
        is_complete = best.rebuilt.exact and not plan.omitted_rounds and not _exceeds_max_drop(best, options)
        round_count = 0 if is_complete else max(1, plan.retraining_round_count // _ROUNDS_PER_CALIBRATION_ROUND)
    if round_count:
        recipe = replace(best.recipe, version=2, calibration_rounds=round_count)
        return RecoveryCandidate(attach_version_2_recipe(best.rebuilt, recipe), recipe, best.quality)
    if best.quality and _exceeds_max_drop(best, options):
        unit = "points" if best.quality.metric == "accuracy" else "percent"
        raise FedLedgerError(
            f"Nothing was proposed. The rebuilt model has {best.quality.format_summary()}: {best.quality.drop:.1f} "
            f"{unit} worse, and max_drop is {options.max_drop:g}. Have the remaining clients train it with --calibrate "
            '(calibration_rounds="auto"), or accept it with a greater --max-drop.'
        )
    return best


def _build_candidates(
    ledger: Ledger, state: LedgerState, plan: RecoveryPlan, options: RecoveryOptions
) -> list[RecoveryCandidate]:
    """Return the candidates in order of preference.

    A projection keeps whatever the removed clients changed within the span of the other updates. Only training
    corrects that, so it is a candidate only if calibration rounds follow.
    """
    evidence = ledger.evidence

    def build_candidate(recipe: RecoveryRecipe) -> RecoveryCandidate:
        rebuilt = compute_recovery(state, evidence, partial(read_decisions, ledger), plan.parent, recipe)
        if options.validation is None:
            return RecoveryCandidate(rebuilt, recipe, None)
        head = checkpoints.load_model(evidence, checkpoints.get_checkpoint(state, plan.head))
        model = checkpoints.restore_tensor_order(evidence, rebuilt.checkpoint, tensors.decode(rebuilt.blobs[0]))
        return RecoveryCandidate(rebuilt, recipe, compare_quality(options.validation, head, model))

    projection_recipe = RecoveryRecipe(2, plan.sources, exact=False, target=plan.head)
    if options.calibration_rounds and plan.sources and not plan.is_replayable:
        return [build_candidate(projection_recipe)]
    replay = build_candidate(RecoveryRecipe(1, plan.sources, exact=False))
    if replay.rebuilt.exact or not options.calibration_rounds or not plan.sources:
        return [replay]
    return [build_candidate(projection_recipe), replay]


def _exceeds_max_drop(candidate: RecoveryCandidate, options: RecoveryOptions) -> bool:
    return candidate.quality is not None and candidate.quality.drop > options.max_drop
