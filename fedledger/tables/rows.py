"""Encoded examples, and the input and output dimensions of a learning task."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TaskSpec:
    """The dimensions of a learning task."""

    features: int
    classes: int  # 0 for regression
    window: int = 0  # readings in one example; 0 when an example is a single row

    @property
    def output_count(self) -> int:
        """The number of model outputs: one per class, or one for regression."""
        return self.classes or 1


@dataclass(frozen=True)
class Rows:
    """Encoded examples and their labels."""

    features: NDArray[np.float32]  # (rows, features), or (rows, window, features)
    labels: NDArray[Any]  # (rows,): int64 class indices, or float32 standardized targets
    table_indices: NDArray[np.intp] | None = None  # (rows,): the table row of each label, if known

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, index: NDArray[Any] | slice) -> Rows:
        """Return the examples that `index` selects."""
        table_indices = None if self.table_indices is None else self.table_indices[index]
        return Rows(self.features[index], self.labels[index], table_indices)
