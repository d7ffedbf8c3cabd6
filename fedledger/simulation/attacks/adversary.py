"""Select the attackers, and apply their attacks in each round."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedledger.models.learner import UnsignedUpdate
from fedledger.simulation.attacks.base import AttackContext
from fedledger.simulation.attacks.builtin import SybilAttack
from fedledger.simulation.attacks.masks import MASKS
from fedledger.simulation.attacks.plans import AttackPlan, parse_attack_plan
from fedledger.simulation.attacks.targeted import LabeledTable
from fedledger.simulation.training import RoundTrainer
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.model.tensors import ReadOnlyWeights
from ledger.errors import FedLedgerError

# Identifiers of independent random streams, all distinct from the stream that splits the data.
_SELECTION_STREAM = 101
_ROWS_STREAM = 102
_UPDATES_STREAM = 103


class Adversary:
    """Assign attacks to clients and apply them.

    `names` lists all clients in enrollment order. The same `names` and `seed` select the same attackers. `table`
    resolves the class and column names in `specs`.
    """

    def __init__(
        self,
        specs: Sequence[str | AttackPlan],
        names: Sequence[str],
        task_spec: TaskSpec,
        seed: int,
        table: LabeledTable | None = None,
    ) -> None:
        self._task_spec = task_spec
        self._seed = seed
        self._client_indices = {name: index for index, name in enumerate(names)}
        self.groups: list[tuple[AttackPlan, list[str]]] = []
        """Each plan with its own attackers, in enrollment order."""
        unassigned = np.random.default_rng([seed, _SELECTION_STREAM]).permutation(len(names)).tolist()
        for plan in (parse_attack_plan(spec, table) if isinstance(spec, str) else spec for spec in specs):
            count = max(1, int(plan.fraction * len(names) + 0.5)) if plan.fraction else 0
            if count > len(unassigned):
                raise FedLedgerError(f"The attacks need more than all {len(names)} clients. Lower their fractions.")
            self.groups.append((plan, [names[index] for index in sorted(unassigned[:count])]))
            unassigned = unassigned[count:]
        self.attackers = sorted(
            (name for _, group in self.groups for name in group), key=self._client_indices.__getitem__
        )
        self.sybil_originals = [
            name for plan, group in self.groups if isinstance(plan.attack, SybilAttack) for name in group[:1]
        ]
        """The first member of each Sybil group. It sends an unmodified update, which the others copy."""

    def find_attack[T](self, attack_class: type[T]) -> T | None:
        """Return the first attack that is an instance of `attack_class`, if any."""
        return next((plan.attack for plan, _ in self.groups if isinstance(plan.attack, attack_class)), None)

    def poison_rows(self, round_number: int, rows: Mapping[str, Rows]) -> dict[str, Rows]:
        """Return `rows` with each active attacker's training rows poisoned."""
        poisoned = dict(rows)
        for plan, group in self._get_active_groups(round_number, rows):
            for name in group:
                rng = np.random.default_rng([self._seed, _ROWS_STREAM, self._client_indices[name]])
                poisoned[name] = plan.attack.poison_rows(rows[name], self._task_spec, rng)
        return poisoned

    def train_clients(
        self, trainer: RoundTrainer, base: ReadOnlyWeights, clients: Mapping[str, Rows]
    ) -> dict[str, UnsignedUpdate]:
        """Train `clients` from `base`, and return their updates with each active attack applied."""
        updates = trainer.train_clients(base, self.poison_rows(trainer.round_number, clients))
        attackers = set(self.attackers)
        honest = [update for name, update in updates.items() if name not in attackers]
        rng = np.random.default_rng([self._seed, _UPDATES_STREAM, trainer.round_number])
        for plan, group in self._get_active_groups(trainer.round_number, clients):
            clean_rows = {name: clients[name] for name in group}
            context = AttackContext(base, honest, rng, self._task_spec, clean_rows, replace(trainer, privacy=None))
            forged = plan.attack.poison_updates([updates[name] for name in group], context)
            if len(forged) != len(group):
                raise FedLedgerError(
                    f"{type(plan.attack).__name__} returned {len(forged)} updates. "
                    f"Return one for each of the {len(group)} attackers."
                )
            if plan.mask:
                forged = MASKS[plan.mask](forged, context, plan.mask_scale)
            updates.update(zip(group, forged, strict=True))
        return updates

    def _get_active_groups(
        self, round_number: int, participants: Mapping[str, object]
    ) -> list[tuple[AttackPlan, list[str]]]:
        groups = [(plan, [name for name in group if name in participants]) for plan, group in self.groups]
        return [(plan, group) for plan, group in groups if group and plan.is_active(round_number)]
