"""From a table's columns to tensors."""

import io
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from sealfed.arrays import LARGEST_VALUE
from sealfed.errors import DataError

MOST_CLASSES = 10_000


def categories(column: pd.Series) -> tuple[NDArray[np.intp], list[Any]]:
    """Each row's number in the sorted list of a label or site column's values."""
    text = pd.api.types.is_string_dtype(column)
    if text:
        column = column.str.strip().str.normalize("NFC").replace("", None)
    _refuse_empty(column)
    try:
        codes, values = pd.factorize(column, sort=True)
    except TypeError:
        raise DataError(f'Column "{column.name}" must hold numbers only or text only.') from None
    if text:
        _refuse_two_spellings(column.name, values)
    return codes, values.tolist()


def labels(column: pd.Series) -> tuple[torch.Tensor, list[Any]]:
    codes, values = categories(column)
    numbers = pd.to_numeric(pd.Series(values), errors="coerce")
    if numbers.notna().all():
        if (numbers.astype(float) % 1 != 0).any():
            raise DataError(f'The label "{column.name}" holds fractions, so it is not a class.')
        # Numbers sort as numbers, also where a CSV file made text of them.
        order = np.argsort(numbers.to_numpy())
        codes, values = np.argsort(order)[codes], [values[index] for index in order]
    if not 2 <= len(values) <= MOST_CLASSES:
        raise DataError(
            f'The label "{column.name}" has {len(values):,} different value(s), and a classifier '
            f"needs from 2 to {MOST_CLASSES:,}."
        )
    return torch.tensor(codes, dtype=torch.int64), values


def inputs(table: pd.DataFrame) -> tuple[torch.Tensor, list[str]]:
    """The image column if there is one, and otherwise all columns, which must hold numbers."""
    images = [name for name in table if any(map(_is_image, table[name].dropna().head(1)))]
    if len(images) > 1:
        raise DataError(f"The columns {images} all hold images. Keep one of them.")
    if images:
        return _images(table[images[0]]), images
    if table.columns.empty:
        raise DataError("The data has no column to learn from, beside the label and the site.")
    numbers = np.stack([_numbers(table[name]) for name in table], axis=1)
    return torch.from_numpy(numbers), list(table)


def _numbers(column: pd.Series) -> NDArray[np.float32]:
    _refuse_empty(column)
    text = column if pd.api.types.is_numeric_dtype(column) else column.astype(str).str.strip()
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    _refuse(
        column,
        ~(numbers.abs() <= LARGEST_VALUE),
        "holds {value}, which is not a number that a model can take. Correct the cell, encode "
        "the column as numbers, or remove it.",
    )
    return np.asarray(numbers, np.float32)


def _images(column: pd.Series) -> torch.Tensor:
    """Pixels from 0 to 255, as (rows, channels, height, width)."""
    pixels: list[NDArray[np.uint8]] = []
    for place, cell in column.items():
        try:
            with Image.open(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell)) as image:
                if image.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits a pixel")
                grey = image.mode in ("1", "L", "LA")
                pixels.append(np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB"))))
        except (OSError, TypeError, ValueError, Image.DecompressionBombError) as error:
            raise DataError(f"{at(place)}: the image cannot be read: {error}") from None
        if pixels[-1].shape[:2] != pixels[0].shape[:2]:
            raise DataError(
                f"{at(place)}: the image's height and width are {pixels[-1].shape[:2]}, but the "
                f"first one's are {pixels[0].shape[:2]}. Resize them alike."
            )
    shape = max(image.shape for image in pixels)
    stacked = np.stack([np.broadcast_to(image, shape) for image in pixels])
    return torch.from_numpy(stacked).permute(0, 3, 1, 2)


def _is_image(cell: object) -> bool:
    return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _refuse_two_spellings(name: str, values: pd.Index) -> None:
    """A "Yes" beside a "yes", or "1" beside "1.0", is more likely a slip than a second value."""
    seen: dict[Any, str] = {}
    numbers = pd.to_numeric(values, errors="coerce")
    for value, number in zip(values, numbers, strict=True):
        other = seen.setdefault(number if abs(number) < 2**53 else value.casefold(), value)
        if other != value:
            raise DataError(
                f'Column "{name}" holds both "{other}" and "{value}". Spell them alike if they '
                "mean the same, and further apart if they do not."
            )


def _refuse_empty(column: pd.Series) -> None:
    _refuse(column, column.isna(), "is empty. Fill it in, or remove the row.")


def _refuse(column: pd.Series, bad: pd.Series, problem: str) -> None:
    if bad.any():
        first = int(bad.to_numpy().argmax())
        value = f'"{str(column.iloc[first])[:40]}"'
        place = at(column.index[first])
        raise DataError(f'{place}: column "{column.name}" {problem.format(value=value)}')


def at(place: tuple[str, int]) -> str:
    return f"{place[0]}, row {place[1]}"
