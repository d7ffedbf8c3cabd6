"""The in-memory table, and the inference of each column's type: numbers, timestamps or text."""

import difflib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ledger.errors import FedLedgerError

_MAX_LISTED_COLUMNS = 12
MISSING_VALUES = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"})
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d")
_OTHER_TIME = re.compile(r"\d{1,4}[/.-]\d\d?[/.-]\d{2,4}([ T].*)?|\d\d?[ -][^\W\d]{3,9}[ -]\d{2,4}([ T].*)?")
# Digit grouping, parentheses, a currency or a unit. Four groups joined by dots are an IP address.
_FORMATTED_NUMBER = re.compile(r"(?!\d+(\.\d+){3}$)[(+$€£-]*\d[\d.,' ]*([%)€-]| \S{1,5})?")


def normalize_text(text: str) -> str:
    """Normalize the Unicode form, minus signs and whitespace of `text`."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\0", " ").split())


def fold_text(text: str) -> str:
    """Return `text` normalized and case-folded, the form in which names, labels and categories are compared."""
    return normalize_text(text).casefold()


def find_canonical_spellings(texts: NDArray[np.object_], key: Callable[[str], str] = fold_text) -> dict[str, str]:
    """Map each distinct `key` of `texts` to its most common spelling."""
    return {key(cell): cell for cell, _ in reversed(Counter(texts.tolist()).most_common())}


def is_number(text: str) -> bool:
    """Return whether `text` is a decimal number, optionally with a sign and an exponent."""
    return _NUMBER.fullmatch(text) is not None


def format_number(number: float) -> str:
    """Format `number` as a label or category: 1.0 becomes "1", and NaN the empty string."""
    return "" if math.isnan(number) else repr(float(number)).removesuffix(".0")


def map_distinct(function: Callable[[Any], Any], values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Apply `function` to every element of `values`, calling it once per distinct value."""
    items = values.tolist()
    results = {item: function(item) for item in set(items)}
    return np.array([results[item] for item in items], dtype)


@dataclass(frozen=True)
class RawColumn:
    """A column before type inference."""

    numbers: NDArray[np.float64]  # NaN where a cell is not a number
    texts: NDArray[np.object_] | None = None  # the text of the cells that are not numbers; '' elsewhere
    verbatim: bool = False  # never parsed as numbers, so that the identifier 007 differs from 7

    @classmethod
    def parse(cls, numbers: NDArray[np.float64], raw_texts: NDArray[np.object_]) -> RawColumn:
        """Build a column from `numbers`. Where one is NaN, normalize its cell in `raw_texts` and parse it again."""
        texts = np.full(len(numbers), "", object)
        unparsed = np.isnan(numbers)
        texts[unparsed] = map_distinct(normalize_text, raw_texts[unparsed], object)
        return cls(numbers, texts).parse_numbers(_NUMBER)

    @classmethod
    def concatenate(cls, parts: Sequence[RawColumn]) -> RawColumn:
        """Concatenate the `parts` of one column from several files."""
        numbers = np.concatenate([part.numbers for part in parts])
        if all(part.texts is None for part in parts):
            return cls(numbers)
        texts = [np.full(len(part.numbers), "", object) if part.texts is None else part.texts for part in parts]
        return cls(numbers, np.concatenate(texts), parts[0].verbatim)

    def parse_numbers(self, pattern: re.Pattern[str]) -> RawColumn:
        """Return the column with the text cells that match `pattern` parsed as numbers."""
        if self.texts is None or self.verbatim:
            return self
        parsed = map_distinct(
            lambda cell: float(cell.replace(",", ".")) if pattern.fullmatch(cell) else np.nan, self.texts, float
        )
        return RawColumn(np.where(np.isnan(parsed), self.numbers, parsed), np.where(np.isnan(parsed), self.texts, ""))


