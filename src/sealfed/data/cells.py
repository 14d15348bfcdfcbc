"""Parses a column's cells as numbers, booleans, text or missing values."""

import contextlib
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import at, loosely
from sealfed.config.settings import DataConfig

Indices = NDArray[np.intp]  # Of rows, or of a column's distinct values.
RowMask = NDArray[np.bool_]

UNKNOWN = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?")
# In a numeric column these are missing values too. In a text column they are kept as values.
BLANKS = (*UNKNOWN, "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")

_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# Case can be all that tells such codes apart, as in the genotypes AA, Aa and aa.
_CASED = r"[^mfynt\W\d]|" + "|".join(letter * 2 for letter in "abcdefghijklmnopqrstuvwxyz")
_FORMATTED_NUMBER = "[$€£(+\N{MINUS SIGN} -]*" + r"\d[\d,']*(\.\d+)?(,\d+)? ?[%$€£)]?"
_LONGEST_KEY = 200
_FEW = 100  # Values.
_LARGEST = 1e19  # Its square still fits in a sum.
_YEAR_FIRST, _DAY_ZERO = r"(19|20)\d\d[-/]?\d\d[-/]?\d\d", pd.Timestamp("1899-12-30", tz="UTC")


class Column:
    """A column, parsed once for all sites. Its properties are computed on first use."""

    def __init__(self, cells: pd.Series, missing: Collection[Any] = ()) -> None:
        self.name, self.cells = str(cells.name), cells
        self._missing = set(keys(missing)) if len(missing) else set()
        numbers = all_numbers(cells)
        self.all_numeric = numbers is not None
        if numbers is None:
            numbers = self._per_row(_numbers(self._texts), np.nan)
        if self._missing:
            is_missing = np.isin(numbers, _numbers(pd.Series(list(self._missing), dtype=str)))
            numbers = np.where(is_missing, np.nan, numbers)
        self.numbers: Floats = np.array(numbers)
        self._matches: dict[str, RowMask] = {}

    @classmethod
    def of(cls, table: pd.DataFrame, name: str, config: DataConfig) -> "Column":
        return cls(table[name], missing_spellings(name, config))

    @property
    def spellings(self) -> list[Any]:
        """Each distinct value, as it was written."""
        return self._distinct[1]

    @cached_property
    def keys(self) -> NDArray[Any]:
        """For each distinct value, the form in which it is compared."""
        return keys(self._texts)

    @cached_property
    def codes(self) -> Indices:
        """Each row's index among the distinct values, or -1 where it is missing."""
        is_missing = self._texts == ""
        if self._missing:
            is_missing |= pd.Series(self.keys).isin(self._missing)
        return self._per_row(np.where(is_missing, -1, np.arange(len(is_missing))), -1)

    @cached_property
    def merged(self) -> tuple[Indices, NDArray[Any]]:
        """As `codes` and `keys`, with the spellings of one value taken together."""
        codes, distinct = pd.factorize(self.keys)
        return np.append(codes, -1)[self.codes], distinct

    @cached_property
    def days(self) -> Floats:
        """Dates as spreadsheets count them. Numbers are taken to be such counts already."""
        texts = self._texts.where(self._texts.str.match(_YEAR_FIRST))
        dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        days = self._per_row(((dates - _DAY_ZERO) / pd.Timedelta(days=1)).to_numpy(float), np.nan)
        if (unparsed := self.words & np.isnan(days)).any():
            raise self._cell_error(
                int(unparsed.argmax()), "a date such as 2024-01-31", "leave it out"
            )
        return np.where(np.isnan(days), self.numbers, days)

    @cached_property
    def booleans(self) -> Floats:
        """1 or 0 where a cell is true, yes, false or no, and otherwise NaN."""
        if self.all_numeric:
            return np.broadcast_to(np.nan, len(self.cells))
        booleans = self._per_row(self._texts.str.lower().map(_BOOLEANS).to_numpy(float), np.nan)
        return np.where(self.codes < 0, np.nan, booleans)

    @cached_property
    def words(self) -> RowMask:
        """The rows that hold text: a value that is neither a number nor a boolean."""
        if self.all_numeric:
            return np.broadcast_to(False, len(self.cells))
        filled = (self.codes >= 0) & ~self.holds(BLANKS)
        return np.asarray(filled & np.isnan(self.numbers) & np.isnan(self.booleans))

    @cached_property
    def formatted(self) -> RowMask:
        """The rows whose text is a formatted number, such as "$1,200" or "5%"."""
        if self.all_numeric:
            return self.words
        return np.asarray(
            self.words & self._per_row(self._texts.str.fullmatch(_FORMATTED_NUMBER), False)
        )

    def holds(self, texts: Collection[str]) -> RowMask:
        return self._per_row(self._texts.str.lower().isin(texts), False)

    def matches(self, pattern: str) -> RowMask:
        """The rows in whose text the pattern is found, in either case."""
        if pattern not in self._matches:
            found = pc.match_substring_regex(pa.array(self._texts), pattern, ignore_case=True)
            self._matches[pattern] = self._per_row(np.asarray(found), False)
        return self._matches[pattern]

    def keys_at(self, rows: Indices) -> list[str]:
        """The distinct values of these rows."""
        return list(dict.fromkeys(self.keys[[c for c in np.unique(self.codes[rows]) if c >= 0]]))

    def positions(self, known: list[str]) -> Indices:
        """Each row's index among the `known` keys, or -1."""
        found = pd.Index(known, dtype=object).get_indexer(self.keys)
        return np.asarray(np.append(found, -1)[self.codes])

    def as_numbers(self, remedy: str) -> Floats:
        """The column as floats, NaN where missing. Raises a DataError that suggests `remedy`."""
        if (first := self._first_invalid) is not None:
            limit = "" if self.words[first] else f" below {_LARGEST:g}"
            raise self._cell_error(first, f"a plain number{limit}", remedy)
        return self.numbers if self.all_numeric else self._numbers_and_booleans

    def _cell_error(self, row: int, needed: str, remedy: str) -> DataError:
        return DataError(
            f'{at(self.cells.index[row])}: column "{self.name}" holds '
            f'"{str(self.cells.iloc[row])[:40]}", where {needed} is needed. '
            f"Correct the cell, list the spelling under data.missing, or {remedy}."
        )

    @cached_property
    def _first_invalid(self) -> int | None:
        """Cached, since every simulated site asks about the same column."""
        invalid = self.words | (np.abs(self.numbers) >= _LARGEST)
        return int(invalid.argmax()) if invalid.any() else None

    @cached_property
    def _numbers_and_booleans(self) -> Floats:
        return np.where(np.isnan(self.numbers), self.booleans, self.numbers)

    @cached_property
    def _distinct(self) -> tuple[Indices, list[Any]]:
        try:
            codes, values = pd.factorize(self.cells)
        except TypeError:  # Lists and dicts.
            codes, values = pd.factorize(self.cells.astype(str))
        return codes, [
            value.strip() if isinstance(value, str) else value for value in values.tolist()
        ]

    @cached_property
    def _texts(self) -> pd.Series:
        return pd.Series(list(map(str, self.spellings)), dtype=str)

    def _per_row(self, values: Any, empty: Any) -> NDArray[Any]:
        """Expand one value per distinct cell to one per row, with `empty` for missing cells."""
        return np.asarray(np.append(values, empty)[self._distinct[0]])


