"""The table of a home's last `run`, with which a recovery is measured and its calibration rounds are simulated.

Only the file paths are stored, in the home. They never reach the chain or the evidence store.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from fedledger import Federation, Validation
from fedledger.models import registry
from fedledger.models.learner import build_learner_validation
from fedledger.models.run_config import RunConfig
from fedledger.simulation.runner import Simulation
from fedledger.simulation.session import RunOptions, create_simulation
from fedledger.tables.dataset import Recipe, prepare_dataset
from fedledger.tables.reading import read_table
from fedledger.tables.table import Table
from ledger.errors import FedLedgerError
from ledger.records.json_limits import decode_json
from ledger.storage.files import write_private_file

_FILE_NAME = "last-run.json"


class _TableSource(msgspec.Struct, frozen=True):
    paths: list[str]
    header: bool
    drop: tuple[str, ...]
    keep: tuple[str, ...]


@dataclass(frozen=True)
class LastRun:
    """The table of the last run, and the validation set that the run split from it.

    For regression, `screening_validation` has the loss that the rounds store, and `quality_validation` the mean
    squared error.
    """

    federation: Federation
    table: Table
    recipe: Recipe
    screening_validation: Validation | None
    quality_validation: Validation | None
    is_private: bool

    def create_simulation(self, round_count: int) -> Simulation:
        """Return a simulation of the same clients, in which none attacks."""
        return create_simulation(self.federation, self.table, self.recipe, RunOptions(round_count))[0]


def save_last_run(federation: Federation, paths: Sequence[Path], header: bool, recipe: Recipe) -> None:
    """Store the location of a run's table in the home."""
    source = _TableSource([str(path.absolute()) for path in paths], header, recipe.drop, recipe.keep)
    write_private_file(federation.ledger.home.path / _FILE_NAME, msgspec.json.encode(source))


def load_last_run(federation: Federation) -> LastRun | None:
    """Read the table of the home's last run again. Return None if the home has had no run.

    Raises:
        FedLedgerError: The table is missing, unreadable or changed.
    """
    file = federation.ledger.home.path / _FILE_NAME
    if not file.exists():
        return None
    try:
        source = decode_json(file.read_bytes(), _TableSource)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise FedLedgerError(f"{file} cannot be read: {error}.") from error
    paths = [Path(path) for path in source.paths]
    # A run may have read a pipe, and opening one again would block.
    if missing := [path for path in paths if not path.is_file()]:
        raise FedLedgerError(f"{missing[0]} is not a file.")
    recipe = replace(RunConfig.from_checkpoint(federation).recipe, drop=source.drop, keep=source.keep)
    return read_run_table(federation, paths, source.header, recipe)


def read_run_table(federation: Federation, paths: Sequence[Path], header: bool, recipe: Recipe) -> LastRun:
    """Read and split the table in `paths`. Raise `FedLedgerError` unless it is the table of the first run."""
    config = RunConfig.from_checkpoint(federation)
    table = read_table(paths, header, strict=False, text=recipe.stream_columns)
    dataset = prepare_dataset(table, recipe)
    if dataset.digest != config.data:
        raise FedLedgerError(
            f"The rows of {', '.join(map(str, paths))} have changed, or differ from those of the first run."
        )
    learner = registry.restore_learner(config.model, config.problem, federation.attachment)
    screening_validation = build_learner_validation(learner, dataset.validation, config.problem)
    quality_validation = build_learner_validation(learner, dataset.validation, config.problem, "mean_squared_error")
    return LastRun(federation, table, recipe, screening_validation, quality_validation, config.private)
