"""Hashes of a table's rows, for splits that follow content and for noticing changed data."""

from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray
from PIL import Image

from sealfed.data.layouts import IMAGES


def of_rows(table: pd.DataFrame, seed: int) -> NDArray[np.uint64]:
    """Each depends on its own row alone, and on how many identical rows came before it."""
    columns = [_cells(table[name]) for name in sorted(table)]
    content = pd.Series(
        np.fromiter(
            (xxhash.xxh3_64_intdigest(b"\0".join(row)) for row in zip(*columns, strict=True)),
            np.uint64,
            len(table),
        )
    )
    copies = zip(content.tolist(), content.groupby(content).cumcount().tolist(), strict=True)
    hashes = (xxhash.xxh3_64_intdigest(b"%d/%d" % each, seed) for each in copies)
    return np.fromiter(hashes, np.uint64, len(table))


def of_column(column: pd.Series) -> bytes:
    """Of the cells, in their order."""
    return xxhash.xxh3_128_digest(b"\0".join(_cells(column)))


def _cells(column: pd.Series) -> list[bytes]:
    codes, values = np.arange(len(column)), column
    if column.dtype != object:
        codes, values = pd.factorize(column)
    return list(np.array([*map(_content, values.tolist()), b""], object)[codes])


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
