"""Splits a table into training, validation, test and reference rows. The split precedes all fitting."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedledger.tables import splitting
from fedledger.tables.encoding import (
    TableEncoder,
    TargetEncoder,
    get_normalized_labels,
    get_regression_targets,
    normalize_label,
)
from fedledger.tables.leakage import find_leaking_columns
from fedledger.tables.preprocessing import Preprocessing
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.splitting import Subset
from fedledger.tables.table import Table, find_canonical_spellings, fold_text, format_number, is_number, map_distinct
from ledger.errors import FedLedgerError

MAX_CLASSES = 1000
_MAX_NUMERIC_CLASSES = 100
_MIN_CHECKED_SHARE = 0.05  # a class with at least this share of the training rows is checked in the reference subset
_MAX_SHARE_RATIO = 4  # warn if its reference share is smaller by more than this factor


@dataclass(frozen=True)
class Recipe:
    """The options that turn a table into a dataset: column roles, windowing and the split."""

    label: str
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # columns to use even if they leak the label or mix numbers with text
    regression: bool = False
    window: int = 0
    device_column: str | None = None
    client_column: str | None = None
    client_per_file: bool = False
    seed: int = 0
    reference_share: float = 0.0  # of the training rows; the coordinator fits frozen model parts on them
    validation_rows: int = 400

    def __post_init__(self) -> None:
        if not isinstance(self.window, int) or self.window < 0:
            raise FedLedgerError(f"window must be a non-negative integer (0 for no windows), got {self.window!r}.")

    @property
    def stream_columns(self) -> tuple[str, ...]:
        """The columns that identify a stream of readings within a file."""
        return tuple(name for name in (self.client_column, self.device_column) if name)


@dataclass(frozen=True)
class Dataset:
    """A table's encoded subsets, with the fitted encoder and the notes to show to the user."""

    task_spec: TaskSpec
    encoder: TableEncoder
    train: Rows
    validation: Rows
    test: Rows
    reference: Rows
    owners: NDArray[np.object_] | None  # the client of each training row, if the recipe assigns clients
    digest: str  # of the values used, independent of their formatting in the files
    notes: tuple[str, ...]


def prepare_dataset(table: Table, recipe: Recipe) -> Dataset:
    """Split `table` as `recipe` specifies, fit the encoder on the training and reference rows, and encode all rows."""
    features = _select_feature_columns(table, recipe)
    label = table.resolve_column(recipe.label)
    classes = () if recipe.regression else _infer_classes(table, label)
    labels = get_regression_targets(table, label) if recipe.regression else TargetEncoder(label, classes).encode(table)
    subsets, groups = _split_rows(table, recipe, labels)
    fit_rows = np.flatnonzero(subsets >= Subset.REFERENCE)
    target = TargetEncoder(label, classes) if classes else _fit_regression_target(label, labels[fit_rows])
    encoder = TableEncoder.fit(table, features, target, fit_rows)
    _check_features(table, recipe, encoder, labels)

    examples = (
        splitting.compute_window_indices(groups, recipe.window, encoder.feature_count)
        if recipe.window
        else np.arange(len(table))
    )
    last_rows = examples[:, -1] if recipe.window else examples
    indices_by_subset = _select_example_indices(subsets[last_rows], recipe)
    encoded = encoder.transform(table)
    targets = target.encode(table)
    owners = _get_row_owners(table, recipe)
    rows = {
        subset: Rows(encoded[examples[indices]], targets[last_rows[indices]], last_rows[indices])
        for subset, indices in indices_by_subset.items()
    }
    return Dataset(
        task_spec=TaskSpec(encoder.feature_count, len(classes), recipe.window),
        encoder=encoder,
        train=rows[Subset.TRAIN],
        validation=rows[Subset.VALIDATION],
        test=rows[Subset.TEST],
        reference=rows[Subset.REFERENCE],
        owners=None if owners is None else owners[last_rows[indices_by_subset[Subset.TRAIN]]],
        digest=_compute_data_digest(table, encoder.columns, labels),
        notes=(
            *table.notes,
            *_collect_notes(table, recipe, encoder, labels),
            *_collect_reference_warnings(classes, rows),
        ),
    )


