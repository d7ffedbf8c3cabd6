"""The digests that simulated clients declare in their updates, and the configuration of a simulated round."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedledger.models.learner import Learner
from fedledger.tables.rows import Rows
from fedledger.tables.table import Table
from fl_core.client.digests import compute_code_digest, compute_dataset_digest
from ledger.errors import FedLedgerError
from ledger.records.declarations import MAX_DATASETS


def compute_client_datasets(clients: Mapping[str, Rows], table: Table | None) -> dict[str, list[str]]:
    """Return for each client the digest of its encoded rows, then those of the files of `table` that they are from."""
    hash_file = cache(compute_dataset_digest)
    return {
        name: [compute_dataset_digest(rows.features, rows.labels), *map(hash_file, _list_source_files(rows, table))]
        for name, rows in clients.items()
    }


def _list_source_files(rows: Rows, table: Table | None) -> list[Path]:
    if table is None or rows.table_indices is None:
        return []
    paths = [Path(table.files[index]) for index in np.unique(table.file_of_row[rows.table_indices])]
    # A pipe cannot be read a second time.
    return [path for path in paths if path.is_file()] if len(paths) < MAX_DATASETS else []


def compute_trainer_digest(learner: Learner, private_trainer: object | None) -> str | None:
    """Return the digest of the package that defines `learner`, with the DP-SGD module. None if it has no source."""
    package = getattr(inspect.getmodule(learner), "__package__", None)
    sources = [sys.modules[package] if package else learner, *([private_trainer] if private_trainer else [])]
    try:
        return compute_code_digest(*sources)
    except FedLedgerError:
        return None


def describe_learner(learner: Learner) -> dict[str, Any]:
    """Return the class name of `learner`, its learning rate, and its scalar fields if it is a dataclass."""
    field_names: list[str] = (
        [field.name for field in dataclasses.fields(learner)] if dataclasses.is_dataclass(learner) else []
    )
    values = {name: getattr(learner, name, None) for name in (*field_names, "learning_rate", "initial_learning_rate")}
    hyperparameters = {name: value for name, value in values.items() if _is_hyperparameter(value)}
    return {"learner": type(learner).__name__, **hyperparameters}


def _is_hyperparameter(value: object) -> bool:
    return all(map(_is_hyperparameter, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