def missing_spellings(name: str, config: DataConfig) -> list[Any]:
    """What data.missing lists for this column."""
    lists = config.missing if isinstance(config.missing, dict) else {"*": config.missing}
    applies = (lists[key] for key in lists if key == "*" or loosely(key) == loosely(name))
    return [spelling for spellings in applies for spelling in spellings]


def keys(values: Collection[Any]) -> NDArray[Any]:
    """Values with one meaning get one key: "Male" and " male.", or 1, "1.0" and "01"."""
    if len(values) <= _FEW and all(isinstance(value, str | int) for value in values):
        return _keys_of_few(tuple(map(str, values))).copy()
    return _keys(values)


@lru_cache(256)  # Many sites, or many columns, hold the same few values.
def _keys_of_few(texts: tuple[str, ...]) -> NDArray[Any]:
    return _keys(texts)


def _keys(values: Collection[Any]) -> NDArray[Any]:
    series = values if isinstance(values, pd.Series) else pd.Series(list(values), dtype=object)
    texts = series.astype(str).str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    texts = texts.str.strip().str.replace(r"(\w\w)\.$", r"\1", regex=True).str[:_LONGEST_KEY]
    lower = texts.str.casefold()
    found = np.array(lower.mask(lower.str.fullmatch(_CASED), texts), object)
    numbers = _numbers(texts)
    exact = np.abs(numbers) < 1e15
    found[exact] = [f"{number + 0:.15g}" for number in numbers[exact]]
    return found


def all_numbers(cells: pd.Series) -> Floats | None:
    """None unless every cell is a plain number or empty."""
    if pd.api.types.is_bool_dtype(cells):
        return None
    if pd.api.types.is_numeric_dtype(cells):
        return np.asarray(cells.to_numpy(np.float64, na_value=np.nan))
    if isinstance(cells.dtype, pd.StringDtype):
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(pa.array(cells).cast(pa.float64()))
    return None


def _numbers(texts: pd.Series) -> Floats:
    return np.asarray(pd.to_numeric(texts, errors="coerce"), np.float64)
