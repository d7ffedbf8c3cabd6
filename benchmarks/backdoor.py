"""Simulated poisoning with screening off: whom scan and trace name, and what recovery leaves of a backdoor."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import click

from benchmarks.backdoor_detection import CASES, open_unscreened_simulation, run_case
from benchmarks.defence_splits import SOURCES, Split, build_experiment
from benchmarks.harness import json_option, print_results
from fedledger.models.learner import build_learner_validation
from fedledger.simulation.attacks import BackdoorAttack
from fedledger.simulation.comparison import HONEST_ONLY

_PARTS = ("detection", "incident")
_DETECTION_DATA = ("unsw", "cicids", "cnn")
_INCIDENT_DATA = ("unsw", "digits")
_INCIDENT_ROUND_COUNT = 20
_TRACED_ROW_COUNT = 100
_MAX_FURTHER_ROUND_COUNT = 10


def run_incident(data: str, seed: int, attack: str) -> dict[str, float]:
    """Plant a backdoor, trace it from triggered rows, recover without the suspects, and train on."""
    experiment = build_experiment(Split(data, "40 clients, alpha 0.5", seed))
    dataset = experiment.dataset
    learner = experiment.learner
    adversary = experiment.build_adversary(attack)
    attackers = set(adversary.attackers)
    backdoor = BackdoorAttack()
    triggered = backdoor.build_triggered_rows(dataset.test)
    clean = experiment.run_trial(HONEST_ONLY, attack, _INCIDENT_ROUND_COUNT)
    with open_unscreened_simulation(experiment, experiment.clients) as simulation:
        simulation.adversary = adversary
        federation = simulation.federation

        def measure_quality(stage: str) -> dict[str, float]:
            model = federation.model
            is_target = learner.predict(model, triggered.features).argmax(axis=1) == backdoor.target
            accuracy = simulation.evaluate_weights(model)["accuracy"]
            return {f"accuracy_{stage}": accuracy, f"trigger_{stage}": float(is_target.mean())}

        def count_suspects(tool: str, suspects: Sequence[str]) -> dict[str, float]:
            return {
                f"{tool}_attackers": len(attackers & set(suspects)),
                f"{tool}_honest": len(set(suspects) - attackers),
            }

        simulation.run(_INCIDENT_ROUND_COUNT)
        figures = {
            "attackers": len(attackers),
            "accuracy_clean": clean.test["accuracy"],
            "trigger_clean": clean.trigger,
        }
        figures |= measure_quality("poisoned") | count_suspects("scan", federation.forensics.scan().suspects)
        mispredicted = triggered.take(
            learner.predict(federation.model, triggered.features).argmax(axis=1) != triggered.labels
        )
        rows = build_learner_validation(learner, mispredicted.take(slice(_TRACED_ROW_COUNT)), dataset.task_spec)
        reference = build_learner_validation(learner, dataset.validation, dataset.task_spec)
        if rows is None:
            raise click.ClickException(f"With seed {seed}, the model of {data} mispredicts no triggered row.")
        figures |= count_suspects("trace_without_reference", federation.forensics.trace(rows).suspects)
        suspects = federation.forensics.trace(rows, reference=reference).suspects
        figures |= count_suspects("trace", suspects)
        # Recovery removes the suspects, as a user would: attackers that trace missed go on poisoning.
        if suspects:
            federation.forensics.recover(suspects, ban=True)
        figures |= measure_quality("recovered")
        round_count = 0
        while (
            round_count < _MAX_FURTHER_ROUND_COUNT
            and measure_quality("now")["accuracy_now"] < clean.test["accuracy"] - 0.01
        ):
            replace(simulation).run(1)
            round_count += 1
        return figures | measure_quality("final") | {"further_rounds": round_count}


def measure_incidents(data: str, seeds: Sequence[int], attack: str) -> dict[str, float]:
    """Return the sums of the client counts and the means of the other figures, over `seeds`."""
    runs = [run_incident(data, seed, attack) for seed in seeds]
    return {
        name: (sum if name.endswith(("attackers", "honest")) else fmean)(run[name] for run in runs) for name in runs[0]
    }


def measure_detection(data: str, seeds: Sequence[int]) -> dict[str, Counter[str]]:
    """Return each case's client counts, summed over `seeds`."""
    counts = {name: Counter[str]() for name in CASES}
    for seed in seeds:
        for name, case in CASES.items():
            counts[name].update(run_case(case, data, seed))
    return counts


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS, help="[default: all]")
@click.option("--data", "names", type=click.Choice(list(SOURCES)), multiple=True, help="[default: by part]")
@click.option("--seed", "seeds", type=int, multiple=True, default=[0], show_default=True)
@click.option("--attack", default="backdoor:0.15", show_default=True, help="The incident's attack.")
@json_option
def main(parts: Sequence[str], names: Sequence[str], seeds: Sequence[int], attack: str, as_json: bool) -> None:
    results: dict[str, object] = {}
    if "detection" in parts:
        results["detection"] = {data: measure_detection(data, seeds) for data in names or _DETECTION_DATA}
    if "incident" in parts:
        results["incident"] = {data: measure_incidents(data, seeds, attack) for data in names or _INCIDENT_DATA}
    print_results(results | {"cpu_minutes": time.process_time() / 60}, as_json)


if __name__ == "__main__":
    main()
