"""From data.path to one table. Its index says where each row came from, for error messages."""

import glob
import warnings
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

import pandas as pd

from sealfed.config import DIGITS, suggestion
from sealfed.errors import DataError

_SUFFIXES = (".parquet", ".csv")
_CSV_FORM = "A CSV file must be UTF-8, with commas between columns and their names on line 1."


def read(path: str, required: Collection[str]) -> pd.DataFrame:
    """The rows, indexed by source and row number. Every source must have the same columns."""
    if path == DIGITS:
        tables = {path: _digits()}
    elif path.startswith("hf://"):
        tables = {path: _hub(path)}
    else:
        tables = {str(file): _file(file, required) for file in _files(path)}

    first = next(iter(tables))
    for source, table in tables.items():
        for column in required:
            if column not in table:
                raise DataError(
                    f'{source} has no column "{column}".{suggestion(column, table.columns)} '
                    f"Its columns are {_listed(table.columns)}."
                )
        if odd := set(table.columns) ^ set(tables[first].columns):
            raise DataError(f"{first} and {source} differ in the columns {_listed(sorted(odd))}.")
        if table.empty:
            raise DataError(f"{source} has no rows.")
    return pd.concat(tables, names=["source", "row"])


def _files(path: str) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    pattern = f"{glob.escape(path)}/*" if Path(path).is_dir() else path
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    files = [file for file in found if file.suffix.lower() in _SUFFIXES and file.is_file()]
    if not files:
        problem = "holds no .parquet or .csv file" if found or pattern != path else "does not exist"
        raise DataError(f"data.path is {path}, which {problem}.")
    return files


def _file(path: Path, named: Collection[str]) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise DataError(f"{path} is not a .parquet or .csv file.")
    try:
        if suffix == ".csv":
            return _csv(path, named)
        table = pd.read_parquet(path)
    except (OSError, ValueError, pd.errors.ParserWarning) as error:
        form = f" {_CSV_FORM}" if suffix == ".csv" else ""
        raise DataError(f"{path} cannot be read: {str(error).strip().rstrip('.')}.{form}") from None
    # An index that pandas saved is no feature, but it may be the label or the site.
    return _numbered(table.reset_index([name for name in table.index.names if name in named]), 1)


def _csv(path: Path, named: Collection[str]) -> pd.DataFrame:
    read = partial(
        pd.read_csv,
        path,
        header=None,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    # Read apart from the rows, since pandas would rename a repeated or missing name.
    names = [name.strip() for name in read(nrows=1, dtype=str).iloc[0]]
    if len(names) == 1:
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
            header=0,
            names=names,
            dtype=dict.fromkeys(named, str),
            index_col=False,
            na_values=[""],
            low_memory=False,
        )
    return _numbered(table, 2).dropna(how="all")


def _hub(path: str) -> pd.DataFrame:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        dataset = datasets.load_dataset(path.removeprefix("hf://"), split="train")
    except Exception as error:
        raise DataError(f"{path} cannot be loaded: {error}") from error
    return _numbered(dataset.to_pandas(), 1)


def _digits() -> pd.DataFrame:
    from sklearn.datasets import load_digits

    return _numbered(load_digits(as_frame=True).frame.rename(columns={"target": "label"}), 1)


def _numbered(table: pd.DataFrame, first: int) -> pd.DataFrame:
    """The columns that hold data. pandas leaves its row numbers behind in ones of these names."""
    table.index = pd.RangeIndex(first, first + len(table))
    table.columns = table.columns.map(str)
    return table.loc[:, ~table.columns.str.fullmatch(r"__index_level_\d+__")]


def _listed(columns: Collection[str]) -> str:
    shown = [f'"{column[:60]}"' for column in list(columns)[:12]]
    return ", ".join(shown) + (f" and {len(columns) - 12} more" if len(columns) > 12 else "")
