"""A column of images as inputs. A cell is encoded bytes, a file's path, or an array of pixels."""

import math
import os
import secrets
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.data import pixels, scaling
from sealfed.data.agreement import scales, secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.cells import Indices
from sealfed.data.examples import Inputs, InputSchema
from sealfed.data.readers.layouts import IMAGES
from sealfed.data.schema import Schema

T = TypeVar("T")

_LARGEST_KEPT, _RESIZED = 256, 64  # Sides, in pixels.
_MAX_IN_MEMORY = 2**26  # Values. A larger set is decoded batch by batch.
_VALUES_AT_ONCE = 2**21
_CELEBA_FOLDERS = (
    "img_align_celeba",
    "img_align_celeba/img_align_celeba",
    "../raw/img_align_celeba",
)


def holds_images(column: pd.Series, folder: str | None, *, assume_paths: bool = False) -> bool:
    """Judged by the first cell. A file name counts if the file exists, or with `assume_paths`."""
    for (source, _), cell in column.dropna().head(1).items():
        if isinstance(cell, str) and cell.lower().endswith(IMAGES):
            is_assumed = assume_paths or folder
            return bool(is_assumed or existing_file(folder_of(source, cell, None), cell))
        if isinstance(cell, dict):
            return "bytes" in cell
        return isinstance(cell, bytes | Image.Image) or getattr(cell, "ndim", 0) > 1
    return False