def fit_preprocessing(table: Table, recipe: Recipe, classes: Iterable[object] = ()) -> Preprocessing:
    """Fit the preprocessing on every row of `table`. Pass `classes` if the table lacks some that the sites have."""
    features = _select_feature_columns(table, recipe)
    label = table.resolve_column(recipe.label)
    names = tuple(format_number(name) if isinstance(name, float) else str(name) for name in classes)
    is_distinct = not isinstance(classes, str) and 1 < len(names) == len(set(map(normalize_label, names)))
    if names and (recipe.regression or not is_distinct):
        raise FedLedgerError("classes must be a list of two or more different names, or empty for regression.")
    if recipe.regression:
        target = _fit_regression_target(label, get_regression_targets(table, label))
    else:
        target = TargetEncoder(label, names or _infer_classes(table, label))
    encoder = TableEncoder.fit(table, features, target, np.arange(len(table)))
    _check_features(table, recipe, encoder, target.encode(table))
    return Preprocessing(encoder, recipe.window, recipe.stream_columns)


def _get_excluded_columns(table: Table, recipe: Recipe) -> set[str]:
    return {table.resolve_column(name) for name in (recipe.label, *recipe.drop, *recipe.stream_columns)}


def _select_feature_columns(table: Table, recipe: Recipe) -> list[str]:
    label = table.resolve_column(recipe.label)
    excluded = _get_excluded_columns(table, recipe)
    kept = set(map(table.resolve_column, recipe.keep))
    if table.has_column(f"{label}.1") and table.resolve_column(f"{label}.1") not in excluded | kept:
        raise FedLedgerError(f"Two columns are named '{label}'. Rename one, or pass --drop '{label}.1'.")
    if conflicts := kept & excluded:
        raise FedLedgerError(f"'{min(conflicts)}' is in --keep, but is also the label, a stream column or in --drop.")
    features = [name for name in table.column_names if name not in excluded and table.columns[name].dtype.kind != "M"]
    table.check_parse_warnings(
        (name for name in features if name not in kept),
        ", or name the column in --drop, or in --keep to use it as text",
    )
    return features


