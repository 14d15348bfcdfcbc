"""The text that a table's cell stands for. What is not text is written as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sealfed.data.readers.arrow import Struct


def text(cell: Any) -> str:
    """A list of texts gives a line for each, and a missing value gives no text."""
    return "\n".join(texts(cell))


def texts(cell: Any) -> list[str]:
    """The items of a list of texts, or else the whole cell as one text."""
    value = plain(cell)
    is_list = isinstance(value, list) and all(isinstance(each, str | None) for each in value)
    return [written(each) for each in (value if is_list else [value])]


def written(value: Any) -> str:
    """A plain value as text."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).replace("\r\n", "\n")


def is_from_arrow(cell: Any) -> bool:
    """Whether the cell's objects were filled up with nulls, for the keys of all the others."""
    return isinstance(cell, np.ndarray | Struct)


def plain(cell: Any, *, drop_nulls: bool = False) -> Any:
    """With Python's own lists, dicts and numbers in place of NumPy's, and None for a gap."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Mapping):
        values = {key: plain(value, drop_nulls=drop_nulls) for key, value in cell.items()}
        return {key: value for key, value in values.items() if not (drop_nulls and value is None)}
    if isinstance(cell, list | tuple | np.ndarray):
        return [plain(each, drop_nulls=drop_nulls) for each in cell]
    if pd.isna(cell):
        return None
    if isinstance(cell, np.floating):
        return float(str(cell))  # With the digits of its own precision.
    return cell.item() if isinstance(cell, np.integer | np.bool_) else cell
