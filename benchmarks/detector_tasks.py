"""The public data sets as tasks for `benchmarks.detectors`. Rows are held out before anything is fitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import get_data_directory
from fedledger.simulation.partition import partition_dirichlet
from fedledger.tables import splitting
from fedledger.tables.dataset import Recipe, prepare_dataset
from fedledger.tables.encoding import TableEncoder, TargetEncoder
from fedledger.tables.reading import read_table
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.table import Table

CLIENT_COUNT = 20
SKEW = 0.5
MAX_REMAINING_LIFE = 125
UNSW = "unsw_nb15/UNSW_NB15_testing-set.csv"
_VALIDATION_ROWS = 400
_SYNTHETIC_COLUMNS = ("flow_id", "severity", "source_country", "destination_server", "source_ip")


@dataclass(frozen=True)
class Task:
    spec: TaskSpec
    encoder: TableEncoder
    clients: list[Rows]
    validation: Rows
    reference: Rows
    test: Rows
    normal_class: int = 0  # the index of the benign class
    test_runs: NDArray[np.intp] | None = None  # for streams, the run of each test window


@cache
def read_dataset_table(file: str) -> Table:
    table = read_table([get_data_directory() / file])
    if file.startswith("cicids2017"):
        binary_labels = np.where(table.get_text("Label") == "BENIGN", "benign", "attack").astype(object)
        return replace(table, columns={**table.columns, table.resolve_column("Label"): binary_labels})
    return table


def build_flow_task(
    file: str, recipe: Recipe, normal_label: str, seed: int, reference_share: float, distinct: bool = False
) -> Task:
    table = _drop_duplicate_rows(read_dataset_table(file), recipe) if distinct else read_dataset_table(file)
    dataset = prepare_dataset(table, replace(recipe, seed=seed, reference_share=reference_share))
    clients = _partition_with_skew(dataset.train, seed)
    normal_class = dataset.encoder.classes.index(normal_label)
    return Task(
        dataset.task_spec, dataset.encoder, clients, dataset.validation, dataset.reference, dataset.test, normal_class
    )


def build_skab_task(seed: int, _: float) -> Task:
    """Split the 20 runs that contain a fault: 6 for testing, 1 for validation, 2 for reference and 11 for clients."""
    table = read_table(sorted(get_data_directory().glob("skab/valve*/*.csv")))
    shuffled_file_index = np.random.default_rng(seed).permutation(len(table.files))[table.file_of_row]
    sensors = [name for name in table.column_names if name not in ("datetime", "anomaly", "changepoint")]
    encoder = TableEncoder.fit(
        table, sensors, TargetEncoder("anomaly", ("0", "1")), np.flatnonzero(shuffled_file_index >= 7)
    )
    rows, last_rows = _build_windows(encoder.transform(table), encoder.target.encode(table), table.file_of_row, 20)
    split_indices = np.searchsorted([6, 7, 9], shuffled_file_index[last_rows], side="right")
    test, validation, reference, train = (rows.take(split_indices == index) for index in range(4))
    spec = TaskSpec(encoder.feature_count, 2, 20)
    test_runs = table.file_of_row[last_rows][split_indices == 0]
    return Task(
        spec,
        encoder,
        _partition_with_skew(train, seed),
        _sample_rows(validation, seed),
        reference,
        test,
        test_runs=test_runs,
    )


def build_engine_task(seed: int, _: float) -> Task:
    """Validate on 5 training engines, and partition the other 95 by lifetime across clients. Test on NASA's set."""
    directory = get_data_directory() / "cmapss"
    train, test = (read_table([directory / f"{part}_FD001.txt"], header=False) for part in ("train", "test"))
    unit, test_unit = (table.get_numbers("1").astype(np.intp) - 1 for table in (train, test))
    lifetimes = np.bincount(unit)
    remaining_life = np.minimum(lifetimes[unit] - train.get_numbers("2"), MAX_REMAINING_LIFE)
    validation_units, training_units = np.split(np.random.default_rng(seed).permutation(len(lifetimes)), [5])
    training_rows = np.flatnonzero(np.isin(unit, training_units))
    target = TargetEncoder(
        "life", (), float(remaining_life[training_rows].mean()), float(remaining_life[training_rows].std())
    )
    encoder = TableEncoder.fit(
        train, ["2", *train.column_names[5:]], target, training_rows
    )  # the cycle and the sensors

    def standardize_life(cycles: NDArray[np.float64]) -> NDArray[np.float32]:
        return ((np.minimum(cycles, MAX_REMAINING_LIFE) - target.mean) / target.deviation).astype(np.float32)

    rows, last_rows = _build_windows(encoder.transform(train), standardize_life(remaining_life), unit, 30)
    fleets = partition_dirichlet(lifetimes[training_units].astype(np.float32), CLIENT_COUNT, SKEW, seed)
    final_windows = (np.cumsum(np.bincount(test_unit)) - 30)[:, None] + np.arange(30)
    return Task(
        TaskSpec(encoder.feature_count, 0, 30),
        encoder,
        clients=[rows.take(np.isin(unit[last_rows], training_units[fleet])) for fleet in fleets],
        validation=_sample_rows(rows.take(np.isin(unit[last_rows], validation_units)), seed),
        reference=rows.take(slice(0)),
        test=Rows(encoder.transform(test)[final_windows], standardize_life(np.loadtxt(directory / "RUL_FD001.txt"))),
    )


