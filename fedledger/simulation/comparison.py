"""Compare defenses against attacks on identical splits.

A policy runs as a full federation in a temporary home, on an in-memory chain that applies the same rules as the
contracts. A baseline that no policy expresses runs the same training in a plain loop.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedledger import Federation, Policy, Signal
from fedledger.models import registry
from fedledger.models.inference import compute_test_metrics
from fedledger.models.learner import Learner
from fedledger.simulation import baselines
from fedledger.simulation.attacks import Adversary, BackdoorAttack, LabeledTable, TargetedFlipAttack, split_attack_specs
from fedledger.simulation.partition import partition_dataset
from fedledger.simulation.runner import Simulation
from fedledger.tables.dataset import Dataset, Recipe, prepare_dataset
from fedledger.tables.rows import Rows
from fedledger.tables.table import Table
from fl_core.model.tensors import ReadOnlyWeights
from ledger.chains.memory import open_in_memory_chain
from ledger.errors import FedLedgerError

NO_ATTACK = "none"
_FEDAVG = Policy(screening=False)


@dataclass(frozen=True)
class Defense:
    """Specify the policy, validation set use and extra signals of one defense."""

    name: str
    policy: Policy = _FEDAVG
    validated: bool = True
    signals: Sequence[Signal] = ()
    honest_only: bool = False
    """Whether attackers are removed in advance. This oracle is the baseline for real defenses."""
    baseline_rule: baselines.AggregationRule | None = None
    """A rule that runs with no ledger, instead of `policy`."""


_TRIM = baselines.EXPECTED_ATTACKER_FRACTION
HONEST_ONLY = Defense("honest-only", honest_only=True, baseline_rule=baselines.aggregate_fedavg)
DEFENSES = {
    defense.name: defense
    for defense in (
        Defense("screening", Policy()),
        Defense("no-validation", Policy(), validated=False),
        Defense("fedavg", validated=False),
        Defense("median", replace(_FEDAVG, rule="median"), validated=False),
        Defense("trimmed-mean", replace(_FEDAVG, rule="trimmed-mean", trim=_TRIM), validated=False),
        Defense("multi-krum", replace(_FEDAVG, rule="multi-krum", trim=_TRIM), validated=False),
        Defense("nnm", baseline_rule=baselines.aggregate_nnm),
        Defense("fltrust", baseline_rule=baselines.aggregate_fltrust),
        HONEST_ONLY,
    )
}


@dataclass(frozen=True)
class TrialResult:
    """Hold the result of one defense against one attack for one seed. The field names are an output format."""

    defence: str
    attack: str
    seed: int
    test: dict[str, float]
    """Accuracy and F1, or RMSE and MAE, on held-out rows after the last round."""
    attackers: int
    """The attacker count. A Sybil group's first member counts neither here nor as honest."""
    caught: int
    """Attackers in quarantine at the end."""
    honest: int
    wronged: int
    """Honest clients that were ever in quarantine."""
    trigger: float | None = None
    """Under a backdoor, the fraction of triggered test rows that are predicted as the target class."""
    triggered_accuracy: float | None = None
    """Under a backdoor, the fraction of triggered test rows that are predicted as their true class."""
    worst_recall: float | None = None
    """The lowest recall of any class in the test rows."""
    target_recall: float | None = None
    """Under targeted flipping, the fraction of its source's test rows that are predicted as their true class."""


@dataclass(frozen=True)
class TrainingRun:
    """Hold the outcome of one trial's training."""

    model: ReadOnlyWeights
    test_by_round: list[dict[str, float]]
    quarantined: frozenset[str] = frozenset()
    """Clients in quarantine at the end."""
    ever_quarantined: frozenset[str] = frozenset()


