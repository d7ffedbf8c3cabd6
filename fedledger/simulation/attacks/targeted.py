"""Implement targeted label flipping, and resolve the class and subgroup names that select its rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedledger.simulation.attacks.base import Attack
from fedledger.tables.encoding import TargetEncoder, normalize_label
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.table import Table, find_canonical_spellings, map_distinct
from ledger.errors import FedLedgerError

_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class TargetedFlipAttack(Attack):
    """Give a fraction `strength` of the `source` rows the label `target`, and leave all other rows unchanged."""

    strength: float = 1.0
    source: int | NDArray[np.bool_] = 1
    """A class index, or a subgroup as a mask over the table's rows."""
    target: int = 0

    def select_source_rows(self, rows: Rows) -> NDArray[np.bool_]:
        """Return a mask of the `rows` that are in `source` and whose label is not `target`."""
        is_source = rows.labels == self.source if isinstance(self.source, int) else self.source[rows.table_indices]
        return np.asarray(is_source & (rows.labels != self.target))

    def poison_rows(self, rows: Rows, problem: TaskSpec, random: np.random.Generator) -> Rows:
        """Return `rows` with the source rows relabeled."""
        is_flipped = self.select_source_rows(rows) & (random.random(len(rows)) < self.strength)
        return Rows(rows.features, np.where(is_flipped, self.target, rows.labels))


@dataclass(frozen=True)
class LabeledTable:
    """Resolve an attack's class and subgroup names against `table`, whose label column `labels` encodes."""

    table: Table
    labels: TargetEncoder

    def find_class(self, name: str) -> int:
        """Return the index of the class `name`."""
        self._require_classes()
        return _find_name(name, self.labels.classes, self.labels.name)

    def find_source(self, name: str | None, column: str | None, target: int) -> NDArray[np.bool_]:
        """Return a mask of the table's rows whose `column` is `name`, excluding those of the class `target`.

        `column` defaults to the label column, and `name` to its most frequent value outside the class `target`.
        """
        self._require_classes()
        column = self.labels.name if column is None else self.table.resolve_column(column)
        texts = self.table.get_text(column)
        keys = map_distinct(normalize_label, texts, object)
        is_eligible = self.labels.encode(self.table) != target
        if name is None:
            name = Counter(keys[is_eligible].tolist()).most_common(1)[0][0]
        values = sorted(find_canonical_spellings(texts, normalize_label).values())
        is_source = is_eligible & (keys == normalize_label(values[_find_name(name, values, column)]))
        if not is_source.any():
            raise FedLedgerError(
                f"Every row whose '{column}' is '{name}' already has the target class "
                f"'{self.labels.classes[target]}'. Choose another source= or target=."
            )
        return np.asarray(is_source)

    def _require_classes(self) -> None:
        if not self.labels.classes:
            raise FedLedgerError("A targeted attack needs classes, and this is a regression task. Use label-flip.")


def _find_name(name: str, values: Sequence[str], column: str) -> int:
    keys = [normalize_label(value) for value in values]
    if normalize_label(name) not in keys:
        listed = ", ".join(values[:_MAX_LISTED_NAMES]) + (", ..." if len(values) > _MAX_LISTED_NAMES else "")
        raise FedLedgerError(f"The attack names '{name}', which is not a value of '{column}'. Choose from: {listed}.")
    return keys.index(normalize_label(name))
