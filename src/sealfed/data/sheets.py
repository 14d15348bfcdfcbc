"""Rows under a header, as spreadsheets and people save them: delimited text, and Excel."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from sealfed.config import DataConfig
from sealfed.data import decimals
from sealfed.data.places import listed, loosely

MOST_COLUMNS = 50_000
NOTES = "a note, a total or a repeated header"

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 2**21
_QUOTED = r'"([^"]|"")*"'
_TOTAL = r"(?i)(grand )?(totals?|sum):?"


@dataclass(frozen=True)
class Reading:
    """What helps to read a file."""

    config: DataConfig
    expected: Collection[str]  # Column names, by which the header is known.
    as_text: bool = False  # Leave what looks like a number as it is.


@dataclass(frozen=True)
class _Header:
    rows_above_data: int
    names: list[str]
    merit: tuple[int, int]  # How many expected names it has, and how well the rows fit it.


def delimited(path: Path, reading: Reading, left_out: Counter[str]) -> pd.DataFrame:
    config = reading.config
    with path.open(encoding=config.encoding) as file:
        sample = file.read(_SAMPLE_CHARACTERS).removeprefix("\ufeff")
    if "\0" in sample:
        raise ValueError('it is not text in data.encoding. For UTF-16, set that to "utf-16"')
    delimiters = "\t" * (path.suffix.lower() == ".tsv") + _DELIMITERS
    headers = {each: _header(_sampled(sample, each), reading) for each in delimiters}
    delimiter = max(headers, key=lambda each: headers[each].merit)
    header = headers[delimiter]
    _require_names(header, reading)

    table = None
    if delimiter == "\t":
        table = _unquoted(path, config, header)
    if table is None:
        table = _parsed(path, config, header, delimiter, '"')
    left_out[NOTES] += table.attrs.pop("notes")
    table = _tidied(table, header.names, left_out)
    if not reading.as_text:
        words = [config.site, config.group, *(config.text or ()), *(config.categories or ())]
        skip = [name for name in table if loosely(name) in map(loosely, words)]
        decimals.plain(table, config.decimal, delimiter, skip)
    return table


def excel(path: Path, reading: Reading, left_out: Counter[str]) -> pd.DataFrame:
    import python_calamine

    options = {
        "header": None,
        "dtype": str,
        "keep_default_na": False,
        "engine": "calamine",
    }
    try:
        sheets = pd.read_excel(path, reading.config.sheet and [reading.config.sheet], **options)
    except python_calamine.CalamineError as error:
        raise ValueError(error) from None
    headers = {
        name: _header(sheet.head(_SAMPLE_ROWS).fillna("").to_numpy().tolist(), reading)
        for name, sheet in sheets.items()
    }
    best = max(header.merit[0] for header in headers.values())
    names = [name for name in headers if headers[name].merit[0] == best and len(sheets[name])]
    if len(names) != 1:
        raise ValueError(f"the data could be on the sheets {listed(names)}. Set data.sheet")
    header, table = headers[names[0]], sheets[names[0]]
    _require_names(header, reading)
    table.index += 1
    return _tidied(table[header.rows_above_data :], header.names, left_out)


def _sampled(sample: str, delimiter: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLE_CHARACTERS))
    return list(islice(csv.reader(io.StringIO(sample), delimiter=delimiter), _SAMPLE_ROWS))


def _header(rows: Sequence[list[str]], reading: Reading) -> _Header:
    """The first row with the most expected names, or else data.columns, or else the first row."""
    given = reading.config.columns
    expected = set(map(loosely, given or reading.expected))
    filled = {number: row for number, row in enumerate(rows) if "".join(row).strip()}
    if not filled:
        return _Header(0, [], (-1, 0))
    found = {n: len(expected.intersection(map(loosely, row))) for n, row in filled.items()}
    # A title can be one of the names too, but it is not as wide as the header.
    first = max(filled, key=lambda n: (found[n], found[n] and sum(map(bool, filled[n])) > 1))
    cells = set(map(loosely, filter(None, filled[first])))
    # Cells can equal some of the names by chance, as a row of a, b and c does.
    whole = cells <= expected or cells >= set(map(loosely, reading.expected))
    if given and not (whole and 2 * found[first] > len(given)):
        [(width, count)] = Counter(map(len, filled.values())).most_common(1)
        # Rows to predict may lack the label.
        unlabelled = [name for name in given if name != reading.config.label_column]
        lacking = width == len(unlabelled) and reading.config.label_column not in reading.expected
        names = unlabelled if lacking else given
        return _Header(0, names, (0, count * (width == len(names))))
    names = [name.strip() for name in filled[first]]
    widths = [len(row) for number, row in filled.items() if number > first]
    if widths and min(widths) > len(names) > 1:
        names += [""] * (min(widths) - len(names))
    return _Header(first + 1, names, (found[first], len(names)))


def _require_names(header: _Header, reading: Reading) -> None:
    if not header.names:
        raise ValueError("it is empty")
    if len(header.names) > MOST_COLUMNS:
        raise ValueError(f"it has {len(header.names):,} columns, and the limit is {MOST_COLUMNS:,}")
    for name, count in Counter(filter(None, header.names)).most_common(1):
        if count > 1 and header.merit[0]:
            raise ValueError(f'it has two columns named "{name}". Rename one, or remove it')
        if count > 1:
            raise ValueError(
                f"no row at its top names {listed(reading.expected, 3)}. "
                "If it has no header, give the names in data.columns"
            )


def _unquoted(path: Path, config: DataConfig, header: _Header) -> pd.DataFrame | None:
    """Between tabs a quote is mostly just a character, as in GLUE. None if here it is not."""
    try:
        table = _parsed(path, config, header, "\t", False)
    except ValueError:
        return None
    cells = pd.concat([column[column.str.contains('"')] for _, column in table.items()])
    return None if len(cells) and cells.str.fullmatch(_QUOTED).all() else table


def _parsed(
    path: Path, config: DataConfig, header: _Header, delimiter: str, quote: str | bool
) -> pd.DataFrame:
    """Arrow is strict about the width of a row, where pandas would fill a short one in silence."""
    odd: dict[int, str] = {}
    wrong: list[Any] = []

    def on_odd(row: Any) -> str:
        above = row.number <= header.rows_above_data
        if above or (row.actual_columns == 1 and '"' not in row.text.strip().strip('"')):
            odd[row.number] = "" if above else row.text.strip()
            return "skip"
        if not row.text.replace(delimiter, "").strip():
            odd[row.number] = ""
            return "skip"
        wrong.append(row)
        return "error"

    names = list(map(str, range(len(header.names))))
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2**26, column_names=names, encoding=config.encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=quote,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_odd,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        if wrong:
            raise _ragged(wrong[0].number, wrong[0].actual_columns, header) from None
        raise UnicodeError(error) if "UTF8" in str(error) else ValueError(error) from None
    numbers = np.arange(1, len(table) + len(odd) + 1)
    table.index = np.delete(numbers, np.array(list(odd), int) - 1)
    table = table[table.index > header.rows_above_data]

    # A lone cell below the last row is a note. Among the rows, it is a broken one.
    last = next((n for n in table.index[::-1] if "".join(table.loc[n]).strip()), 0)
    notes = {number: text for number, text in odd.items() if text}
    for number, text in notes.items():
        if number < last or not last or "\n" in text or (not quote and '"' in text):
            raise _ragged(number, 1, header)
    if last and table.loc[last].iloc[-1].endswith("\n") and not _ends_with_quote(path):
        raise ValueError(f"row {last} opens a quote that is never closed")
    table.attrs["notes"] = len(notes)
    return table


def _ends_with_quote(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        return file.read().rstrip(b"\0\r\n ").endswith(b'"')


def _ragged(number: int, cells: int, header: _Header) -> ValueError:
    return ValueError(
        f"row {number} has {cells} cell(s), but there are {len(header.names)} columns: "
        f"{listed(header.names, 5)}. Look for a lost cell, or a stray quote or separator"
    )


def _tidied(table: pd.DataFrame, names: list[str], left_out: Counter[str]) -> pd.DataFrame:
    if len(names) != table.shape[1]:
        raise ValueError(f"it has {table.shape[1]} columns, and data.columns names {len(names)}")
    columns = {}
    for index, (name, (_, column)) in enumerate(zip(names, table.items(), strict=True)):
        cells = column.str.strip()
        cells = cells.where(cells != "")
        if name:
            columns[name] = cells
        # pandas and R save their row names first, under no name.
        elif index and cells.notna().any():
            raise ValueError(f"column {index + 1} has no name. Name it, or remove it")
    table = pd.DataFrame(columns).dropna(how="all")
    alike = [table[name] == name for name in list(table)[:20]]
    notes = np.all(alike, axis=0) & (len(alike) > 1)
    if len(table) and len(alike) > 1:
        notes[-1] |= table.iloc[-1].dropna().head(1).str.fullmatch(_TOTAL).any()
    left_out[NOTES] += int(notes.sum())
    return table[~notes] if notes.any() else table
