"""Lanes: integers that come through encryption and addition exactly.

A lane is the real or the imaginary part of a slot. It holds a few signed digits, or one limb of
a wide number. docs/ckks.md derives the widths.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base.arrays import Floats
from sealfed.base.errors import MessageError, UpdateError
from sealfed.protection.ckks.seal import DEGREE

MOST_SITES = 10_000
PER_BLOCK = DEGREE - 2  # The first slot of a block is its check.

# Noise grows as the root of the number of sites, so 64 times the sites costs three bits.
_LANE_BITS = {20: 48, 1280: 45, MOST_SITES: 42}
_LANE_AND_SCALE_BITS = 62

_LIMB_BITS = _LANE_BITS[MOST_SITES] - 1 - MOST_SITES.bit_length()
_WHOLE_BITS, _WIDE_BITS, _FRACTION_BITS = 53, 405, 210
SMALLEST_WIDE = 2.0**-_FRACTION_BITS
LARGEST_WIDE = 2.0 ** (_WIDE_BITS - _FRACTION_BITS)


class CheckError(MessageError):
    """A total is not the sum that it should be."""

    def __init__(self, index: int) -> None:
        super().__init__(
            f"Block {index + 1} of the total fails its check. The sites differ in their keys, "
            "tensors or layouts, or the sum was altered."
        )


@dataclass(frozen=True)
class Width:
    """What the lanes of one sum can hold."""

    bits: int  # The total of a lane is a signed integer of so many bits.
    limb_bits: int
    free_lanes: int  # Lanes are paid for in lots of this many.

    @classmethod
    def unmasked(cls, sites: int) -> "Width":
        """Under CKKS alone, where a sum of wide numbers need not know how many sites it has."""
        return cls(for_sites(_LANE_BITS, sites), _LIMB_BITS, PER_BLOCK)

    @classmethod
    def modular(cls, bits: int, sites: int, free_lanes: int) -> "Width":
        return cls(bits, bits - 1 - sites.bit_length(), free_lanes)

    @property
    def limbs(self) -> int:
        """The lanes of one wide number."""
        return -(-_WIDE_BITS // self.limb_bits)

    @property
    def whole_limbs(self) -> int:
        """The lanes of one whole number."""
        return -(-_WHOLE_BITS // self.limb_bits)

    def lanes_for(self, reals: int, integers: int, counts: int) -> int:
        return reals * self.limbs + integers * self.whole_limbs + counts

    def to_whole(self, numbers: Floats) -> Floats:
        require_integers(numbers, 1 - 2**_WHOLE_BITS, 2**_WHOLE_BITS - 1)
        limbs = numbers.astype(np.int64)[:, None] >> self.limb_bits * np.arange(self.whole_limbs)
        limbs[:, :-1] &= (1 << self.limb_bits) - 1
        return limbs.reshape(-1).astype(np.float64)

    def read_whole(self, reader: "Reader", count: int) -> Floats:
        limbs = reader.take(count * self.whole_limbs).reshape(-1, self.whole_limbs)
        total: Floats = limbs[:, -1]
        for limb in limbs.T[-2::-1]:
            total = total * 2.0**self.limb_bits + limb
        return total

    def to_wide(self, numbers: Sequence[float]) -> Floats:
        """Fixed-point numbers, rounded up, that span float32's range times any weight."""
        distinct, places = np.unique(np.asarray(numbers, np.float64), return_inverse=True)
        limbs = []
        for number in distinct.tolist():
            if not abs(number) < LARGEST_WIDE:
                raise UpdateError(f"{number} cannot be summed: the limit is {LARGEST_WIDE:.3g}.")
            rest = math.ceil(math.ldexp(number, _FRACTION_BITS))
            for _ in range(self.limbs - 1):
                rest, limb = divmod(rest, 1 << self.limb_bits)
                limbs.append(limb)
            limbs.append(rest)
        return np.array(limbs, np.float64).reshape(-1, self.limbs)[places].reshape(-1)

    def read_wide(self, reader: "Reader", count: int) -> list[float]:
        rows = reader.take(count * self.limbs).astype(np.int64).reshape(-1, self.limbs)
        return [
            sum(limb << (self.limb_bits * place) for place, limb in enumerate(limbs) if limb)
            * SMALLEST_WIDE
            for limbs in rows.tolist()
        ]


