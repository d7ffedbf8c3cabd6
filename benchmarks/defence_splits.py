"""Load the defence benchmark's data sets, and divide them among clients."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from benchmarks.harness import get_data_directory
from fedledger.simulation.comparison import Experiment
from fedledger.simulation.partition import format_client_name, partition_dirichlet
from fedledger.tables.dataset import Dataset, Recipe, prepare_dataset
from fedledger.tables.reading import read_table
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.table import Table


@dataclass(frozen=True)
class Source:
    """Specify a data set. With no `path` it is scikit-learn's digits."""

    path: str | None
    recipe: Recipe
    family_column: str | None = None
    """The column of subgroups, which replaces the label in the Dirichlet partition and in targeted flipping."""


SOURCES = {
    "unsw": Source("unsw_nb15/UNSW_NB15_testing-set.csv", Recipe("label", ("id", "attack_cat")), "attack_cat"),
    "cicids": Source("cicids2017/sample.csv", Recipe("Label")),
    "digits": Source(None, Recipe("digit")),
    "cnn": Source(None, Recipe("digit")),
}
IMAGE_DATA = ("digits", "cnn")

DIRICHLET_LAYOUTS = {
    f"{client_count} clients, alpha {alpha}": (client_count, alpha) for client_count in (10, 40) for alpha in (0.2, 0.5)
}
_ROW_FRACTIONS = {
    "2 large and 4 tiny sites": (0.48, 0.48, 0.01, 0.01, 0.01, 0.01),
    "1 of 5 sites has 93% of rows": (0.93, 0.0175, 0.0175, 0.0175, 0.0175),
}
_CLUSTERS = "3 feature clusters of 4 sites"
_SHIFTED_COVERED = "1 of 8 sites inverted, in validation"
SHIFTED_UNCOVERED = "1 of 8 sites inverted, not in validation"
_SHIFTED_LAYOUTS = (_SHIFTED_COVERED, SHIFTED_UNCOVERED)
_SHIFTED_SITE_COUNT = 8
SITE_LAYOUTS = (*_ROW_FRACTIONS, _CLUSTERS, *_SHIFTED_LAYOUTS)
_LAYOUTS = [
    (data, layout)
    for layout in (*DIRICHLET_LAYOUTS, *SITE_LAYOUTS)
    for data in (IMAGE_DATA if layout in _SHIFTED_LAYOUTS else SOURCES)
]

_MAX_TABLE_ROWS = 12_001  # all of cicids, and a sample of unsw
_TRIGGER_VALUE = 3  # the CNN's white pixel, so that a backdoor's trigger is a valid image


class Split(NamedTuple):
    """Identify one division of a data set among clients."""

    data: str
    layout: str
    seed: int


def list_splits(first_seed: int, repetition: int) -> list[Split]:
    """Return every split of repetition number `repetition`. No two splits share a seed."""
    start = first_seed + repetition * len(_LAYOUTS)
    return [Split(data, layout, seed) for seed, (data, layout) in enumerate(_LAYOUTS, start)]


@cache
def load_table(data: str) -> Table:
    """Return the whole table of the data set `data`."""
    if path := SOURCES[data].path:
        return read_table([get_data_directory() / path])
    pixels, digits = load_digits(return_X_y=True)
    return Table.from_arrays({f"pixel {index}": column for index, column in enumerate(pixels.T)} | {"digit": digits})


@lru_cache(maxsize=1)
def build_experiment(split: Split) -> Experiment:
    """Return the experiment of `split`."""
    table = sample_table(load_table(split.data), split.seed)
    dataset = prepare_dataset(table, replace(SOURCES[split.data].recipe, seed=split.seed))
    if split.data == "cnn" or split.layout in _SHIFTED_LAYOUTS:
        dataset = _use_pixels(dataset, _TRIGGER_VALUE if split.data == "cnn" else 1)
    sites = [dataset.train.take(indices) for indices in _partition_rows(split, table, dataset.train)]
    if split.layout in _SHIFTED_LAYOUTS:
        sites[0] = _invert_images(sites[0], 1)
        dataset = replace(dataset, test=_invert_images(dataset.test, _SHIFTED_SITE_COUNT))
    if split.layout == _SHIFTED_COVERED:
        dataset = replace(dataset, validation=_invert_images(dataset.validation, _SHIFTED_SITE_COUNT))
    clients = {format_client_name(number): rows for number, rows in enumerate(sites, 1)}
    experiment = Experiment(dataset, clients, split.seed, table=table)
    if split.data == "cnn":
        from benchmarks.digit_cnn import DigitCnn  # only this data set needs torch

        experiment.learner = DigitCnn(_TRIGGER_VALUE)
    return experiment


def sample_table(table: Table, seed: int) -> Table:
    """Return `table`, or a random sample of it if it has more than `_MAX_TABLE_ROWS` rows."""
    if len(table) <= _MAX_TABLE_ROWS:
        return table
    indices = np.random.default_rng(seed).choice(len(table), _MAX_TABLE_ROWS, replace=False)
    return Table.from_arrays({name: column[indices] for name, column in table.columns.items()})


def _partition_rows(split: Split, table: Table, train: Rows) -> list[NDArray[np.intp]]:
    if split.layout in DIRICHLET_LAYOUTS:
        column = SOURCES[split.data].family_column
        strata = table.get_text(column)[train.table_indices] if column else train.labels
        return partition_dirichlet(strata, *DIRICHLET_LAYOUTS[split.layout], split.seed)
    order = np.random.default_rng(split.seed).permutation(len(train))
    if split.layout in _ROW_FRACTIONS:
        return np.split(order, (np.cumsum(_ROW_FRACTIONS[split.layout])[:-1] * len(order)).astype(int))
    if split.layout in _SHIFTED_LAYOUTS:
        return np.array_split(order, _SHIFTED_SITE_COUNT)
    clusters = KMeans(3, n_init=1, random_state=split.seed).fit_predict(train.features)[order]
    sites = (indices for cluster in range(3) for indices in np.array_split(order[clusters == cluster], 4))
    return [indices for indices in sites if len(indices)]


def _use_pixels(dataset: Dataset, pixel_range: float) -> Dataset:
    """Replace the standardized features of the digits with all 64 pixels, from `-pixel_range` to `pixel_range`."""
    pixels = (pixel_range * (load_digits().data / 8 - 1)).astype(np.float32)
    subsets = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    images = {name: replace(rows, features=pixels[rows.table_indices]) for name, rows in subsets.items()}
    return replace(dataset, task_spec=TaskSpec(pixels.shape[1], dataset.task_spec.classes), **images)


def _invert_images(rows: Rows, stride: int) -> Rows:
    features = rows.features.copy()
    features[::stride] *= -1
    return replace(rows, features=features)
