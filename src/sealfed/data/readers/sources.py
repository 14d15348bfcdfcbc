"""From data.path to one table. Its index says where each row came from, for error messages."""

import glob
import io
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from sealfed.base.errors import DataError
from sealfed.base.wording import listed, loosely, suggestion
from sealfed.config.registry import DIGITS
from sealfed.data.readers import arrow, compressed, layouts, sheets, statistical
from sealfed.data.readers.sheets import ReadOptions

log = logging.getLogger(__name__)

LARGEST_FILE = 2**31  # Bytes, unpacked, of any kind but Parquet.

_EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")
# In a folder, the first of these groups that is present is the data, and the rest are notes.
_SUFFIXES = (
    (".parquet", ".csv", ".tsv", ".jsonl", *_EXCEL, *statistical.READERS),
    (".data", ".json"),
    (".txt",),
)


@dataclass
class LoadedTable:
    rows: pd.DataFrame
    site_column: str | None = None  # Where the format itself names sites, as LEAF's does.
    left_out: Counter[str] = field(default_factory=Counter)


def read(path: str, options: ReadOptions, split: str = "train") -> LoadedTable:
    left_out, rename = Counter[str](), options.config.rename
    options = replace(options, expected=[*options.expected, *rename])
    if path == DIGITS:
        tables = {path: _digits()}
    elif path.startswith("hf://"):
        tables = {path: _hub(path, split, options.as_text)}
    else:
        tables = {str(file): _file(file, options, left_out) for file in files(path)}
    site_column = next(iter(tables.values())).attrs.get(layouts.OWNER)
    tables = {source: _renamed(table, rename, source) for source, table in tables.items()}
    return LoadedTable(joined(tables, options.expected), site_column, +left_out)


def joined(tables: Mapping[str, pd.DataFrame], expected: Iterable[str] = ()) -> pd.DataFrame:
    """Columns get the spelling that is expected, or else the first source's."""
    first = next(iter(tables))
    names = [*expected, *tables[first].columns]
    aligned = {source: _with_spellings(table, names) for source, table in tables.items()}
    for source, table in aligned.items():
        if differing := set(table.columns) ^ set(aligned[first].columns):
            raise DataError(
                f"{first} and {source} differ in the columns {listed(sorted(differing))}."
            )
        if table.empty:
            raise DataError(f"{source} has no rows.")
    # With mixed dtypes, concat would turn one file's 1 or True into 1.0.
    if any(
        not table.dtypes.equals(aligned[first].dtypes[table.columns]) for table in aligned.values()
    ):
        aligned = {source: table.astype(object) for source, table in aligned.items()}
    return pd.concat(aligned, names=["source", "row"])


def require(table: pd.DataFrame, columns: Collection[str]) -> None:
    for column in columns:
        if column not in table:
            numbers = pd.to_numeric(table.columns.to_series(), errors="coerce").notna().any()
            hint = " If it has no header, give the names in data.columns." if numbers else ""
            raise DataError(
                f'{table.index[0][0]} has no column "{column}".{suggestion(column, table.columns)} '
                f"Its columns are {listed(table.columns)}.{hint}"
            )


def from_python(rows: Any, *, as_text: bool = False) -> pd.DataFrame:
    if hasattr(rows, "to_pandas"):
        rows = arrow.exact(arrow.table_of(rows)) if as_text else rows.to_pandas()
    return _numbered(
        rows.copy() if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, dtype=object)
    )


def _renamed(table: pd.DataFrame, names: dict[str, str], source: str) -> pd.DataFrame:
    table = _with_spellings(table, list(names)).rename(columns=names)
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise DataError(f'{source} has two columns named "{name}". Check data.rename.')
    return table