def require_integers(numbers: Floats, least: int, most: int) -> None:
    if not np.array_equal(numbers, np.rint(numbers).clip(least, most)):
        raise UpdateError(f"A sum of integers from {least:,} to {most:,} was given another number.")


def signs(label: str, count: int) -> Floats:
    """A public pattern of +1 and -1 that is the same in every release of every library."""
    stream = hashlib.shake_128(label.encode()).digest(-(-count // 8))
    return 1.0 - 2.0 * np.unpackbits(np.frombuffer(stream, np.uint8), count=count)


# Without random signs, a constant block would pile into one coefficient and wrap.
_SCATTER = signs("scatter", DEGREE)


def for_sites(table: dict[int, int], sites: int) -> int:
    """The entry of the first row that allows so many sites."""
    if sites > MOST_SITES:
        raise UpdateError(f"A sum can have {MOST_SITES:,} sites, and this one has {sites:,}.")
    return next(entry for most, entry in table.items() if sites <= most)


def scale(sites: int) -> float:
    return 2.0 ** (_LANE_AND_SCALE_BITS - for_sites(_LANE_BITS, sites))


def pack(integers: Floats, digits: int, bits: int) -> Floats:
    """Put `digits` signed integers of `bits` bits in each lane."""
    rows = padded(integers, digits).reshape(digits, -1)
    lanes: Floats = rows[0]
    for row in rows[1:]:
        lanes = lanes * 2.0**bits
        lanes += row
    return lanes


def unpack(lanes: Floats, digits: int, bits: int) -> Floats:
    rows = np.empty((digits, len(lanes)))
    rows[-1] = lanes
    for index in range(digits - 1):
        place = 2.0 ** (bits * (digits - 1 - index))
        np.rint(rows[-1] * (1 / place), out=rows[index])
        rows[-1] -= rows[index] * place
    return rows.reshape(-1)


def padded(values: Floats, multiple: int) -> Floats:
    missing = -len(values) % multiple
    return np.concatenate([values, np.zeros(missing)]) if missing else values


def block_count(lanes: int) -> int:
    return -(-lanes // PER_BLOCK)


def to_blocks(runs: Iterable[Floats], count: int, context: str) -> Iterator[Floats]:
    """Cut `count` lanes into blocks, each led by a check of `context` and its own position."""
    reader = Reader(runs)
    for index in range(block_count(count)):
        lanes = reader.take(min(PER_BLOCK, count - index * PER_BLOCK))
        block = np.concatenate([_check(context, index), padded(lanes, PER_BLOCK)])
        block *= _SCATTER
        yield block


def from_blocks(blocks: Iterable[Floats], sites: int, context: str) -> Iterator[Floats]:
    """The exact lanes of a sum. Rounding removes the noise, from which a key can be recovered."""
    for index, noisy in enumerate(blocks):
        block = np.rint(noisy) * _SCATTER
        block += 0.0  # The sign of a zero is the sign of its noise: -0.0 + 0.0 is 0.0.
        if not np.array_equal(block[:2], sites * _check(context, index)):
            raise CheckError(index)
        yield block[2:]


def _check(context: str, index: int) -> Floats:
    digest = hashlib.shake_128(f"{context}/{index}".encode()).digest(8)
    return np.asarray(np.frombuffer(digest, "<u4") % (1 << _LIMB_BITS) + 1.0)


class Reader:
    """Reads any number of lanes at a time from runs of any length."""

    def __init__(self, runs: Iterable[Floats]) -> None:
        self._runs = iter(runs)
        self._rest: Floats = np.empty(0)

    def take(self, count: int) -> Floats:
        taken = np.empty(count)
        self.fill(taken)
        return taken

    def fill(self, out: NDArray[Any]) -> None:
        while len(out) > len(self._rest):
            out[: len(self._rest)] = self._rest
            out, run = out[len(self._rest) :], next(self._runs, None)
            if run is None:
                raise MessageError("The total is too short for the tensors that it should hold.")
            self._rest = run
        out[:] = self._rest[: len(out)]
        self._rest = self._rest[len(out) :]

    def rest(self) -> Iterator[Floats]:
        return chain([self._rest], self._runs)
