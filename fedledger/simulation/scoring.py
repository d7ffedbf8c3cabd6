"""Read a labeled table as a validation set, for a model created by `run` or a user-supplied prediction function."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedledger import Federation, Validation
from fedledger.models.inference import load_model  # users import it from this module
from fedledger.models.learner import RegressionLoss, build_learner_validation
from fedledger.tables.preprocessing import PREPROCESSING_ATTACHMENT
from fedledger.tables.reading import read_table
from fedledger.tables.table import Table
from fl_core.model.tensors import to_weights
from ledger.errors import FedLedgerError

# (path, whether the file has a header) -> validation set
ValidationReader = Callable[[Path, bool], Validation]


def build_checkpoint_reader(
    federation: Federation, round: int | None, label: str | None, regression_loss: RegressionLoss
) -> ValidationReader:
    """Build a reader that uses the preprocessing and learner of the checkpoint of `round`."""
    if federation.attachment(PREPROCESSING_ATTACHMENT, round) is None:
        raise FedLedgerError("`fedledger run` did not make this model. Pass its prediction function with --predict.")
    model = load_model(federation, round)
    preprocessing = model.preprocessing
    target = model.preprocessing.encoder.target.name
    if label and not Table.from_arrays({target: np.zeros(1)}).has_column(label):
        raise FedLedgerError(f"This model's labels are in the column {target!r}. Leave --label out.")

    def read_validation(file: Path, header: bool) -> Validation:
        labeled_rows = preprocessing.rows(read_table([file], header, strict=False, text=preprocessing.stream_columns))
        validation = build_learner_validation(model.learner, labeled_rows, preprocessing.problem, regression_loss)
        if validation is None:
            raise FedLedgerError(f"{file} has no row that the model can score.")
        return validation

    return read_validation


def build_function_reader(name: str, label: str, drop: Sequence[str], regression: bool) -> ValidationReader:
    """Build a reader that predicts with the `module:function` called `name`.

    The function receives every column except `label` and `drop` as float32, in the order of the first file read.
    """
    function = _load_function(name)
    columns: list[str] = []

    def read_validation(file: Path, header: bool) -> Validation:
        table = read_table([file], header, strict=False)
        if not columns:
            excluded = {table.resolve_column(column) for column in (label, *drop)}
            columns.extend(column for column in table.column_names if column not in excluded)
        if not columns:
            raise FedLedgerError(f"{file} has no column left to be a feature.")
        features = np.column_stack([_read_finite_column(table, column) for column in columns]).astype(np.float32)
        labels = _read_finite_column(table, label)

        def predict(weights: Any) -> Any:
            # Copies, because the function may scale them in place.
            try:
                return function({key: np.array(tensor) for key, tensor in weights.items()}, features.copy())
            except Exception as error:  # the user's own code
                raise FedLedgerError(f"{name}(weights, features) raised {error!r}.") from error

        def compute_squared_errors(weights: Any) -> Any:
            (outputs,) = to_weights({f"from {name}": predict(weights)}).values()
            if outputs.size != len(labels):
                raise FedLedgerError(f"{name} returned shape {outputs.shape}. Return one number for each row.")
            return np.square(outputs.astype(np.float64).ravel() - labels)

        if regression:
            return Validation(loss=compute_squared_errors)
        if (is_invalid := (labels < 0) | (labels % 1 != 0)).any():
            cell = table.format_cell(label, int(is_invalid.argmax()))
            raise FedLedgerError(f"{cell} is not a class number (0, 1, 2...). If it is a target, add --regression.")
        return Validation(predict, labels, features=features)

    return read_validation


def _read_finite_column(table: Table, column: str) -> NDArray[np.float64]:
    """Return `column` as finite numbers. One missing value could invalidate all outputs of a user's model."""
    try:
        values = table.get_numbers(column)
    except FedLedgerError as error:
        raise FedLedgerError(f"{error} --predict takes numbers only, and --drop leaves a column out.") from error
    if (is_missing := ~np.isfinite(values)).any():
        location = f"{table.format_row_location(int(is_missing.argmax()))}, column '{table.resolve_column(column)}'"
        raise FedLedgerError(f"{location} is empty or not finite. Fill it in as your training did.")
    return values


def _load_function(name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(Path.cwd()))
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's own code
        raise FedLedgerError(f"{name!r} cannot be loaded: {error!r}. Give module:function, from here.") from error
    return function
