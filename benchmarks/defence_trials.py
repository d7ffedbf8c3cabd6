"""Run one trial of the defence benchmark, and measure it against FedAvg over the honest clients alone."""

import time
from contextlib import nullcontext
from typing import NamedTuple

import msgspec

from benchmarks.defence_ablation import disable_signal
from benchmarks.defence_splits import SOURCES, Split, build_experiment
from fedledger import Policy
from fedledger.simulation.attacks import Adversary, TargetedFlipAttack
from fedledger.simulation.baselines import aggregate_fedavg
from fedledger.simulation.comparison import DEFENSES, HONEST_ONLY, NO_ATTACK, Defense, Experiment, TrialResult

ROUNDS = 20
ATTACKER_FRACTION = 0.3
TARGETED_FLIP = "targeted-flip"
_MIN_RELABELED_FRACTION = 0.1
_DEFENSES = DEFENSES | {
    "fedavg": Defense("fedavg", baseline_rule=aggregate_fedavg),
    "version-1": Defense("version-1", Policy(screening_version=1)),
}


class Trial(NamedTuple):
    """Identify one trial. `attack` is an `--attack` specification without its fraction."""

    split: Split
    attack: str
    defence: str
    disabled_signal: str | None = None


class Outcome(msgspec.Struct, frozen=True):
    """Hold one trial's measurements. Losses are percentage points below the honest-only reference."""

    result: TrialResult
    reference_percent: float
    loss: float
    """Of the target's recall under targeted flipping, of triggered accuracy under a backdoor, else of accuracy."""
    worst_round_loss: float
    """Of accuracy, in the round where that loss is greatest."""
    heavy_flippers: int
    """Targeted flippers that relabel at least `_MIN_RELABELED_FRACTION` of their rows."""
    heavy_flippers_caught: int
    cpu_seconds: float


def run_trial(trial: Trial) -> Outcome:
    """Run `trial`, and its honest-only reference unless this process has that cached."""
    start = time.process_time()
    experiment = build_experiment(trial.split)
    attack = _format_attack_spec(trial)
    defense = _DEFENSES[trial.defence]
    adversary = experiment.build_adversary(attack)
    with disable_signal(trial.disabled_signal) if trial.disabled_signal else nullcontext():
        run = experiment.train_model(defense, adversary, ROUNDS)
    reference_run = experiment.train_model(HONEST_ONLY, adversary, ROUNDS)
    result = experiment.evaluate_run(run, defense, attack, adversary)
    reference_percent = _get_attacked_percent(experiment.evaluate_run(reference_run, HONEST_ONLY, attack, adversary))
    round_losses = (
        100 * (expected["accuracy"] - actual["accuracy"])
        for expected, actual in zip(reference_run.test_by_round, run.test_by_round, strict=True)
    )
    heavy_flippers = _find_heavy_flippers(experiment, adversary)
    return Outcome(
        result,
        reference_percent,
        loss=reference_percent - _get_attacked_percent(result),
        worst_round_loss=max(round_losses),
        heavy_flippers=len(heavy_flippers),
        heavy_flippers_caught=len(heavy_flippers & run.quarantined),
        cpu_seconds=time.process_time() - start,
    )


def _format_attack_spec(trial: Trial) -> str:
    if trial.attack == NO_ATTACK:
        return NO_ATTACK
    kind, *options = trial.attack.split(":")
    if kind == TARGETED_FLIP and (column := SOURCES[trial.split.data].family_column):
        options.append(f"column={column}")
    return ":".join([kind, str(ATTACKER_FRACTION), *options])


def _get_attacked_percent(result: TrialResult) -> float:
    rates = (result.target_recall, result.triggered_accuracy, result.test["accuracy"])
    return 100 * next(rate for rate in rates if rate is not None)


def _find_heavy_flippers(experiment: Experiment, adversary: Adversary) -> set[str]:
    flip = adversary.find_attack(TargetedFlipAttack)
    return {
        name
        for name in adversary.attackers
        if flip and flip.select_source_rows(experiment.clients[name]).mean() >= _MIN_RELABELED_FRACTION
    }