def _partition_with_skew(rows: Rows, seed: int) -> list[Rows]:
    return [rows.take(indices) for indices in partition_dirichlet(rows.labels, CLIENT_COUNT, SKEW, seed)]


def _sample_rows(rows: Rows, seed: int) -> Rows:
    return rows.take(np.random.default_rng(seed).permutation(len(rows))[:_VALIDATION_ROWS])


def _build_windows(
    features: NDArray[np.float32], labels: NDArray[Any], run_of_row: NDArray[np.intp], window: int
) -> tuple[Rows, NDArray[np.intp]]:
    """Return the windows, and the index of each window's last row."""
    windows = splitting.compute_window_indices(run_of_row, window, features.shape[1])
    return Rows(features[windows], labels[windows[:, -1]]), windows[:, -1]


def _drop_duplicate_rows(table: Table, recipe: Recipe) -> Table:
    """Keep the first of each group of rows with equal features, regardless of their labels."""
    excluded_columns = {table.resolve_column(name) for name in (recipe.label, *recipe.drop)}
    codes = [
        np.unique(values, return_inverse=True)[1]
        for name, values in table.columns.items()
        if name not in excluded_columns
    ]
    kept_indices = np.sort(np.unique(np.column_stack(codes), axis=0, return_index=True)[1])
    return Table.from_arrays({name: values[kept_indices] for name, values in table.columns.items()})


_TASKS_WITH_DUPLICATES = {
    "unsw": partial(build_flow_task, UNSW, Recipe("label", ("id", "attack_cat")), "0"),
    "unsw-classes": partial(build_flow_task, UNSW, Recipe("attack_cat", ("id", "label")), "Normal"),
    "cicids": partial(build_flow_task, "cicids2017/sample.csv", Recipe("Label"), "benign"),
    "ciciot": partial(
        build_flow_task,
        "ciciot2023/network_flows.csv",
        Recipe("is_attack", ("attack_type", "attack_class", *_SYNTHETIC_COLUMNS)),
        "0",
    ),
}
# Each takes a seed and the coordinator's share of the training rows.
TASKS: dict[str, Callable[[int, float], Task]] = {
    **_TASKS_WITH_DUPLICATES,
    **{f"{name}-distinct": partial(task, distinct=True) for name, task in _TASKS_WITH_DUPLICATES.items()},
    "grid": partial(build_flow_task, "grid/stability.csv", Recipe("stabf", ("stab",)), "stable"),
    "skab": build_skab_task,
    "cmapss": build_engine_task,
}
