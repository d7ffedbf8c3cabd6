"""Reads CSV, TSV, space-separated, gzip and Parquet files into one table, without silently dropping rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedledger.tables.file_parser import RawTable, read_raw_table
from fedledger.tables.table import (
    MISSING_VALUES,
    RawColumn,
    Table,
    fold_text,
    infer_column_type,
    is_number,
    normalize_text,
    parse_decimal_commas,
)
from ledger.errors import FedLedgerError

_TOTALS_LABELS = {"total", "totals", "grand total", "sum"}
_MAX_ROW_NUMBER = 10**9  # larger values are more likely Unix timestamps


def read_table(
    paths: Sequence[Path | str], header: bool = True, strict: bool = True, text: Sequence[str] = ()
) -> Table:
    """Read the files at `paths`, and concatenate their rows.

    Columns are matched by name. Without `header` they are numbered from 1. Columns named in `text` are not parsed,
    so that 007 differs from 7.

    An unparsable cell in a column of numbers or timestamps raises FedLedgerError. With `strict=False` the column is
    kept as text and listed in `Table.parse_warnings`, for a caller that may not need it.
    """
    if isinstance(paths, str | Path) or not paths:
        raise FedLedgerError('paths must be a non-empty list of files, such as ["flows.csv"].')
    _reject_duplicate_paths([Path(path) for path in paths])
    notes: list[str] = []
    files = [_read_named_columns(Path(path), header, set(map(fold_text, text)), notes) for path in paths]
    by_key = [{fold_text(name): cells for name, cells in file.items()} for file in files]
    for path, keys in zip(paths, by_key, strict=True):
        if differing := sorted(keys.keys() ^ by_key[0].keys()):
            raise FedLedgerError(
                f"{paths[0]} and {path} have different columns: only one has '{differing[0]}'. "
                "Use files that have the same columns."
            )
    inferred = {
        name: infer_column_type(RawColumn.concatenate([file[fold_text(name)] for file in by_key])) for name in files[0]
    }
    table = Table(
        columns={name: values for name, (values, _) in inferred.items()},
        files=tuple(map(str, paths)),
        file_of_row=np.repeat(np.arange(len(files)), [len(next(iter(file.values())).numbers) for file in files]),
        parse_warnings={name: warning for name, (_, warning) in inferred.items() if warning},
        notes=tuple(dict.fromkeys(notes)),
    )
    if strict:
        table.check_parse_warnings(table.column_names)
    return table


def _reject_duplicate_paths(paths: list[Path]) -> None:
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise FedLedgerError(f"{path} is given twice, so its rows would count twice. Pass it once.")
        seen.add(path.resolve())


def _read_named_columns(path: Path, header: bool, text_columns: set[str], notes: list[str]) -> dict[str, RawColumn]:
    raw_table = read_raw_table(path, header, text_columns)
    if not len(raw_table.columns[0].numbers):
        raise FedLedgerError(f"{path} has a header but no data rows. Export it again.")
    _reject_units_row(path, raw_table.columns)
    _reject_second_header(path, raw_table, header)
    _reject_totals_row(path, raw_table.columns[0])
    notes += raw_table.notes
    if _has_row_numbers(raw_table):
        notes.append("The first column has no name and contains row numbers, so it is dropped. Name it to use it.")
        raw_table = replace(raw_table, names=raw_table.names[1:], columns=raw_table.columns[1:])
    return dict(zip(_deduplicate_names(raw_table, notes), parse_decimal_commas(raw_table.columns), strict=True))


def _has_row_numbers(raw_table: RawTable) -> bool:
    """Return whether the first column is a pandas or R row index, whose values may be sampled or shuffled."""
    if raw_table.names[0] or len(raw_table.names) == 1:
        return False
    numbers = raw_table.columns[0].numbers
    is_row_number = (numbers >= 0) & (numbers < _MAX_ROW_NUMBER) & (numbers == numbers.round())
    return bool(is_row_number.all()) and len(np.unique(numbers)) == len(numbers)


def _reject_units_row(path: Path, columns: list[RawColumn]) -> None:
    """Reject a units row that has only missing values. Units such as "kB/s" cause a `ParseWarning` instead."""
    first = [None if cells.texts is None or not np.isnan(cells.numbers[0]) else cells.texts[0] for cells in columns]
    if len(first) > 1 and all(cell is not None and fold_text(cell) in MISSING_VALUES for cell in first):
        raise FedLedgerError(f"The first data row of {path} has no values: it looks like a row of units. Remove it.")


def _reject_second_header(path: Path, raw_table: RawTable, header: bool) -> None:
    """Reject a first data row that looks like the header, as it does below a title as wide as the table."""
    names = [name for cells in raw_table.columns if (name := _get_header_candidate(cells))]
    if len(names) == len(raw_table.columns) > 1 and any(map(_ends_with_number, raw_table.columns)):
        advice = f"remove the title above them ('{raw_table.names[0][:40]}')" if header else "omit --no-header"
        raise FedLedgerError(
            f"The first data row of {path} has only text ({', '.join(names[:4])}), above numbers. "
            f"If they are the column names, {advice}. Otherwise remove or correct that row."
        )


def _get_header_candidate(cells: RawColumn) -> str | None:
    """Return the first cell if it could be a column name: text that occurs only once."""
    if cells.texts is None or fold_text(first := str(cells.texts[0])) in MISSING_VALUES:
        return None
    return None if first.lstrip("+-")[:1].isdigit() or first in cells.texts[1:] else first


def _ends_with_number(cells: RawColumn) -> bool:
    return cells.texts is None or bool(np.isfinite(cells.numbers[-1])) or is_number(cells.texts[-1].replace(",", "."))


def _reject_totals_row(path: Path, first: RawColumn) -> None:
    if (
        first.texts is not None
        and fold_text(last := first.texts[-1]).rstrip(":") in _TOTALS_LABELS
        and last not in first.texts[:-1]
    ):
        raise FedLedgerError(f"The last row of {path} ('{last}') looks like totals, not data. Remove it.")


def _deduplicate_names(raw_table: RawTable, notes: list[str]) -> list[str]:
    """Return unique column names. A repeated name gets .1, .2, ... as in pandas, and an empty one its number."""
    names: dict[str, str] = {}
    repeat_counts: Counter[str] = Counter()
    for number, raw_name in enumerate(raw_table.names, 1):
        stem = normalize_text(raw_name) or str(number)
        name = stem
        while fold_text(name) in names:
            repeat_counts[fold_text(stem)] += 1
            name = f"{stem}.{repeat_counts[fold_text(stem)]}"
        if name != stem:
            notes.append(f"The header repeats '{stem}': the later column is renamed to '{name}'.")
        names[fold_text(name)] = name
    return list(names.values())