class ImageInputs:
    kind = "images"

    def __init__(self, column: pd.Series, folder: str | None, size: list[int] | None) -> None:
        self._cells, self._places, self._size = column.tolist(), column.index, size
        self.names, self._folder, self._folders = [str(column.name)], folder, dict[str, Path]()
        self._decoded: dict[tuple[int, ...], torch.Tensor] = {}
        self._tables, self._table_of_row = column.index.levels[0].tolist(), column.index.codes[0]
        self._header_reader = pixels.Decoder(pixels.header)
        self._decoders: dict[tuple[int, ...], pixels.Decoder[NDArray[Any]]] = {}

    def agree(self, site: SiteRows, budget: Budget | None) -> Summing[InputSchema]:
        """The fields of the schema that describe the inputs, and each channel's scaling."""
        shape = yield from self._shape(site.rows, private=bool(budget))
        inputs = self.encoded(Schema(shape, None))
        parts = torch.from_numpy(site.rows).split(max(1, _VALUES_AT_ONCE // math.prod(shape)))
        if budget:
            # A pixel of each image stands for it, so that an image adds one value to a channel.
            sample = np.concatenate([_one_pixel_each(inputs(part)) for part in parts])
            rows = np.arange(len(sample))
            found = yield from scales.scales(list(sample.T), rows, 0, budget, lambda *_: None)
            mean, std = np.array([[each.mean, each.std] for each in found]).T
        else:
            own = sum(_moments(inputs(part)) for part in parts)
            mean, std = scaling.mean_and_std((yield from secure_sums.total(own)))
        fields = {"kind": "image", "shape": shape, "features": self.names}
        return fields, {"mean": torch.tensor(mean).float(), "std": torch.tensor(std).float()}

    def _shape(self, rows: Indices, private: bool) -> Summing[tuple[int, ...]]:
        """Images keep their size if all have the same and it is small. Only headers are read."""
        formats = np.array(self._headers(rows), float).reshape(-1, 3)
        if private:  # No one image may decide the shape.
            formats = np.sort(formats, 0)[None, len(formats) // 2]
        own = [len(formats), *formats.sum(0), *np.square(formats[:, 1:]).sum(0)]
        count, coloured, *sums = np.rint((yield from secure_sums.total(own)))
        sides, squares = np.reshape(sums, (2, 2)) / count
        if (squares != sides**2).any() or sides.max() > _LARGEST_KEPT:
            sides *= min(1, _RESIZED / sides.max())
        height, width = (2 * self._size)[:2] if self._size else map(round, sides.clip(min=1))
        return 3 if coloured else 1, height, width

    def encoded(self, schema: Schema, *, warn: bool = False) -> Inputs:
        """Pixels from 0 to 255, as (rows, channels, height, width)."""
        channels, height, width = schema.shape
        stretch = bool(schema.backbone)
        work = partial(pixels.decoded, channels=channels, size=(width, height), stretch=stretch)
        decoder = self._decoders.setdefault((*schema.shape, stretch), pixels.Decoder(work))

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            batch = np.empty((len(rows), height, width, channels), np.float32)
            for index, image in enumerate(self._read(decoder, rows.tolist())):
                batch[index] = image
            return torch.from_numpy(batch).permute(0, 3, 1, 2)

        if len(self._cells) * np.prod(schema.shape) > _MAX_IN_MEMORY:
            return inputs
        if schema.shape not in self._decoded:
            self._decoded = {schema.shape: inputs(torch.arange(len(self._cells)))}
        return self._decoded[schema.shape].__getitem__

    def _headers(self, rows: Indices) -> list[tuple[bool, int, int]]:
        return list(self._read(self._header_reader, rows.tolist()))

    def _read(self, decoder: pixels.Decoder[T], rows: list[int]) -> Iterator[T]:
        for row, found in zip(rows, decoder(list(map(self._source, rows))), strict=True):
            if isinstance(found, Exception):
                cell, is_missing = self._cell(row), isinstance(found, FileNotFoundError)
                name = f' "{cell}"' if isinstance(cell, str) else ""
                hint = " data.images can name its folder." if is_missing else ""
                raise DataError(
                    f"{at(self._places[row])}: the image{name} cannot be read: {found}.{hint}"
                )
            yield found

    def _cell(self, row: int) -> Any:
        cell = self._cells[row]
        return cell["bytes"] or cell.get("path") if isinstance(cell, dict) else cell

    def _source(self, row: int) -> pixels.Source:
        cell = self._cell(row)
        if not isinstance(cell, str):
            return cell if isinstance(cell, bytes | np.ndarray | Image.Image) else None
        table = self._tables[self._table_of_row[row]]
        if table not in self._folders:
            # A worker may have been started in another working folder.
            self._folders[table] = folder_of(table, cell, self._folder).absolute()
        return existing_file(self._folders[table], cell) or str(self._folders[table] / cell)


class FixedImageInputs(ImageInputs):
    """In colour, at a size and a scaling that a pretrained model sets."""

    def __init__(
        self,
        column: pd.Series,
        folder: str | None,
        size: list[int],
        mean: list[float],
        std: list[float],
    ) -> None:
        super().__init__(column, folder, size)
        self._fields = {"kind": "image", "shape": (3, *size), "features": self.names}
        self._scaling = {"mean": torch.tensor(mean), "std": torch.tensor(std)}

    def agree(self, site: SiteRows, budget: Budget | None) -> Summing[InputSchema]:
        self._headers(site.rows)  # A missing file is found now, and not in some later round.
        yield from ()
        return self._fields, self._scaling


def _moments(batch: torch.Tensor) -> Floats:
    """For each channel the count, the sum and the sum of squares, leaving out NaN."""
    values = batch.transpose(0, 1).contiguous().double().flatten(1)
    parts = (~values.isnan()).sum(1), values.nansum(1), values.square().nansum(1)
    return torch.stack(parts).numpy()


def _one_pixel_each(batch: torch.Tensor) -> Floats:
    values = batch.flatten(2).numpy()
    places = [secrets.randbelow(values.shape[2]) for _ in values]
    return np.asarray(values[np.arange(len(values)), :, places], np.float64)


def folder_of(source: str, name: str, folder: str | None) -> Path:
    """The folder that a table's file names are relative to."""
    if folder:
        return Path(folder)
    beside = Path(source).parent
    places = (beside / place for place in ("", *_CELEBA_FOLDERS))
    return next((place for place in places if existing_file(place, name)), beside)


def existing_file(folder: Path, name: str) -> str | None:
    """The file's path, even if the name has Windows' separators or macOS's separate accents."""
    for spelling in _spellings(name):
        path = os.path.join(folder, spelling)  # noqa: PTH118 (A Path takes far longer.)
        if os.path.isfile(path):  # noqa: PTH113
            return path
    return None


def _spellings(name: str) -> Iterator[str]:
    yield name
    for form in ("NFC", "NFD"):
        yield unicodedata.normalize(form, name.replace("\\", "/"))
