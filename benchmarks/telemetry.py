"""Telemetry trust on the real rooms of KETI, with simulated attacks: detection, an ablation, and time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import cycle, islice

import click
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import get_data_directory, json_option, print_results
from benchmarks.telemetry_attacks import Rng, inject_disguised_false_data, inject_false_data, inject_noise
from fedledger.telemetry.frames import (
    FRAME_LENGTH,
    BoolArray,
    FloatArray,
    Series,
    count_baseline_frames,
    split_into_frames,
)
from fedledger.telemetry.reading import read_fleet
from fedledger.telemetry.trust import (
    TRUST_COMPONENTS,
    TrustSettings,
    compute_component_probabilities,
    compute_trust_history,
    score_fleet,
)

Fleet = dict[str, Series]
Attack = Callable[[FloatArray, slice, Rng], FloatArray]

SETTINGS = TrustSettings()
ATTACKS: dict[str, Attack] = {"noise": inject_noise, "false data": inject_false_data}
ATTACK_FRAMES = 100
# (devices, attacked). One room of 32 is already 3%, so the 1% fleet repeats rooms.
FLEET_SIZES = {
    "1% (replayed)": (100, 1),
    "3%": (32, 1),
    "9%": (32, 3),
    "19%": (32, 6),
    "31%": (32, 10),
    "41%": (32, 13),
}
DEFAULT_RULE = "all three parts"
COMPONENT_WEIGHTS = {
    DEFAULT_RULE: np.array(SETTINGS.weights),
    **{f"{component} alone": row for component, row in zip(TRUST_COMPONENTS, np.eye(3), strict=True)},
    **{f"without {component}": 1 - row for component, row in zip(TRUST_COMPONENTS, np.eye(3), strict=True)},
}
TIMED_FRAMES = 40


@dataclass(frozen=True)
class TrialResult:
    """The output of one detection rule for one device in one trial."""

    room: str
    trust: FloatArray  # in the attacked frames, or for an honest device in all frames after the baseline
    pruned: BoolArray
    attacked: bool


@dataclass
class TrialRunner:
    rooms: Fleet
    rng: Rng
    results: dict[str, list[TrialResult]] = field(default_factory=dict)

    def run_trial(self, attack: Attack, device_count: int, attacked_count: int, sensor: int | None = None) -> None:
        room_names = list(islice(cycle(self.rng.permutation(list(self.rooms))), device_count))
        fleet = {str(number): self.rooms[name] for number, name in enumerate(room_names)}
        onsets = {}
        for number in range(attacked_count):
            fleet[str(number)], onsets[number] = _inject_attack(fleet[str(number)], attack, self.rng, sensor)
        frames = split_into_frames(fleet, SETTINGS.baseline)
        probabilities = compute_component_probabilities(frames, SETTINGS.wavelet)
        frame_scores = {
            rule: np.average(probabilities, axis=1, weights=weights) for rule, weights in COMPONENT_WEIGHTS.items()
        }
        frame_scores["z-score rule"] = np.concatenate([_apply_three_sigma_rule(series) for series in fleet.values()])
        for rule, values in frame_scores.items():
            trust, pruned = compute_trust_history(frames, values, SETTINGS)
            for number, name in enumerate(room_names):
                device_frames = np.flatnonzero(frames.device == number)
                rows = (
                    device_frames[onsets[number] :][:ATTACK_FRAMES]
                    if number in onsets
                    else device_frames[~frames.baseline[device_frames]]
                )
                self.results.setdefault(rule, []).append(TrialResult(name, trust[rows], pruned[rows], number in onsets))


def _inject_attack(series: Series, attack: Attack, rng: Rng, sensor: int | None) -> tuple[Series, int]:
    max_onset = len(series.values) // FRAME_LENGTH - ATTACK_FRAMES
    onset = int(rng.integers(count_baseline_frames(series, SETTINGS.baseline), max_onset + 1))
    rows = slice(onset * FRAME_LENGTH, (onset + ATTACK_FRAMES) * FRAME_LENGTH)
    columns = slice(None) if sensor is None else slice(sensor, sensor + 1)
    values = series.values.copy()
    values[rows, columns] = attack(series.values, rows, rng)[:, columns]
    return Series(values, series.times), onset


def _apply_three_sigma_rule(series: Series) -> FloatArray:
    """Return 1 for each frame whose readings are all within 3 standard deviations of the baseline mean, else 0."""
    baseline = series.values[: count_baseline_frames(series, SETTINGS.baseline) * FRAME_LENGTH]
    deviation = baseline.std(axis=0)
    is_normal = ((np.abs(series.values - baseline.mean(axis=0)) <= 3 * deviation) | (deviation == 0)).all(axis=1)
    frames: FloatArray = (
        is_normal[: len(is_normal) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH).all(axis=1) * 1.0
    )
    return frames


def _compute_metrics(results: Iterable[TrialResult]) -> dict[str, object]:
    results = list(results)
    attacked = [result for result in results if result.attacked]
    honest = [result for result in results if not result.attacked]
    delays = [result.pruned.argmax() + 1 for result in attacked if result.pruned.any()]
    labels = np.concatenate([np.full(len(result.trust), result.attacked) for result in results])
    return {
        "attacks": len(attacked),
        "found": len(delays) / len(attacked),
        "honest devices": len(honest),
        "honest ever pruned": float(np.mean([result.pruned.any() for result in honest])),
        "median delay (frames)": float(np.median(delays)) if delays else None,
        "AUC over frames": float(roc_auc_score(labels, -np.concatenate([result.trust for result in results]))),
    }


def _pool_results(trials: Iterable[TrialRunner], rule: str = DEFAULT_RULE) -> list[TrialResult]:
    return [result for trial in trials for result in trial.results[rule]]


def measure_detection(rooms: Fleet, repeats: int, rng: Rng) -> dict[str, object]:
    def run_trials(
        attack: Attack, devices: int, attacked: int, trial_count: int, sensor: int | None = None
    ) -> TrialRunner:
        trials = TrialRunner(rooms, rng)
        for _ in range(trial_count):
            trials.run_trial(attack, devices, attacked, sensor)
        return trials

    held_out_rooms = set(list(rooms)[1::2])
    metrics: dict[str, object] = {}
    for attack_name, attack in ATTACKS.items():
        trials_by_share = {share: run_trials(attack, *size, repeats) for share, size in FLEET_SIZES.items()}
        metrics[attack_name] = {
            "all fleets": _compute_metrics(_pool_results(trials_by_share.values())),
            "rooms not used in design": _compute_metrics(
                result for result in _pool_results(trials_by_share.values()) if result.room in held_out_rooms
            ),
            "by share attacked": {
                share: _compute_metrics(_pool_results([trials])) for share, trials in trials_by_share.items()
            },
            "ablation": {
                rule: _compute_metrics(_pool_results(trials_by_share.values(), rule))
                for rule in trials_by_share["3%"].results
            },
            "five rooms, one attacked": _compute_metrics(_pool_results([run_trials(attack, 5, 1, 5 * repeats)])),
            "one sensor only": {
                name: _compute_metrics(_pool_results([run_trials(attack, 32, 10, 2, sensor)]))
                for sensor, name in enumerate(("co2", "humidity", "light", "motion", "temperature"))
            },
        }
    metrics["false data with the sensor's jitter"] = _compute_metrics(
        _pool_results([run_trials(inject_disguised_false_data, 32, 6, repeats)])
    )
    return metrics


def measure_scaling(rooms: Fleet, max_devices: int) -> dict[str, object]:
    rows = slice(TIMED_FRAMES * FRAME_LENGTH)
    truncated_rooms = [
        Series(room.values[rows], None if room.times is None else room.times[rows]) for room in rooms.values()
    ]
    score_fleet({"warm-up": truncated_rooms[0]})
    metrics: dict[str, object] = {}
    for devices in (max_devices // 25, max_devices // 5, max_devices):
        fleet = {str(number): truncated_rooms[number % len(truncated_rooms)] for number in range(devices)}
        start = time.process_time()
        score_fleet(fleet)
        cpu_seconds = time.process_time() - start
        metrics[f"{devices} devices"] = {"CPU seconds": cpu_seconds, "ms a device": 1000 * cpu_seconds / devices}
    return metrics


@click.command(help=__doc__)
@click.option("--repeats", type=click.IntRange(1), default=5, help="Trials for each attack and fleet.")
@click.option("--devices", type=click.IntRange(25), default=25_000, help="The largest fleet to time.")
@click.option("--seed", type=click.IntRange(0), default=0)
@json_option
def main(repeats: int, devices: int, seed: int, as_json: bool) -> None:
    rooms = read_fleet(sorted((get_data_directory() / "keti").glob("*.csv.gz")))
    metrics = measure_detection(rooms, repeats, np.random.default_rng(seed))
    print_results(
        {**metrics, f"time (replayed rooms, {TIMED_FRAMES} frames each)": measure_scaling(rooms, devices)}, as_json
    )


if __name__ == "__main__":
    main()