def _with_spellings(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    wanted, exact = {loosely(name): name for name in reversed(names)}, set(table.columns)
    counts = Counter(map(loosely, exact))
    return table.rename(
        columns=lambda name: wanted.get(key, name) if counts[key := loosely(name)] == 1 else name
    )


def stem(path: str | Path) -> str:
    """A file's name without its suffixes: "north" for north.csv and for north.csv.gz."""
    return compressed.plain_name(Path(path)).stem


def files(path: str) -> list[Path]:
    """A folder stands for the tables in it, or else for its images."""
    place = Path(path)
    if place.is_file():
        return [place]
    if (place / layouts.CELEBA).is_file():
        return [place / layouts.CELEBA]
    pattern = f"{glob.escape(path)}/*" if place.is_dir() else path
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    # Excel keeps a lock file beside an open workbook.
    files = [file for file in found if not file.name.startswith("~$") and file.is_file()]
    for group in _SUFFIXES:
        if chosen := [file for file in files if _suffix(file) in group]:
            notes = place.is_dir() and group != _SUFFIXES[0] and layouts.image_files(place)
            return [place] if notes else _without_copies(chosen)
    if place.is_dir() or files:
        return [place] if place.is_dir() else files
    problem = "matches no file" if "*" in path else "does not exist"
    raise DataError(f"The path is {path}, which {problem}.")


def _suffix(path: Path) -> str:
    return compressed.plain_name(path).suffix.lower()


def _without_copies(files: list[Path]) -> list[Path]:
    """A table often lies beside the archive or the Stata file that it came from."""

    def preference(file: Path) -> int:
        return compressed.is_compressed(file) + 2 * (_suffix(file) in statistical.READERS)

    preferred: dict[Path, Path] = {}
    for file in sorted(files, key=preference):
        preferred.setdefault(file.parent / stem(file), file)
    kept = []
    for file in files:
        if preference(other := preferred[file.parent / stem(file)]) < preference(file):
            log.warning("%s is taken for a copy of %s, and is not read.", file, other.name)
        else:
            kept.append(file)
    return kept


def _file(path: Path, options: ReadOptions, left_out: Counter[str]) -> pd.DataFrame:
    config, suffix = options.config, path.suffix.lower()
    try:
        if path.is_dir():
            if not (images := layouts.image_files(path)):
                raise ValueError("it holds no table and no image")
            return layouts.image_folder(path, images, config)
        if suffix == ".parquet":
            return _parquet(path, options)
        if suffix in layouts.IMAGES:
            return layouts.image_folder(path.parent, [(path.name,)], config)
        suffix, content = compressed.unpacked(path, LARGEST_FILE)
        if path.name == layouts.CELEBA:
            return layouts.celeba(path)
        if suffix == ".parquet":
            return _parquet(io.BytesIO(content), options)
        if suffix in statistical.READERS:
            return _numbered(statistical.read(content, suffix, config.encoding, LARGEST_FILE))
        if suffix in _EXCEL:
            return sheets.excel(content, options, left_out)
        prose = suffix == ".txt" and options.as_text and not (config.columns or config.label)
        if suffix not in (".json", ".jsonl") and not prose:
            return sheets.delimited(content, suffix, options, left_out)
        text = sheets.decoded(content, config.encoding)
        del content
        if suffix == ".json":
            return layouts.json_file(text, stem(path), config)
        return layouts.paragraphs(text) if prose else layouts.json_lines(text)
    except UnicodeError:
        raise DataError(
            f"{path} is not text in {config.encoding}. Save it as UTF-8, or name its encoding in "
            'data.encoding, such as "cp1252" or "utf-16".'
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read: {str(error).strip().rstrip('.')}.") from None


def _parquet(source: Path | io.BytesIO, options: ReadOptions) -> pd.DataFrame:
    table = arrow.exact(pq.read_table(source)) if options.as_text else pd.read_parquet(source)
    # An index that pandas saved is no feature, but it may be the label or the site.
    named = [name for name in table.index.names if name in options.expected]
    return _numbered(table.reset_index(named))


def _hub(path: str, split: str, as_text: bool) -> pd.DataFrame:
    """hf://owner/name, and optionally :subset and then @split."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    place, _, chosen = path.removeprefix("hf://").partition("@")
    name, _, subset = place.partition(":")
    try:
        dataset = datasets.load_dataset(name, subset or None, split=chosen or split)
    except Exception as error:
        raise DataError(f"{path} cannot be loaded: {error}") from error
    return from_python(dataset, as_text=as_text)


def _digits() -> pd.DataFrame:
    from sklearn.datasets import load_digits

    return _numbered(load_digits(as_frame=True).frame.rename(columns={"target": "label"}))


def _numbered(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that hold data. pandas leaves its row numbers behind in ones of these names."""
    table.index = pd.RangeIndex(1, 1 + len(table))
    table.columns = pd.Index(map(str, table.columns), dtype=str)
    return table.loc[:, ~table.columns.str.fullmatch(r"__index_level_\d+__")]