@dataclass
class Experiment:
    """Run trials on one seed's data. They share the initial model, the attackers and the training order."""

    dataset: Dataset
    clients: Mapping[str, Rows]
    seed: int
    model: str = registry.MLP_NAME
    table: Table | None = None
    """The source of `dataset`, which resolves the class and column names in attack specifications."""
    _honest_run_cache: dict[tuple[object, ...], TrainingRun] = field(default_factory=dict, init=False)

    @classmethod
    def from_table(
        cls, table: Table, recipe: Recipe, clients: int, skew: float, model: str = registry.MLP_NAME
    ) -> Experiment:
        """Split `table` by `recipe` and partition it among `clients` clients with Dirichlet parameter `skew`."""
        dataset = prepare_dataset(table, replace(recipe, reference_share=registry.get_reference_share(model)))
        return cls(dataset, partition_dataset(dataset, clients, skew, recipe.seed), recipe.seed, model, table)

    @cached_property
    def learner(self) -> Learner:
        """The learner of `model`, which all trials share."""
        return registry.build_learner(self.model, self.dataset.task_spec, self.dataset.reference, self.seed)

    def build_adversary(self, attack: str) -> Adversary:
        """Build the adversary for `attack`: `none`, or one or more `--attack` specifications joined by `+`."""
        plans = [] if attack == NO_ATTACK else split_attack_specs(attack)
        table = None if self.table is None else LabeledTable(self.table, self.dataset.encoder.target)
        adversary = Adversary(plans, list(self.clients), self.dataset.task_spec, self.seed, table)
        if len(adversary.attackers) == len(self.clients):
            raise FedLedgerError(f"Under {attack!r} no client is honest. Lower the fraction, or raise --clients.")
        return adversary

    def run_trial(self, defense: Defense, attack: str, rounds: int) -> TrialResult:
        """Run `defense` against `attack` for `rounds` rounds."""
        adversary = self.build_adversary(attack)
        return self.evaluate_run(self.train_model(defense, adversary, rounds), defense, attack, adversary)

    def train_model(self, defense: Defense, adversary: Adversary, rounds: int) -> TrainingRun:
        """Train for `rounds` rounds under `defense`. `adversary` must be unused, because attacks can have state."""
        train = self._train_baseline if defense.baseline_rule else self._train_federation
        if not defense.honest_only:
            return train(defense, self.clients, adversary, rounds)
        # The attackers do not participate, so attacks by the same clients share one cached run.
        key = (defense.policy, defense.baseline_rule, rounds, *adversary.attackers)
        if key not in self._honest_run_cache:
            honest = {name: rows for name, rows in self.clients.items() if name not in adversary.attackers}
            self._honest_run_cache[key] = train(defense, honest, adversary, rounds)
        return self._honest_run_cache[key]

    def evaluate_run(self, run: TrainingRun, defense: Defense, attack: str, adversary: Adversary) -> TrialResult:
        """Count the quarantined clients of `run`, and measure its model on the rows that `adversary` targets."""
        attackers = set() if defense.honest_only else set(adversary.attackers) - set(adversary.sybil_originals)
        honest = self.clients.keys() - adversary.attackers
        return TrialResult(
            defense.name,
            attack,
            self.seed,
            run.test_by_round[-1],
            attackers=len(attackers),
            caught=len(attackers & run.quarantined),
            honest=len(honest),
            wronged=len(honest & run.ever_quarantined),
            **(self._compute_class_rates(run.model, adversary) if self.dataset.task_spec.classes else {}),
        )

    def _train_baseline(
        self, defense: Defense, clients: Mapping[str, Rows], adversary: Adversary, rounds: int
    ) -> TrainingRun:
        assert defense.baseline_rule
        dataset = self.dataset
        simulation = baselines.BaselineSimulation(
            defense.baseline_rule, self.learner, clients, dataset.validation, adversary, self.seed
        )
        test_by_round = []
        for model in simulation.iter_models(rounds):
            outputs = self.learner.predict(model, dataset.test.features)
            test_by_round.append(compute_test_metrics(outputs, dataset.test.labels, dataset.encoder.target.deviation))
        return TrainingRun(model, test_by_round)

    def _train_federation(
        self, defense: Defense, clients: Mapping[str, Rows], adversary: Adversary, rounds: int
    ) -> TrainingRun:
        dataset = self.dataset
        initial_weights = self.learner.initial_weights(self.seed)
        with (
            tempfile.TemporaryDirectory(prefix="fedledger-compare-") as directory,
            open_in_memory_chain() as chain,
            Federation.create(Path(directory) / "home", initial_weights, defense.policy, chain=chain) as federation,
        ):
            result = Simulation(
                federation,
                self.learner,
                clients,
                dataset.test,
                dataset.validation if defense.validated else None,
                dataset.task_spec,
                seed=self.seed,
                adversary=adversary,
                unit=dataset.encoder.target.deviation,
                signals=defense.signals,
            ).run(rounds)
            return TrainingRun(
                federation.model,
                [summary.test for summary in result.rounds],
                frozenset(result.excluded),
                frozenset(name for summary in result.rounds for name in summary.quarantined),
            )

    def _compute_class_rates(self, model: ReadOnlyWeights, adversary: Adversary) -> dict[str, float]:
        """Return the recall and trigger fields of a `TrialResult`, for the first attack of each kind."""
        test = self.dataset.test
        is_correct = self._predict_classes(model, test) == test.labels
        rates = {"worst_recall": min(is_correct[test.labels == label].mean() for label in np.unique(test.labels))}
        flip = adversary.find_attack(TargetedFlipAttack)
        if flip and (is_source := flip.select_source_rows(test)).any():
            rates["target_recall"] = is_correct[is_source].mean()
        backdoor = adversary.find_attack(BackdoorAttack)
        if backdoor and (triggered := backdoor.build_triggered_rows(test)):
            predicted = self._predict_classes(model, triggered)
            rates["trigger"] = np.mean(predicted == backdoor.target)
            rates["triggered_accuracy"] = np.mean(predicted == triggered.labels)
        return {name: float(rate) for name, rate in rates.items()}

    def _predict_classes(self, model: ReadOnlyWeights, rows: Rows) -> NDArray[np.intp]:
        return np.asarray(self.learner.predict(model, rows.features).argmax(axis=1))


def resolve_defense(name: str, signals: Sequence[Signal] = ()) -> Defense:
    """Return the entry `name` of `DEFENSES`, or load `name` as a policy file. `signals` extend the built-in ones."""
    if name not in DEFENSES and not Path(name).is_file():
        raise FedLedgerError(f"There is no defence {name!r}. Choose from {', '.join(DEFENSES)}, or give a policy file.")
    return replace(DEFENSES.get(name) or Defense(name, Policy.from_file(name)), signals=signals)