def _infer_classes(table: Table, label: str) -> tuple[str, ...]:
    """Return the sorted classes, each in its most common spelling. Numeric classes are sorted by value."""
    keys = set(get_normalized_labels(table, label).tolist())
    is_numeric = all(map(is_number, keys))
    is_continuous = is_numeric and len(keys) > 10 and any(float(key) % 1 for key in keys)
    if is_continuous or len(keys) > min(_MAX_NUMERIC_CLASSES if is_numeric else MAX_CLASSES, max(2, len(table) // 2)):
        raise FedLedgerError(
            f"'{label}' has {len(keys)} distinct values in {len(table)} rows: too many for classes. "
            "Pass --regression to predict a number, or choose another --label."
        )
    if len(keys) == 1:
        raise FedLedgerError(
            f"Every row's '{label}' is '{table.get_text(label)[0]}'. Provide rows of two classes or more."
        )
    spellings = find_canonical_spellings(table.get_text(label), normalize_label)
    return tuple(spellings[key] for key in (sorted(keys, key=float) if is_numeric else sorted(keys)))


def _fit_regression_target(label: str, values: NDArray[np.float64]) -> TargetEncoder:
    if np.ptp(values) == 0 or values.std() == 0:  # the variance of subnormal values underflows
        raise FedLedgerError(f"'{label}' has the same value in every training row. Choose another --label.")
    return TargetEncoder(label, (), float(values.mean()), float(values.std()))


def _split_rows(table: Table, recipe: Recipe, labels: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each row's subset and group. The rows of one group are in the same subset."""
    validation_share = min(splitting.VALIDATION_SHARE, recipe.validation_rows / len(table))
    if recipe.window:
        groups = splitting.compute_block_indices(
            splitting.compute_device_indices(table, recipe.stream_columns), recipe.window
        )
        strata = np.zeros(groups.max() + 1, np.intp)
        # Use the full share, because one or two blocks may contain only one class.
        validation_share = splitting.VALIDATION_SHARE if validation_share else 0
    else:
        groups = np.arange(len(table))
        strata = np.zeros(len(table), np.intp) if recipe.regression else labels
    subsets = splitting.assign_subsets(strata, validation_share, recipe.reference_share, recipe.seed)
    if recipe.window and recipe.reference_share and not recipe.regression:
        counts = np.zeros((len(subsets), labels.max() + 1), np.intp)
        np.add.at(counts, (groups, labels), 1)
        subsets = splitting.balance_reference_subset(subsets, counts)
    return subsets[groups], groups


def _select_example_indices(subsets: NDArray[np.intp], recipe: Recipe) -> dict[Subset, NDArray[np.intp]]:
    indices_by_subset = {subset: np.flatnonzero(subsets == subset) for subset in Subset}
    if not len(indices_by_subset[Subset.TEST]) or not len(indices_by_subset[Subset.TRAIN]):
        window_hint = ", or a shorter --window" if recipe.window else ""
        raise FedLedgerError(f"The table is too small for a test split. Provide more rows{window_hint}.")
    shuffled = np.random.default_rng(recipe.seed).permutation(indices_by_subset[Subset.VALIDATION])
    indices_by_subset[Subset.VALIDATION] = shuffled[: recipe.validation_rows]
    surplus = shuffled[recipe.validation_rows :]
    if not recipe.window:  # surplus windows overlap the validation windows, so they are not used for training
        indices_by_subset[Subset.TRAIN] = np.union1d(indices_by_subset[Subset.TRAIN], surplus)
    return indices_by_subset


def _check_features(table: Table, recipe: Recipe, encoder: TableEncoder, labels: NDArray[Any]) -> None:
    if not encoder.feature_count:
        raise FedLedgerError("No feature column remains: all are dropped, constant, timestamps or identifiers.")
    kept = set(map(table.resolve_column, recipe.keep))
    if leaks := find_leaking_columns(table, [name for name in encoder.columns if name not in kept], labels):
        raise FedLedgerError(
            f"The label '{encoder.target.name}' is leaked by {', '.join(f'{name!r}' for name in leaks)}: a model "
            "would score well here and fail on new rows. Pass --drop COLUMN for each, or --keep COLUMN if it is "
            "available at prediction time."
        )


def _get_row_owners(table: Table, recipe: Recipe) -> NDArray[np.object_] | None:
    if recipe.client_per_file:
        return get_row_file_names(table)
    return None if recipe.client_column is None else table.get_identifiers(recipe.client_column, entity_type="client")


def get_row_file_names(table: Table) -> NDArray[np.object_]:
    """Return the short name of each row's file."""
    return np.asarray(np.array(_shorten_file_names(table.files), object)[table.file_of_row])


def _shorten_file_names(files: tuple[str, ...]) -> list[str]:
    """Return the file names without directory or extension, unless those are needed to keep the names distinct."""
    paths = [Path(file).resolve() for file in files]
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    return [path.relative_to(os.path.commonpath(paths)).as_posix() for path in paths]


def _compute_data_digest(table: Table, columns: list[str], labels: NDArray[Any]) -> str:
    digest = hashlib.sha256(labels.astype("<f8").tobytes())
    for name in columns:
        values = table.columns[name]
        digest.update(msgspec.json.encode(fold_text(name)))
        if values.dtype.kind == "f":
            # Every NaN is hashed as the same NaN, and -0.0 as 0.0.
            digest.update(np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8").tobytes())
        else:
            digest.update(msgspec.json.encode(map_distinct(fold_text, values, object).tolist()))
    return digest.hexdigest()


def _collect_notes(table: Table, recipe: Recipe, encoder: TableEncoder, labels: NDArray[Any]) -> list[str]:
    notes = encoder.collect_warnings(table)
    if recipe.window:
        notes += splitting.collect_time_order_warnings(table, recipe.stream_columns)
    if encoder.categories:
        notes.append(f"Read as text, not as numbers: {', '.join(column.name for column in encoder.categories)}.")
    handled = _get_excluded_columns(table, recipe) | set(encoder.columns)
    if unused := [name for name in table.column_names if name not in handled]:
        notes.append(f"Unused columns (constant, timestamps, or text with no repeated value): {', '.join(unused)}.")
    if encoder.classes and (
        singletons := [encoder.classes[label] for label in np.flatnonzero(np.bincount(labels) == 1)]
    ):
        notes.append(f"Classes with a single row, which may be typos: {', '.join(singletons)}.")
    return notes


def _collect_reference_warnings(classes: tuple[str, ...], rows: dict[Subset, Rows]) -> list[str]:
    """Warn of classes that are underrepresented in the reference subset.

    A detector uses the reference class distribution as its prior, and a few blocks may have any distribution.
    """
    if not classes or not len(rows[Subset.REFERENCE]):
        return []
    train, reference = (
        np.bincount(rows[subset].labels, minlength=len(classes)) / len(rows[subset])
        for subset in (Subset.TRAIN, Subset.REFERENCE)
    )
    return [
        f"Warning: class '{name}' is {train_share:.0%} of the training examples but {reference_share:.0%} of the "
        "coordinator's reference examples, so the model may never predict it. "
        "Use a new home, with more rows or another --seed."
        for name, train_share, reference_share in zip(classes, train, reference, strict=True)
        if train_share >= _MIN_CHECKED_SHARE and reference_share < train_share / _MAX_SHARE_RATIO
    ]