def parse_decimal_commas(columns: list[RawColumn]) -> list[RawColumn]:
    """Parse cells such as 12,5 as numbers, if one file's `columns` unambiguously use decimal commas."""
    texts = {cell for column in columns if column.texts is not None for cell in column.texts.tolist()}
    if not any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in texts):
        return columns
    magnitudes = (np.abs(np.nan_to_num(column.numbers)) for column in columns)
    if any(
        (magnitude[magnitude > 1] % 1).any() for magnitude in magnitudes
    ):  # in a file with decimal commas, 1.234 may mean 1234
        return columns
    return [column.parse_numbers(_DECIMAL_COMMA) for column in columns]


@dataclass(frozen=True)
class ParseWarning:
    """The cell that prevents a mostly numeric or timestamp column from being parsed, and the reason."""

    row: int
    cause: str


def infer_column_type(cells: RawColumn) -> tuple[NDArray[Any], ParseWarning | None]:
    """Return the column as float64, datetime64 or text, with a warning if text is probably unintended."""
    if cells.texts is not None and cells.verbatim:
        return cells.texts, None
    if cells.texts is None or not cells.texts.any():
        return cells.numbers, None
    is_numeric = ~np.isnan(cells.numbers)
    is_text = map_distinct(lambda cell: cell.casefold() not in MISSING_VALUES, cells.texts, bool)
    if is_numeric.any() and not is_text.any():
        return cells.numbers, None
    text = cells.texts.copy()
    text[is_numeric] = map_distinct(format_number, cells.numbers[is_numeric], object)
    times = map_distinct(_parse_time, cells.texts, object)
    is_time = times.astype(bool)
    if is_time.any() and (is_time == (is_numeric | is_text)).all():
        return times.astype("datetime64[us]"), None
    return text, _find_parse_warning(text, is_numeric, is_text & ~is_time, is_time)


def _parse_time(cell: str) -> datetime | None:
    try:
        timestamp = datetime.fromisoformat(cell) if _ISO_TIME.match(cell) else None
        return timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp and timestamp.tzinfo else timestamp
    except ValueError, OverflowError:  # the offset may move a time out of the years 1 to 9999
        return None


def _find_parse_warning(
    text: NDArray[Any], is_numeric: NDArray[np.bool_], is_other: NDArray[np.bool_], is_time: NDArray[np.bool_]
) -> ParseWarning | None:
    def is_majority(is_parsed: NDArray[np.bool_], pattern: re.Pattern[str]) -> bool:
        matches = is_parsed | map_distinct(lambda cell: pattern.fullmatch(cell) is not None, text, bool)
        return bool(matches.any() and 2 * matches.sum() >= (is_numeric | is_other | is_time).sum())

    if is_majority(is_time, _OTHER_TIME):
        return ParseWarning(int(np.argmax(is_other | is_numeric)), "is not a time of the form 2024-01-31 14:30:00")
    if is_majority(is_numeric, _FORMATTED_NUMBER):
        return ParseWarning(
            int(np.argmax(is_other | is_time)),
            "is not a plain number (no thousands separator or unit, and one kind of decimal mark in a file)",
        )
    return None


