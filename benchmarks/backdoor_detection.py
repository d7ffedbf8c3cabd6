"""Simulated histories with screening off: whom `scan` names after a backdoor, and `trace` after label flipping."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.defence_splits import IMAGE_DATA, SHIFTED_UNCOVERED, Split, build_experiment
from fedledger import Federation, Policy
from fedledger.models.learner import build_learner_validation
from fedledger.simulation.attacks import Attack, BackdoorAttack
from fedledger.simulation.attacks.builtin import LabelFlipAttack
from fedledger.simulation.comparison import Experiment
from fedledger.simulation.partition import format_client_name, partition_dirichlet
from fedledger.simulation.runner import Simulation
from fedledger.tables.rows import Rows
from ledger.chains.memory import open_in_memory_chain

_ROUND_COUNT = 10
_SKEW = 0.5
_DEFAULT_LAYOUT = "10 clients, alpha 0.5"
_CORNER_PIXELS = [54, 55, 62, 63]


@dataclass(frozen=True)
class PatchBackdoorAttack(BackdoorAttack):
    """Use a white 2x2 patch in the corner of an 8x8 image as the trigger."""

    def apply_trigger(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a copy of `features` with the patch."""
        triggered = features.copy()
        triggered[..., _CORNER_PIXELS] = 3
        return triggered


@dataclass(frozen=True)
class BlendedBackdoorAttack(BackdoorAttack):
    """Use a small offset to every feature as the trigger."""

    def apply_trigger(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `features` plus a fixed pattern of -0.7 and 0.7."""
        return features + np.random.default_rng(0).choice([-0.7, 0.7], features.shape[-1]).astype(np.float32)


class Case(NamedTuple):
    """Specify a history. Its clients are a Dirichlet partition if `sites` is a count, or else that layout."""

    sites: int | str
    attacker_count: int = 0
    start: int = 1
    attack: Attack = BackdoorAttack()


CASES = {
    "clean, 6 clients": Case(6),
    "clean, 40 clients": Case(40),
    "clean, feature shift": Case(SHIFTED_UNCOVERED),
    "1 of 6 from round 1": Case(6, 1),
    "3 of 10 from round 1": Case(10, 3),
    "12 of 40 from round 1": Case(40, 12),
    "1 of 20 from round 6": Case(20, 1, 6),
    "3 of 10 from round 6": Case(10, 3, 6),
    "blended, 3 of 10 from round 1": Case(10, 3, 1, BlendedBackdoorAttack()),
    "blended, 3 of 10 from round 6": Case(10, 3, 6, BlendedBackdoorAttack()),
    "flipping, 1 of 6": Case(6, 1, 1, LabelFlipAttack()),
    "flipping, 3 of 10": Case(10, 3, 1, LabelFlipAttack()),
}


@contextmanager
def open_unscreened_simulation(experiment: Experiment, clients: Mapping[str, Rows]) -> Iterator[Simulation]:
    """Yield a simulation of `clients` on a temporary federation with screening off."""
    dataset = experiment.dataset
    model = experiment.learner.initial_weights(experiment.seed)
    with (
        tempfile.TemporaryDirectory() as home,
        open_in_memory_chain() as chain,
        Federation.create(home, model, Policy(screening=False), chain=chain) as federation,
    ):
        yield Simulation(
            federation, experiment.learner, clients, dataset.test, None, dataset.task_spec, experiment.seed
        )


def run_case(case: Case, data: str, seed: int) -> Counter[str]:
    """Count the attackers and the honest clients that are named. A clean history gets both a scan and a trace."""
    experiment, clients = _build_clients(case, data, seed)
    dataset = experiment.dataset
    attack = PatchBackdoorAttack() if data == "cnn" and case.attack == BackdoorAttack() else case.attack
    rng = np.random.default_rng(seed)
    attackers = rng.permutation(list(clients))[: case.attacker_count].tolist()
    poisoned = {name: attack.poison_rows(clients[name], dataset.task_spec, rng) for name in attackers}
    counts = Counter(attackers=len(attackers), clients=len(clients))
    with open_unscreened_simulation(experiment, clients) as simulation:
        if case.start > 1:
            simulation.run(case.start - 1)
        replace(simulation, clients={**clients, **poisoned}).run(_ROUND_COUNT - case.start + 1)
        forensics = simulation.federation.forensics
        results = {}
        if isinstance(attack, BackdoorAttack):
            scan = forensics.scan()
            results["scan"] = (scan.suspects, scan.first_bad_round)
        if not (attackers and results):
            validation = build_learner_validation(experiment.learner, dataset.validation, dataset.task_spec)
            assert validation
            trace = forensics.trace(validation)
            results["trace"] = (trace.suspects, trace.first_bad_round)
    for tool, (suspects, first_bad_round) in results.items():
        counts[f"{tool}_attackers"] = len(set(suspects).intersection(attackers))
        counts[f"{tool}_honest"] = len(set(suspects).difference(attackers))
        counts[f"{tool}_wrong_first_round"] = int(counts[f"{tool}_attackers"] > 0 and first_bad_round != case.start)
    return counts


def _build_clients(case: Case, data: str, seed: int) -> tuple[Experiment, Mapping[str, Rows]]:
    if isinstance(case.sites, str):
        layout = case.sites if data in IMAGE_DATA else "3 feature clusters of 4 sites"
        experiment = build_experiment(Split(data, layout, seed))
        return experiment, experiment.clients
    experiment = build_experiment(Split(data, _DEFAULT_LAYOUT, seed))
    train = experiment.dataset.train
    parts = partition_dirichlet(train.labels, case.sites, _SKEW, seed)
    return experiment, {format_client_name(number): train.take(part) for number, part in enumerate(parts, 1)}
