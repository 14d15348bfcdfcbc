"""Hashes of a table's rows, for splits that follow content and for noticing changed data."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray
from PIL import Image

from sealfed.base.wording import loosely
from sealfed.data.cells import all_numbers
from sealfed.data.readers.layouts import IMAGES


def of_rows(table: pd.DataFrame) -> list[str]:
    """A key for each row, from its content and the number of identical rows before it."""
    names, seen = [], Counter[str]()
    for row in zip(*(_cells(table[name]) for name in sorted(table)), strict=True):
        content = xxhash.xxh3_64_hexdigest(b"\0".join(row))
        names.append(f"{content}/{seen[content]}")
        seen[content] += 1
    return names


def of_plain_rows(table: pd.DataFrame) -> NDArray[np.uint64]:
    """A hash of each row of numbers and text, whatever the columns' order. It is much faster."""
    names = sorted(table, key=loosely)
    # A column of whole numbers becomes one of floats when a value goes missing.
    floats = dict.fromkeys(table.select_dtypes("integer"), float)
    others = {name: str for name in names if table[name].dtype == object}
    plain = table[names].astype(floats | others)
    return np.asarray(pd.util.hash_pandas_object(plain, index=False))


def of_any_rows(table: pd.DataFrame, names: Iterable[str]) -> NDArray[np.uint64]:
    """A hash of each row's cells in these columns, which may also hold images and lists."""
    hashes = np.zeros(len(table), np.uint64)
    for column in map(table.__getitem__, names):
        if (numbers := all_numbers(column)) is not None:
            words = numbers.view(np.uint64)
        else:
            words = np.fromiter(map(xxhash.xxh3_64_intdigest, _cells(column)), np.uint64)
        hashes = pd.util.hash_array(hashes ^ words)
    return hashes


def of_column(column: pd.Series) -> bytes:
    """A digest of the cells, in order."""
    return xxhash.xxh3_128_digest(b"\0".join(_cells(column)))


def _cells(column: pd.Series) -> list[bytes]:
    codes, values = np.arange(len(column)), column
    if column.dtype != object:
        codes, values = pd.factorize(column)
    cells, are_numbers = values.tolist(), column.dtype.kind in "biuf"
    # Numbers are most cells, and need none of the checks in _content.
    contents = map(str.encode, map(str, cells)) if are_numbers else map(_content, cells)
    return list(np.fromiter(chain(contents, [b""]), object)[codes])


def _content(cell: Any) -> bytes:
    if isinstance(cell, dict) and "bytes" in cell:
        cell = cell["bytes"] or cell.get("path")
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return b"\0".join(map(_content, cell))
    if isinstance(cell, np.ndarray | Image.Image):
        cell = cell.tobytes()
    if isinstance(cell, bytes):
        return xxhash.xxh3_128_digest(cell)
    if isinstance(cell, str) and cell.lower().endswith(IMAGES):
        cell = "/".join(PurePath(cell).parts[-2:])  # The folder may move.
    return str(cell).encode(errors="replace")