@dataclass(frozen=True)
class Table:
    """Typed columns of equal length, with the source file of each row. Column lookups ignore case and spacing."""

    columns: Mapping[str, NDArray[Any]]  # float64 (NaN if missing), datetime64 (NaT), or str objects ('')
    files: tuple[str, ...]
    file_of_row: NDArray[np.intp]  # ascending indices into `files`
    parse_warnings: Mapping[str, ParseWarning] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # messages for the user about how the files were read

    @classmethod
    def from_arrays(cls, columns: Mapping[str, NDArray[Any]], source: str = "the table") -> Table:
        """Build a table from arrays of equal length. `source` is its name in error messages."""
        dtype_by_kind = {"M": "datetime64[us]", "O": "object", "U": "object"}
        typed = {name: array.astype(dtype_by_kind.get(array.dtype.kind, "float64")) for name, array in columns.items()}
        return cls(typed, (source,), np.zeros(len(next(iter(typed.values()))), np.intp))

    def __len__(self) -> int:
        return len(self.file_of_row)

    @property
    def column_names(self) -> list[str]:
        """The column names, in file order."""
        return list(self.columns)

    @cached_property
    def _name_by_key(self) -> dict[str, str]:
        return {fold_text(name): name for name in self.columns}

    def has_column(self, name: str) -> bool:
        """Return whether a column matches `name`."""
        return fold_text(name) in self._name_by_key

    def resolve_column(self, name: str) -> str:
        """Return the exact name of the column that matches `name`. Raise FedLedgerError if there is none."""
        if self.has_column(name):
            return self._name_by_key[fold_text(name)]
        suggestions = difflib.get_close_matches(fold_text(name), self._name_by_key, n=1)
        listed = ", ".join(self.column_names[:_MAX_LISTED_COLUMNS])
        if len(self.column_names) > _MAX_LISTED_COLUMNS:
            listed += ", ..."
        hint = f"Did you mean '{self._name_by_key[suggestions[0]]}'?" if suggestions else f"Its columns are: {listed}."
        raise FedLedgerError("\n".join([f"{self.files[0]} has no column '{name}'. {hint}", *self.notes[:3]]))

    def get_numbers(self, name: str) -> NDArray[np.float64]:
        """Return the column `name` as float64. Raise FedLedgerError if a cell is neither a number nor missing."""
        values = self.columns[self.resolve_column(name)]
        if values.dtype.kind == "f":
            return values
        self.check_parse_warnings([self.resolve_column(name)])
        text = self.get_text(name)
        is_text = map_distinct(lambda cell: fold_text(cell) not in MISSING_VALUES and not is_number(cell), text, bool)
        if is_text.any():
            raise FedLedgerError(f"{self.format_cell(name, int(is_text.argmax()))} is not a number. Correct it.")
        return map_distinct(lambda cell: float(cell) if is_number(cell) else np.nan, text, np.float64)

    def get_text(self, name: str) -> NDArray[np.object_]:
        """Return the column `name` as strings, with '' for a missing number or timestamp."""
        values = self.columns[self.resolve_column(name)]
        if values.dtype.kind == "M":
            return np.where(np.isnat(values), "", values.astype(str)).astype(object)
        return map_distinct(format_number, values, object) if values.dtype.kind == "f" else values

    def get_identifiers(self, name: str, entity_type: str) -> NDArray[np.object_]:
        """Return the column `name` as identifiers, each in its most common letter case.

        Raises FedLedgerError for an empty cell. `entity_type` is the noun for that message, such as "client".
        """
        texts = self.get_text(name)
        if (is_empty := texts == "").any():
            raise FedLedgerError(
                f"{self.format_row_location(int(is_empty.argmax()))} names no {entity_type} in '{name}'. Fill it in."
            )
        spellings = find_canonical_spellings(texts)
        return map_distinct(lambda cell: spellings[fold_text(cell)], texts, object)

    def check_parse_warnings(self, names: Iterable[str], hint: str = "") -> None:
        """Raise FedLedgerError if a column in `names` has a `ParseWarning`. `hint` is appended to the advice."""
        for name in names:
            if warning := self.parse_warnings.get(name):
                raise FedLedgerError(f"{self.format_cell(name, warning.row)} {warning.cause}. Correct it{hint}.")

    def get_file_row_numbers(self) -> NDArray[np.intp]:
        """Return each row's 1-based number among the data rows of its file."""
        return np.arange(len(self)) - np.searchsorted(self.file_of_row, self.file_of_row) + 1

    def format_row_location(self, row: int) -> str:
        """Format the file and data row number of the row at index `row`, for a message."""
        return f"{self.files[self.file_of_row[row]]}, data row {self.get_file_row_numbers()[row]}"

    def format_cell(self, name: str, row: int) -> str:
        """Format the location and value of a cell, for a message."""
        return (
            f"{self.format_row_location(row)}, column '{self.resolve_column(name)}': '{self.get_text(name)[row][:60]}'"
        )
