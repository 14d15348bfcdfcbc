"""From data.path to one table. Its index says where each row came from, for error messages."""

import csv
import glob
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sealfed.config import DIGITS, suggestion
from sealfed.errors import ConfigError, DataError

# In a folder, the first of these groups that is present is the data, and the rest are notes.
_SUFFIXES = ((".parquet", ".csv", ".tsv", ".jsonl"), (".json",), (".txt",))
_KINDS = ", ".join(suffix for group in _SUFFIXES for suffix in group)
_CSV_FORM = "A CSV file must be UTF-8, with commas between columns and their names on line 1."


def read(
    path: str | None,
    required: Collection[str],
    names: list[str] | None = None,
    *,
    as_text: bool = False,
    split: str = "train",
) -> pd.DataFrame:
    """The rows, indexed by source and row number. `names` are for files that have no header."""
    if path is None:
        raise ConfigError("data.path is missing. Name a file, a folder or a glob.")
    if path == DIGITS:
        tables = {path: _digits()}
    elif path.startswith("hf://"):
        tables = {path: _hub(path, split)}
    else:
        tables = {str(file): _file(file, required, names, as_text) for file in _files(path)}
    return joined(tables, required)


def joined(tables: Mapping[str, pd.DataFrame], required: Collection[str] = ()) -> pd.DataFrame:
    """Every source must have the same columns."""
    first = next(iter(tables))
    for source, table in tables.items():
        require(table, required, source)
        if odd := set(table.columns) ^ set(tables[first].columns):
            raise DataError(f"{first} and {source} differ in the columns {_listed(sorted(odd))}.")
        if table.empty:
            raise DataError(f"{source} has no rows.")
    return pd.concat(tables, names=["source", "row"])


def require(table: pd.DataFrame, columns: Collection[str], source: str | None = None) -> None:
    for column in columns:
        if column not in table:
            raise DataError(
                f'{source or table.index[0][0]} has no column "{column}".'
                f"{suggestion(column, table.columns)} Its columns are {_listed(table.columns)}."
            )


def from_python(rows: Any) -> pd.DataFrame:
    table = rows.to_pandas() if hasattr(rows, "to_pandas") else pd.DataFrame(rows, dtype=object)
    return _numbered(table.copy(), 1)


def _files(path: str) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    pattern = f"{glob.escape(path)}/*" if Path(path).is_dir() else path
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    for group in _SUFFIXES:
        if files := [file for file in found if file.suffix.lower() in group and file.is_file()]:
            return files
    problem = (
        f"holds no file of the kinds {_KINDS}" if found or pattern != path else "does not exist"
    )
    raise DataError(f"data.path is {path}, which {problem}.")


def _file(path: Path, named: Collection[str], names: list[str] | None, text: bool) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix in (".csv", ".tsv"):
            return _csv(path, named, names, text)
        if suffix in (".json", ".jsonl"):
            return _json(path)
        if suffix == ".txt":
            paragraphs = re.split(r"\n\s*\n", path.read_text("utf-8-sig").strip())
            return _numbered(pd.DataFrame({"text": paragraphs}), 1)
        if suffix != ".parquet":
            raise ValueError(f"it is none of {_KINDS}")
        table = pd.read_parquet(path)
    except (OSError, ValueError, pd.errors.ParserWarning) as error:
        form = f" {_CSV_FORM}" if suffix == ".csv" else ""
        raise DataError(f"{path} cannot be read: {str(error).strip().rstrip('.')}.{form}") from None
    # An index that pandas saved is no feature, but it may be the label or the site.
    return _numbered(table.reset_index([name for name in table.index.names if name in named]), 1)


def _json(path: Path) -> pd.DataFrame:
    """Values keep their own types: pandas would make "007" a number, and a column of dates."""
    content = path.read_text("utf-8-sig")
    if path.suffix.lower() == ".jsonl":
        rows = {}
        for number, line in enumerate(content.split("\n"), 1):
            try:
                if line.strip():
                    rows[number] = json.loads(line)
            except ValueError:
                raise ValueError(f"line {number} is not JSON") from None
    else:
        whole = json.loads(content)
        if isinstance(whole, dict) and {"Definition", "Instances"} <= whole.keys():
            task = {"task": path.stem, "definition": whole["Definition"]}
            whole = [task | row for row in whole["Instances"]]
        if not isinstance(whole, list):
            raise ValueError("it is neither a list of rows nor a Natural Instructions task")
        rows = dict(enumerate(whole, 1))
    for number in (number for number, row in rows.items() if not isinstance(row, dict)):
        raise ValueError(f"row {number} is not an object of names and values")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _csv(path: Path, named: Collection[str], given: list[str] | None, text: bool) -> pd.DataFrame:
    tabs = path.suffix.lower() == ".tsv"
    read = partial(
        pd.read_csv,
        path,
        sep="\t" if tabs else ",",
        quoting=csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL,
        header=None,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    # Read apart from the rows, since pandas would rename a repeated or missing name.
    names = given or [name.strip() for name in read(nrows=1, dtype=str).iloc[0]]
    if len(names) == 1 and not text:
        raise ValueError(f"its first line has the single column {_listed(names)}")
    counts = Counter(names)
    for index, name in enumerate(names):
        if not name:
            raise ValueError(f"column {index + 1} has no name. Name it, or remove it.")
        if counts[name] > 1:
            raise ValueError(f'it has two columns named "{name}". Rename one, or remove it.')
    with warnings.catch_warnings():
        # Of rows that are longer than the header, pandas would only warn that it drops the rest.
        warnings.simplefilter("error", pd.errors.ParserWarning)
        table = read(
            header=None if given else 0,
            names=names,
            dtype=str if text else dict.fromkeys(named, str),
            index_col=False,
            na_values=[""],
            low_memory=False,
        )
    return _numbered(table, 1 if given else 2).dropna(how="all")


def _hub(path: str, split: str) -> pd.DataFrame:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        name, _, subset = path.removeprefix("hf://").partition(":")
        dataset = datasets.load_dataset(name, subset or None, split=split)
    except Exception as error:
        raise DataError(f"{path} cannot be loaded: {error}") from error
    return _numbered(dataset.to_pandas(), 1)


def _digits() -> pd.DataFrame:
    from sklearn.datasets import load_digits

    return _numbered(load_digits(as_frame=True).frame.rename(columns={"target": "label"}), 1)


def _numbered(table: pd.DataFrame, first: int) -> pd.DataFrame:
    """The columns that hold data. pandas leaves its row numbers behind in ones of these names."""
    table.index = pd.RangeIndex(first, first + len(table))
    table.columns = pd.Index(map(str, table.columns), dtype=str)
    return table.loc[:, ~table.columns.str.fullmatch(r"__index_level_\d+__")]


def _listed(columns: Collection[str]) -> str:
    shown = [f'"{column[:60]}"' for column in list(columns)[:12]]
    return ", ".join(shown) + (f" and {len(columns) - 12} more" if len(columns) > 12 else "")
