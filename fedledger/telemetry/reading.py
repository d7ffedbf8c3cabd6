"""Read tables of sensor readings into one series per device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedledger.tables.dataset import get_row_file_names
from fedledger.tables.reading import read_table
from fedledger.tables.table import MISSING_VALUES, Table, fold_text, is_number, map_distinct
from fedledger.telemetry.frames import FloatArray, Series
from ledger.errors import FedLedgerError

_TIME_COLUMN_NAMES = ("timestamp", "time", "datetime", "ts", "epoch")
_MIN_DISTINCT_READINGS = 20  # a text column with fewer distinct numbers may hold status codes


@dataclass(frozen=True)
class Columns:
    """Identify the columns that are not sensors."""

    device: str | None = None  # by default each file is one device, named after it
    time: str | None = None  # by default the first column of times, or one with a name such as "timestamp"
    drop: Sequence[str] = ()
    header: bool = True  # without one, columns are called 1, 2, ...


def read_fleet(
    paths: Sequence[Path],
    columns: Columns | None = None,
    tell: Callable[[str], object] = lambda _: None,
    names: Sequence[str] = (),
) -> dict[str, Series]:
    """Return each device's readings, oldest first.

    `tell` receives messages about how the files were parsed. `names`, if given, has one device name per path.
    """
    columns = columns or Columns()
    table = read_table(paths, columns.header, strict=False, text=[columns.device] if columns.device else [])
    devices = np.array(names, object)[table.file_of_row] if names else _get_row_devices(table, columns.device)
    excluded = {table.resolve_column(name) for name in (*columns.drop, *([columns.device] if columns.device else []))}
    candidates = [name for name in table.column_names if name not in excluded]
    table.check_parse_warnings(candidates, ", or leave the column out with --drop")
    time_column = table.resolve_column(columns.time) if columns.time else _find_time_column(table, candidates)
    sensors = [name for name in candidates if name != time_column and table.columns[name].dtype.kind == "f"]
    for name in candidates:
        if name != time_column and table.columns[name].dtype.kind == "O":
            _reject_mixed_column(table, name)
    if not sensors:
        raise FedLedgerError(f"{paths[0]} has no column of numbers to score. Give one column for each sensor.")
    for note in (*table.notes, f"Sensors: {', '.join(sensors)}. Ordered by {time_column or 'row'}."):
        tell(note)
    if ignored := [name for name in candidates if name != time_column and name not in sensors]:
        tell(f"Ignored text or time columns: {', '.join(ignored)}.")
    values = np.column_stack([table.get_numbers(name) for name in sensors])
    return _split_by_device(devices, values, _read_times(table, time_column) if time_column else None, sensors)


def _reject_mixed_column(table: Table, name: str) -> None:
    """Reject a sensor column that was parsed as text, such as mostly "offline": ignoring it would keep full trust."""
    cells = table.get_text(name)
    if sum(map(is_number, set(cells.tolist()))) >= _MIN_DISTINCT_READINGS:
        is_text = map_distinct(lambda cell: fold_text(cell) not in MISSING_VALUES and not is_number(cell), cells, bool)
        raise FedLedgerError(
            f"{table.format_cell(name, int(is_text.argmax()))} is not a number, in a column of readings. "
            "Leave such cells empty, or leave the column out with --drop."
        )


def _get_row_devices(table: Table, column: str | None) -> NDArray[Any]:
    if column:
        return table.get_identifiers(column, entity_type="device")
    return get_row_file_names(table)


def _find_time_column(table: Table, candidates: list[str]) -> str | None:
    datetime_columns = [name for name in candidates if table.columns[name].dtype.kind == "M"]
    numeric_columns = [
        name for name in candidates if name.casefold() in _TIME_COLUMN_NAMES and table.columns[name].dtype.kind == "f"
    ]
    return next(iter(datetime_columns + numeric_columns), None)


def _read_times(table: Table, time_column: str) -> FloatArray:
    column = table.columns[time_column]
    times = (
        (column - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        if column.dtype.kind == "M"
        else table.get_numbers(time_column)
    )
    if (missing := ~np.isfinite(times)).any():
        location = table.format_row_location(int(missing.argmax()))
        raise FedLedgerError(f"{location} has no time in '{time_column}'. Fill it in or remove it.")
    return times


def _split_by_device(
    devices: NDArray[Any], values: FloatArray, times: FloatArray | None, sensors: list[str]
) -> dict[str, Series]:
    codes, names = pd.factorize(devices, sort=True)
    order = np.lexsort((codes,) if times is None else (times, codes))
    groups = np.split(order, np.cumsum(np.bincount(codes))[:-1])
    return {
        name: Series(values[rows], None if times is None else times[rows], sensors)
        for name, rows in zip(names, groups, strict=True)
    }
