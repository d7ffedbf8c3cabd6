"""Deploy a federation that trains a detector on real sites."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedledger import Federation
from fedledger.detectors import build_learner
from fedledger.detectors.validation_rows import write_validation_rows
from fedledger.tables.dataset import Recipe, fit_preprocessing
from fedledger.tables.table import Table
from ledger.storage.home import StrPath

_MAX_VALIDATION_FRACTION = 0.25


def create_detector_federation(
    home: StrPath, model: str, reference: Table, recipe: Recipe, *, classes: Iterable[object] = (), **options: Any
) -> Federation:
    """Deploy a federation whose checkpoint 0 is the detector `model`, fitted on the coordinator's `reference` table.

    Up to `recipe.validation_rows` of its rows, and at most a quarter, are held out and kept in `home`. Every round that
    this home closes without a `Validation` uses them. `classes` is that of `fit_preprocessing`, and `options` are those
    of `Federation.create`.
    """
    preprocessing = fit_preprocessing(reference, recipe, classes)
    rows = preprocessing.rows(reference)
    order = np.random.default_rng(recipe.seed).permutation(len(rows))
    validation_count = min(recipe.validation_rows, int(_MAX_VALIDATION_FRACTION * len(rows)))
    learner = build_learner(model, preprocessing.problem, rows.take(np.sort(order[validation_count:])), recipe.seed)
    attachments = preprocessing.attachments() | learner.attachments()
    federation = Federation.create(home, learner.initial_weights(recipe.seed), attachments=attachments, **options)
    if validation_count:
        write_validation_rows(federation.ledger.home, rows.take(order[:validation_count]), attachments.get)
    return federation
