"""From a site's update to lanes, and from the sum of those lanes to a mean and its error.

An upload's lanes are its weight, the load of each piece, the pieces, and a sketch of what
rounding took away. All four add up, so the total shows whether a digit can have overflowed and
how far the mean is from the exact one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base import arrays
from sealfed.base.arrays import Floats, Spec, Update
from sealfed.base.errors import UpdateError
from sealfed.protection.encoding import lanes

PIECE = 24_576  # Values that share a range. Small enough to stay in cache and to fence in outliers.

RELATIVE_FLOOR = 4e-9  # Of a piece's range. The widest digits meet it.
ABSOLUTE_FLOOR = 1e-45

_BUCKETS = 256
_SKETCH_SCALE = 2.0**16
_SKETCH_SIGNS = lanes.signs("sketch", PIECE)
_PRECISE_STEPS = 2**20


@dataclass(frozen=True)
class Piece:
    """A run of one tensor's values, rounded to a common step."""

    size: int
    digits: int
    bits: int
    bound: float  # The sum over sites of weight times largest magnitude.
    step: float
    precise: bool

    @property
    def lanes(self) -> int:
        return -(-self.size // self.digits)


@dataclass(frozen=True)
class Decoded:
    mean: dict[str, Any]
    error: float  # As a share of the mean's norm; 0 when it is below the floor.


def spans(specs: Iterable[Spec]) -> Iterator[tuple[Spec, slice]]:
    """Where each piece lies. They go by name, so sites may order their dicts as they like."""
    for spec in sorted(specs, key=lambda spec: spec.name):
        for start in range(0, spec.size, PIECE):
            yield spec, slice(start, min(start + PIECE, spec.size))


def ranges(update: Update, specs: Sequence[Spec], weight: float) -> list[float]:
    """Weight times largest magnitude, for each piece."""
    return [weight * arrays.peak(name, values) for name, values in _read(update, specs)]


def lane_count(pieces: Sequence[Piece], width: lanes.Width) -> int:
    return width.limbs + len(pieces) + sum(piece.lanes for piece in pieces) + _BUCKETS


def encode(
    update: Update,
    weight: float,
    specs: Sequence[Spec],
    pieces: Sequence[Piece],
    width: lanes.Width,
) -> Iterator[Floats]:
    loads = []
    own = ranges(update, specs, weight)
    for (spec, _), piece, reach in zip(spans(specs), pieces, own, strict=True):
        if reach > piece.bound:
            raise UpdateError(
                f'"{spec.name}" times its weight reaches {reach:.6g}, but the layout allows '
                f"{piece.bound:.6g}. A layout fits only the updates and weights it was made from."
            )
        loads.append(math.ceil(reach / piece.step))
    yield width.to_wide([weight])
    yield np.array(loads, np.float64)

    sketch, unit = np.zeros(_BUCKETS), _sketch_unit(pieces)
    for index, (piece, (_, values)) in enumerate(zip(pieces, _read(update, specs), strict=True)):
        scaled = values.astype(np.float64)
        scaled *= weight / piece.step
        integers = np.rint(scaled)
        if not piece.precise:
            scaled -= integers
            sketch += _sketch(scaled, index) * (piece.step / unit)
        yield lanes.pack(integers, piece.digits, piece.bits)
    yield np.rint(sketch)


def decode(
    runs: Iterable[Floats],
    sites: int,
    specs: Sequence[Spec],
    pieces: Sequence[Piece],
    width: lanes.Width,
) -> Decoded:
    reader = lanes.Reader(runs)
    [weight] = width.read_wide(reader, 1)
    arrays.require_weight(weight)
    loads = reader.take(len(pieces)).tolist()

    storage = {spec.name: spec.empty() for spec in specs}
    squares = 0.0
    for (spec, span), piece, load in zip(spans(specs), pieces, loads, strict=True):
        if load >= 2 ** (piece.bits - 1):
            raise UpdateError(
                f'The uploads of "{spec.name}" together exceed the layout, so digits may have '
                "overflowed. A layout fits only the updates and weights it was made from."
            )
        mean = lanes.unpack(reader.take(piece.lanes), piece.digits, piece.bits)[: piece.size]
        mean *= piece.step / weight
        storage[spec.name][span] = spec.rounded(mean)
        if not piece.precise:
            squares += float(np.einsum("i,i", mean, mean))

    error = _error(reader.take(_BUCKETS), loads, pieces, sites, weight)
    share = error and (error / math.sqrt(squares) if squares else math.inf)
    return Decoded({spec.name: spec.finish(storage[spec.name]) for spec in specs}, share)


def _read(update: Update, specs: Sequence[Spec]) -> Iterator[tuple[str, NDArray[Any]]]:
    for spec, span in spans(specs):
        if span.start == 0:
            flat = arrays.to_numpy(update[spec.name]).reshape(-1)
        yield spec.name, flat[span]


def _sketch(residual: Floats, index: int) -> Floats:
    """A count sketch: it is linear and keeps norms, to within about 4%.

    The textbook error, step * sqrt(sites / 12), takes the sites' roundings to be independent.
    Sites with nearly equal updates round alike, and then it is far too small.
    """
    residual *= _SKETCH_SIGNS[: len(residual)]
    buckets = lanes.padded(residual, _BUCKETS).reshape(-1, _BUCKETS).sum(axis=0)
    turned: Floats = np.concatenate([buckets, buckets])[index * 101 % _BUCKETS :][:_BUCKETS]
    return turned * lanes.signs(f"sketch/{index}", _BUCKETS)


def _sketch_unit(pieces: Sequence[Piece]) -> float:
    return max((piece.step for piece in pieces if not piece.precise), default=1.0) / _SKETCH_SCALE


def _error(
    sketch: Floats, loads: Sequence[float], pieces: Sequence[Piece], sites: int, weight: float
) -> float:
    """The norm of the mean's error, or 0 if it is below the floor."""
    floor = 0.0
    for piece, load in zip(pieces, loads, strict=True):
        step = piece.step / weight
        if load and not piece.precise:
            floor += piece.size * max(RELATIVE_FLOOR * load * step, ABSOLUTE_FLOOR) ** 2
        elif 0 < load < sites * _PRECISE_STEPS and sites * step > ABSOLUTE_FLOOR:
            return math.inf
    # The sketch was rounded too, and what that can hide counts against it.
    measured = math.hypot(*sketch) + math.sqrt(_BUCKETS) * sites / 2
    error = measured * _sketch_unit(pieces) / weight
    return error if 0 < math.sqrt(floor) < error else 0.0
