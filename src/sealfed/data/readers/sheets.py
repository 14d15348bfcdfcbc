"""Rows under a header, as spreadsheets and people save them: delimited text, and Excel."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice, takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from sealfed.base.wording import listed, loosely
from sealfed.config.settings import DataConfig
from sealfed.data.cells import BLANKS
from sealfed.data.readers import decimals, workbooks

MOST_COLUMNS = 50_000
NOTES = "a note, a total or a repeated header"

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 2**21
_QUOTED = r'"([^"]|"")*"'
_TOTAL = r"(?i)(grand )?(totals?|sum):?"
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*")
_UNIT = "[-\N{EN DASH}\N{EM DASH}]+" + r"|\(\D.{0,20}\)|\[\D.{0,20}\]"
_SPARE_SPACES = re.compile(r'("[^"\n]*")|^ +| +(?= |$)', re.MULTILINE)


@dataclass(frozen=True)
class ReadOptions:
    """The config and hints with which a file is read."""

    config: DataConfig
    expected: Collection[str]  # Column names, by which the header row is recognised.
    as_text: bool = False  # Leave what looks like a number as it is.


@dataclass(frozen=True)
class _Header:
    rows_above_data: int
    names: list[str]
    score: tuple[int, int]  # How many expected names it has, and how well the rows fit it.
    titles: int = 0  # Rows that were skipped above a table with no header.


def decoded(content: bytes, encoding: str, most: int = -1) -> str:
    return io.TextIOWrapper(io.BytesIO(content), encoding).read(most).removeprefix("\ufeff")


def delimited(
    content: bytes, suffix: str, options: ReadOptions, left_out: Counter[str]
) -> pd.DataFrame:
    config, encoding = options.config, options.config.encoding
    sample = decoded(content, encoding, _SAMPLE_CHARACTERS)
    if "\0" in sample:
        raise ValueError('it is not text in data.encoding. For UTF-16, set that to "utf-16"')
    delimiters = "\t" + _DELIMITERS if suffix == ".tsv" else _DELIMITERS
    headers = {each: _header(_sampled(sample, each), options) for each in delimiters}
    delimiter = max(headers, key=lambda each: headers[each].score)
    header = headers[delimiter]
    if spaced := _spaced_header(sample, options, header, delimiter):
        header, delimiter = spaced, " "
        content, encoding = _single_spaced(decoded(content, encoding)).encode(), "utf-8"
    _require_names(header, options)

    table = None
    if delimiter == "\t":
        table = _unquoted(content, encoding, header)
    if table is None:
        table = _parsed(content, encoding, header, delimiter, '"')
    left_out[NOTES] += table.attrs.pop("notes") + header.titles
    table = _cleaned(table, header.names, left_out)
    if not options.as_text:
        words = [config.site, config.group, *(config.text or ()), *(config.categories or ())]
        skip = [name for name in table if loosely(name) in map(loosely, words)]
        decimals.plain(table, config.decimal, delimiter, skip)
    return table


def excel(content: bytes, options: ReadOptions, left_out: Counter[str]) -> pd.DataFrame:
    sheets = {
        name: _grid(sheet, len(options.config.columns or ()))
        for name, sheet in workbooks.read(content, options.config.sheet).items()
        if sheet["rows"]
    }
    if not sheets:
        raise ValueError("it is empty")
    headers = {
        name: _header(sheet.head(_SAMPLE_ROWS).to_numpy().tolist(), options)
        for name, sheet in sheets.items()
    }
    best = max(header.score[0] for header in headers.values())
    names = [name for name in headers if headers[name].score[0] == best]
    if len(names) != 1:
        raise ValueError(f"the data could be on the sheets {listed(names)}. Set data.sheet")
    header, table = headers[names[0]], sheets[names[0]]
    _require_names(header, options)
    left_out[NOTES] += header.titles
    return _cleaned(table.iloc[header.rows_above_data :], header.names, left_out)


def _grid(sheet: workbooks.Sheet, given: int) -> pd.DataFrame:
    """An empty column is kept only where it has one of the `given` names of data.columns."""
    cells = dict(zip(sheet["columns"], sheet["cells"], strict=True))
    table = pd.DataFrame(cells, sheet["rows"], dtype=str)
    first, last = min(cells), max(cells)
    if len(cells) < given and given in (last, last - first + 1):
        return table.reindex(columns=range(last - given + 1, last + 1), fill_value="")
    return table


def _single_spaced(text: str) -> str:
    return _SPARE_SPACES.sub(r"\1", text.replace("\t", " "))


def _spaced_header(
    sample: str, options: ReadOptions, best: _Header, delimiter: str
) -> _Header | None:
    """The header, if spaces separate the columns better than the best other delimiter does.

    Titles and cells hold spaces too, so it takes more than an equal fit.
    """
    lines = "".join(islice(io.StringIO(sample), _SAMPLE_ROWS))
    rows = _sampled(_single_spaced(lines), " ")
    header = _header(rows, options)
    body = [row for row in rows[header.rows_above_data :] if row]
    if not body or len(header.names) < 2:
        return None
    [(width, _)] = Counter(map(len, body)).most_common(1)
    if width != len(header.names) or best.score[0]:
        return None
    if header.score[0]:
        if header.names[-1]:
            return header
        # R writes no name above its row names, which come first.
        distinct = len({row[0] for row in body}) == len(body)
        return replace(header, names=["", *header.names[:-1]]) if distinct else header
    if not options.config.columns:
        return None
    # With no header to go by, any other delimiter must be a number's decimal comma.
    bare = _sampled(_single_spaced(re.sub(r'"[^"\n]*"', "x", lines)), " ")[header.rows_above_data :]
    marked = [cell for row in bare if len(row) == width for cell in row if re.search("[,;|]", cell)]
    if not all(re.fullmatch(r"[+-]?[\d.]+,[\d.]+", cell) for cell in marked):
        return None
    wins_a_tie = delimiter == "," and header.score == best.score
    return header if wins_a_tie or 2 * best.score[1] < header.score[1] else None


def _sampled(sample: str, delimiter: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLE_CHARACTERS))
    return list(islice(csv.reader(io.StringIO(sample), delimiter=delimiter), _SAMPLE_ROWS))


def _header(rows: Sequence[list[str]], options: ReadOptions) -> _Header:
    """The first row with the most expected names, or else data.columns, or else the first row."""
    given = options.config.columns
    expected = set(map(loosely, given or options.expected))
    filled = {number: row for number, row in enumerate(rows) if "".join(row).strip()}
    if not filled:
        return _Header(0, [], (-1, 0))
    found = {n: len(expected.intersection(map(loosely, row))) for n, row in filled.items()}
    # A title can be one of the names too, but it is not as wide as the header.
    first = max(filled, key=lambda n: (found[n], found[n] and sum(map(bool, filled[n])) > 1))
    cells = set(map(loosely, filter(None, filled[first])))
    # Cells can equal some of the names by chance, as a row of a, b and c does.
    whole = cells <= expected or cells >= set(map(loosely, options.expected))
    if given and not (whole and 2 * found[first] > len(given)):
        titles = _titles(filled, len(given))
        body = {number: row for number, row in filled.items() if number not in titles}
        [(width, count)] = Counter(map(len, body.values())).most_common(1)
        # Rows to predict may lack the label.
        unlabelled = [name for name in given if name != options.config.label_column]
        lacking = width == len(unlabelled) and options.config.label_column not in options.expected
        names = unlabelled if lacking else given
        return _Header(min(body), names, (0, count if width == len(names) else 0), len(titles))
    names = [name.strip() for name in filled[first]]
    widths = [len(row) for number, row in filled.items() if number > first]
    if widths and min(widths) > len(names) > 1:
        names += [""] * (min(widths) - len(names))
    return _Header(first + 1, names, (found[first], len(names)))


def _titles(rows: dict[int, list[str]], given: int) -> list[int]:
    """The rows at the top that are no data. A row that has only lost a cell is not among them."""
    # A short table can have more titles than rows.
    wide = [row for row in rows.values() if len(row) > 1 or given < 3] or list(rows.values())
    [(width, _)] = Counter(map(len, reversed(wide))).most_common(1)
    lower = [row for row in rows.values() if len(row) == width][1:] or [[""] * width]
    numeric = [2 * sum(map(_is_number, cells)) > len(cells) for cells in zip(*lower, strict=True)]

    def is_title(row: list[str]) -> bool:
        cells = [cell.strip() for cell in row]
        filled = list(filter(None, cells))
        # Words where the table has its first number.
        has_words = any(
            cell.lower() not in ("", *BLANKS) and not _is_number(cell)
            for cell in list(compress(cells, numeric))[:1]
        )
        if len(row) == width:  # A spreadsheet pads its titles.
            return width > 1 and len(filled) == 1 and has_words
        if len(filled) == 1:
            return not _is_number(filled[0])
        if any(map(_is_number, filled)):
            return has_words and abs(len(row) - width) > 1
        return sum(numeric) > 1

    titles = list(takewhile(lambda number: is_title(rows[number]), rows))
    return titles if len(titles) < len(rows) else []


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _require_names(header: _Header, options: ReadOptions) -> None:
    if not header.names:
        raise ValueError("it is empty")
    if len(header.names) > MOST_COLUMNS:
        raise ValueError(f"it has {len(header.names):,} columns, and the limit is {MOST_COLUMNS:,}")
    counts = Counter(filter(None, header.names))
    if max(counts.values(), default=0) > 1:
        if header.score[0]:
            [(name, _)] = counts.most_common(1)
            raise ValueError(f'it has two columns named "{name}". Rename one, or remove it')
        raise ValueError(
            f"no row at its top names {listed(options.expected, 3)}. "
            "If it has no header, give the names in data.columns"
        )


def _unquoted(content: bytes, encoding: str, header: _Header) -> pd.DataFrame | None:
    """Between tabs a quote is mostly just a character, as in GLUE. None if here it is not."""
    try:
        table = _parsed(content, encoding, header, "\t", False)
    except ValueError:
        return None
    cells = pd.concat([column[column.str.contains('"')] for _, column in table.items()])
    return None if len(cells) and cells.str.fullmatch(_QUOTED).all() else table


def _parsed(
    content: bytes, encoding: str, header: _Header, delimiter: str, quote: str | bool
) -> pd.DataFrame:
    """Arrow is strict about the width of a row, where pandas would fill a short one in silence."""
    skipped: dict[int, str] = {}
    ragged: list[Any] = []

    def on_invalid_row(row: Any) -> str:
        above = row.number <= header.rows_above_data
        if above or (row.actual_columns == 1 and '"' not in row.text.strip().strip('"')):
            skipped[row.number] = "" if above else row.text.strip()
            return "skip"
        if not row.text.replace(delimiter, "").strip():
            skipped[row.number] = ""
            return "skip"
        ragged.append(row)
        return "error"

    names = [str(number) for number in range(1, len(header.names) + 1)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2**26, column_names=names, encoding=encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=quote,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        if ragged:
            raise _ragged_row_error(ragged[0].number, ragged[0].actual_columns, header) from None
        raise UnicodeError(error) if "UTF8" in str(error) else ValueError(error) from None
    numbers = np.arange(1, len(table) + len(skipped) + 1)
    table.index = np.delete(numbers, np.array(list(skipped), int) - 1)
    table = table[table.index > header.rows_above_data]

    # A lone cell below the last row is a note. Among the rows, it is a broken one.
    last = next((n for n in table.index[::-1] if "".join(table.loc[n]).strip()), 0)
    notes = {number: text for number, text in skipped.items() if text}
    for number, text in notes.items():
        if number < last or not last or "\n" in text or (not quote and '"' in text):
            raise _ragged_row_error(number, 1, header)
    ends_with_quote = content[-256:].rstrip(b"\0\r\n ").endswith(b'"')
    if last and table.loc[last].iloc[-1].endswith("\n") and not ends_with_quote:
        raise ValueError(f"row {last} opens a quote that is never closed")
    table.attrs["notes"] = len(notes)
    return table


def _ragged_row_error(number: int, cells: int, header: _Header) -> ValueError:
    return ValueError(
        f"row {number} has {cells} cell(s), but there are {len(header.names)} columns: "
        f"{listed(header.names, 5)}. Look for a lost cell, or a stray quote or separator"
    )


def _cleaned(table: pd.DataFrame, names: list[str], left_out: Counter[str]) -> pd.DataFrame:
    if len(names) != table.shape[1]:
        raise ValueError(f"it has {table.shape[1]} columns, and data.columns names {len(names)}")
    columns = {}
    for index, (name, (number, column)) in enumerate(zip(names, table.items(), strict=True)):
        cells = column.str.strip()
        cells = cells.where(cells != "")
        if name:
            columns[name] = cells
        # pandas and R save their row names first, under no name.
        elif index and cells.notna().any():
            raise ValueError(
                f"column {number} has no name, but row {cells.first_valid_index()} has a value "
                "in it. Name it, or remove it"
            )
    table = pd.DataFrame(columns).dropna(how="all")
    alike = [table[name] == name for name in list(table)[:20]]
    notes = np.all(alike, axis=0) & (len(alike) > 1)
    if len(table) and len(alike) > 1:
        notes[-1] |= table.iloc[-1].dropna().head(1).str.fullmatch(_TOTAL).any()
        notes[0] |= _starts_with_units(table)
    left_out[NOTES] += int(notes.sum())
    return table[~notes] if notes.any() else table


def _starts_with_units(table: pd.DataFrame) -> bool:
    """Whether the first row has only dashes and bracketed words, as in (mg), above numbers."""
    first = table.iloc[0].dropna()
    if len(table) < 2 or not first.str.fullmatch(_UNIT).all():
        return False
    return any(map(_is_number, table.iloc[1][first.index].dropna()))
