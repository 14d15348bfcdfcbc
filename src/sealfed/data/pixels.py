"""Decoding images, on every core where that pays. Workers import this, so it has no torch."""

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sealfed.base import parallel

T = TypeVar("T")
Source = bytes | str | NDArray[Any] | Image.Image | None  # A string is a file's path.

MOST_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_UNREADABLE = (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError)
# Seconds of decoding that repay starting the workers, that repay sending a task, and in a task.
_WORTH_A_POOL, _SHORTEST_TASK, _LONGEST_TASK = 1.0, 0.005, 0.05
_TRIAL_IMAGES = 32


class Decoder(Generic[T]):
    """Applies `work` to images, in worker processes once it has proved slow enough."""

    def __init__(self, work: Callable[[Image.Image], T]) -> None:
        self._one, self._seconds, self._images = partial(_attempt, work), 0.0, 0

    def __call__(self, sources: Sequence[Source]) -> Iterator[T | Exception]:
        """In order. An image that cannot be read gives its error."""
        cores = parallel.count()
        for done, source in enumerate(sources):
            if cores > 1 and (size := self._task_size(len(sources) - done, cores)):
                tasks = (sources[at : at + size] for at in range(done, len(sources), size))
                found = parallel.mapped(partial(_each, self._one), tasks, cores)
                yield from chain.from_iterable(found)
                return
            started = time.thread_time()
            result = self._one(source)
            self._seconds += time.thread_time() - started
            self._images += 1
            yield result

    def _task_size(self, images: int, cores: int) -> int:
        """How many images a worker should get at a time, or 0 if they are best decoded here."""
        if self._images < _TRIAL_IMAGES or not self._seconds:
            return 0
        each = self._seconds / self._images
        if self._seconds + images * each < _WORTH_A_POOL or images * each < 2 * _SHORTEST_TASK:
            return 0
        seconds = min(max(images * each / cores, _SHORTEST_TASK), _LONGEST_TASK)
        return math.ceil(seconds / each)


def header(image: Image.Image) -> tuple[bool, int, int]:
    """Whether it has colour, its height and its width. Nothing is decoded."""
    return Image.getmodebase(image.mode) != "L", image.height, image.width


def decoded(
    image: Image.Image, channels: int, size: tuple[int, int], stretch: bool
) -> NDArray[Any]:
    """With `stretch`, an image of over 8 bits fills the range, as a pretrained model expects."""
    if image.size != size:
        image.draft(None, (2 * max(size),) * 2)  # A JPEG decodes much faster at a lower size.
    ImageOps.exif_transpose(image, in_place=True)
    # More than 8 bits are kept as fractions, since scans often use a small part of their range.
    high_bit_depth = image.mode.startswith(("I", "F"))
    if high_bit_depth:
        scale = 257 if image.mode.startswith("I;16") else 1
        values = np.asarray(image, np.float32) / scale
        if stretch and (known := values[np.isfinite(values)]).size:
            values = 255 * (values - known.min()) / (np.ptp(known) or 1)
        image = Image.fromarray(values)
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))


def _each(work: Callable[[Source], T], sources: Sequence[Source]) -> list[T]:
    return list(map(work, sources))


def _attempt(work: Callable[[Image.Image], T], source: Source) -> T | Exception:
    try:
        with _opened(source) as image:
            return work(image)
    except _UNREADABLE as error:
        return error


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    if source is None:
        raise ValueError("the cell is empty")
    if isinstance(source, np.ndarray | Image.Image):
        yield Image.fromarray(source) if isinstance(source, np.ndarray) else source.copy()
        return
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        if _is_stack(image):
            raise ValueError("it is a stack of several pages. Save the one to use as its own file")
        yield image


def _is_stack(image: Image.Image) -> bool:
    """A second page of another size is only a thumbnail, or a level of a pyramid."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return False
    image.seek(1)
    second = image.size
    image.seek(0)
    return second == image.size
