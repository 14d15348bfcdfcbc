"""A column of images as inputs. A cell is encoded bytes, a file's path, or an array of pixels."""

import io
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.data import scaling
from sealfed.data.agreement import scales, secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.cells import Indices
from sealfed.data.examples import Inputs, InputSchema
from sealfed.data.readers.layouts import IMAGES
from sealfed.data.schema import Schema

MOST_PIXELS = 64_000_000

_LARGEST_KEPT, _RESIZED = 256, 64  # Sides, in pixels.
_MAX_IN_MEMORY = 2**26  # Values. A larger set is decoded batch by batch.
_VALUES_AT_ONCE = 2**21
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CELEBA_FOLDERS = (
    "img_align_celeba",
    "img_align_celeba/img_align_celeba",
    "../raw/img_align_celeba",
)


def holds_images(column: pd.Series, folder: str | None, *, assume_paths: bool = False) -> bool:
    """Judged by the first cell. A file name counts if the file exists, or with `assume_paths`."""
    for (source, _), cell in column.dropna().head(1).items():
        if isinstance(cell, str) and cell.lower().endswith(IMAGES):
            return bool(assume_paths or folder or (folder_of(source, cell, None) / cell).is_file())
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

    def agree(self, site: SiteRows, budget: Budget | None) -> Summing[InputSchema]:
        """The fields of the schema that describe the inputs, and each channel's scaling."""
        shape = yield from self._shape(site.rows, private=bool(budget))
        inputs = self.encoded(Schema(shape, None))
        parts = torch.from_numpy(site.rows).split(max(1, _VALUES_AT_ONCE // math.prod(shape)))
        if budget:
            # A pixel of each image stands for it, so that an image adds one value to a channel.
            pixels = np.concatenate([_one_pixel_each(inputs(part)) for part in parts])
            rows = np.arange(len(pixels))
            found = yield from scales.scales(list(pixels.T), rows, 0, budget, lambda *_: None)
            mean, std = np.array([[each.mean, each.std] for each in found]).T
        else:
            own = sum(_moments(inputs(part)) for part in parts)
            mean, std = scaling.mean_and_std((yield from secure_sums.total(own)))
        fields = {"kind": "image", "shape": shape, "features": self.names}
        return fields, {"mean": torch.tensor(mean).float(), "std": torch.tensor(std).float()}

    def _shape(self, rows: Indices, private: bool) -> Summing[tuple[int, ...]]:
        """Images keep their size if all have the same and it is small. Only headers are read."""
        formats = np.zeros((len(rows), 3))
        for entry, row in zip(formats, rows.tolist(), strict=True):
            with self._opened(row) as image:
                entry[:] = Image.getmodebase(image.mode) != "L", image.height, image.width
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

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            channels, height, width = schema.shape
            batch = np.empty((len(rows), height, width, channels), np.float32)
            for index, row in enumerate(rows.tolist()):
                with self._opened(row) as image:
                    batch[index] = _pixels(image, channels, (width, height), bool(schema.backbone))
            return torch.from_numpy(batch).permute(0, 3, 1, 2)

        if len(self._cells) * np.prod(schema.shape) > _MAX_IN_MEMORY:
            return inputs
        if schema.shape not in self._decoded:
            self._decoded = {schema.shape: inputs(torch.arange(len(self._cells)))}
        return self._decoded[schema.shape].__getitem__

    @contextmanager
    def _opened(self, row: int) -> Iterator[Image.Image]:
        cell = self._cells[row]
        if isinstance(cell, dict):
            cell = cell["bytes"] or cell.get("path")
        try:
            if isinstance(cell, np.ndarray | Image.Image):
                yield Image.fromarray(cell) if isinstance(cell, np.ndarray) else cell.copy()
                return
            with Image.open(self._file(row, cell), formats=_FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
                yield image
        except (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError) as error:
            name = f' "{cell}"' if isinstance(cell, str) else ""
            hint = (
                " data.images can name its folder." if isinstance(error, FileNotFoundError) else ""
            )
            raise DataError(
                f"{at(self._places[row])}: the image{name} cannot be read: {error}.{hint}"
            ) from None

    def _file(self, row: int, cell: Any) -> Any:
        if isinstance(cell, bytes):
            return io.BytesIO(cell)
        if not isinstance(cell, str):
            raise ValueError("the cell is empty")
        source = self._places.levels[0][self._places.codes[0][row]]
        if source not in self._folders:
            self._folders[source] = folder_of(source, cell, self._folder)
        return self._folders[source] / cell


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
        for row in site.rows.tolist():
            with self._opened(row):  # A missing file is found now, and not in some later round.
                pass
        yield from ()
        return self._fields, self._scaling


def _moments(batch: torch.Tensor) -> Floats:
    """For each channel the count, the sum and the sum of squares, leaving out NaN."""
    values = batch.double().transpose(0, 1).flatten(1)
    parts = (~values.isnan()).sum(1), values.nansum(1), values.square().nansum(1)
    return torch.stack(parts).numpy()


def _one_pixel_each(batch: torch.Tensor) -> Floats:
    pixels = batch.flatten(2).numpy()
    places = [secrets.randbelow(pixels.shape[2]) for _ in pixels]
    return np.asarray(pixels[np.arange(len(pixels)), :, places], np.float64)


def folder_of(source: str, name: str, folder: str | None) -> Path:
    """The folder that a table's file names are relative to."""
    if folder:
        return Path(folder)
    beside = Path(source).parent
    places = (beside / place for place in ("", *_CELEBA_FOLDERS))
    return next((place for place in places if (place / name).is_file()), beside)


def _pixels(
    image: Image.Image, channels: int, size: tuple[int, int], stretch: bool
) -> NDArray[Any]:
    """With `stretch`, a 16-bit image fills the range, which a pretrained model expects."""
    if image.size != size:
        image.draft(None, (2 * max(size),) * 2)  # A JPEG decodes much faster at a lower size.
    ImageOps.exif_transpose(image, in_place=True)
    # More than 8 bits are kept as fractions, since scans often use a small part of their range.
    high_bit_depth = image.mode.startswith(("I", "F"))
    if high_bit_depth:
        scale = 257 if image.mode.startswith("I;16") else 1
        values = np.asarray(image, np.float32) / scale
        if stretch and image.mode.startswith("I"):
            values = 255 * (values - values.min()) / (np.ptp(values) or 1)
        image = Image.fromarray(values)
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
