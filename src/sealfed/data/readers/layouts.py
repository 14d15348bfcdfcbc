"""Data sets in their published formats, each read as one table."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sealfed.base.nesting import TOO_DEEP, is_too_deep
from sealfed.base.wording import loosely
from sealfed.config.settings import DataConfig

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
CELEBA = "list_attr_celeba.txt"
CELEBA_PEOPLE = "identity_CelebA.txt"
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}

# In a table's `attrs`, the column that names each row's site when the config does not.
OWNER = "owner"


def json_lines(text: str) -> pd.DataFrame:
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows[number] = json.loads(line)
        except RecursionError:
            raise ValueError(f"line {number} {TOO_DEEP}") from None
        except ValueError:
            raise ValueError(f"line {number} is not JSON") from None
    return _records(rows)


def json_file(text: str, stem: str, config: DataConfig) -> pd.DataFrame:
    try:
        whole = json.loads(text)
    except RecursionError:
        raise ValueError(f"it {TOO_DEEP}") from None
    if isinstance(whole, list):
        return _records(dict(enumerate(whole, 1)))
    try:
        if "user_data" in whole:
            return _leaf(whole["user_data"], config)
        task = {"task": stem, "definition": whole["Definition"]}
        return _records({n: task | row for n, row in enumerate(whole["Instances"], 1)})
    except (AttributeError, IndexError, KeyError, TypeError):
        raise ValueError(
            "it is not a list of rows, a LEAF file or a Natural Instructions task"
        ) from None


def paragraphs(text: str) -> pd.DataFrame:
    found = re.split(r"\n\s*\n", text.strip())
    return pd.DataFrame({"text": found}, index=range(1, len(found) + 1))


def celeba(path: Path) -> pd.DataFrame:
    """The attributes, with each picture's person if identity_CelebA.txt lies beside them."""
    # The header has no name for the first column, so pandas makes that the index.
    table = pd.read_csv(path, sep=r"\s+", skiprows=1)
    if not pd.api.types.is_string_dtype(table.index):
        raise ValueError("it must be a count, the attributes' names, and a line for each picture")
    if (identities := path.with_name(CELEBA_PEOPLE)).exists():
        people = pd.read_csv(identities, sep=r"\s+", header=None, index_col=0, dtype=str)
        table["celeb_id"], table.attrs[OWNER] = people[1], "celeb_id"
    table = table.reset_index(names="image")
    table.index += 3
    return table


def image_files(folder: Path) -> list[tuple[str, ...]]:
    """The parts of each image's path below the folder. Hidden files and folders are passed over."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        above = Path(place).relative_to(folder).parts
        found += [(*above, n) for n in names if n.lower().endswith(IMAGES) and n[0] != "."]
    return sorted(found)


def image_folder(folder: Path, files: list[tuple[str, ...]], config: DataConfig) -> pd.DataFrame:
    """SITE/LABEL/image, LABEL/image, or bare images."""
    depth = len(files[0])
    for parts in files:
        if len(parts) != depth or depth > 3:
            raise ValueError(
                f'"{"/".join(parts)}" is out of place. Keep all images as LABEL/image, '
                "or all as SITE/LABEL/image"
            )
    if depth == 3 and {parts[0].lower() for parts in files} <= SPLIT_NAMES:
        raise ValueError("its folders are splits. Name one in data.path, and another in data.test")
    site_column = config.site or "site"
    names = [site_column, config.label_column, "image"][-depth:]
    table = pd.DataFrame(files, columns=names, index=range(1, len(files) + 1))
    root = str(folder.resolve())
    table["image"] = [os.sep.join((root, *parts)) for parts in files]  # noqa: PTH118
    table.attrs[OWNER] = site_column if depth == 3 else None
    return table


def _leaf(users: dict[str, Any], config: DataConfig) -> pd.DataFrame:
    """LEAF's x is a square of pixels from 0 to 1, a file's name, or a tweet's fields."""
    site_column, rows = config.site or "user", []
    for user, data in users.items():
        if len(data["x"]) != len(data["y"]):
            raise ValueError(f'user "{user}" has {len(data["x"])} x and {len(data["y"])} y')
        for x, y in zip(data["x"], data["y"], strict=True):
            content: dict[str, Any]
            if isinstance(x, str):
                content = {"image" if x.lower().endswith(IMAGES) else "text": x}
            elif isinstance(x[0], str):
                content = {"text": x[4]}
            elif (side := math.isqrt(len(x))) ** 2 == len(x):
                content = {"image": 255 * np.array(x, np.float32).reshape(side, side)}
            else:
                content = {f"x{index}": value for index, value in enumerate(x)}
            rows.append({site_column: user, config.label_column: y, **content})
    table = _records(dict(enumerate(rows, 1)))
    table.attrs[OWNER] = site_column
    return table


def _records(rows: dict[int, Any]) -> pd.DataFrame:
    """Values keep their own types: pandas' reader would make a number of "007"."""
    for number, row in rows.items():
        if not isinstance(row, dict):
            raise ValueError(f"row {number} is not an object of names and values")
    if is_too_deep(rows):
        number = next(number for number, row in rows.items() if is_too_deep([row]))
        raise ValueError(f"row {number} {TOO_DEEP}")
    table = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
    # Rows may spell a key in their own ways. Keys that one row has both of are two columns.
    spellings: dict[str, str] = {}
    for name in list(table):
        first = spellings.setdefault(loosely(name), name)
        if first != name and not any(first in row and name in row for row in rows.values()):
            table[first] = table[first].where(table[first].notna(), table.pop(name))
    return table
