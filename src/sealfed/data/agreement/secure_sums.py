"""Sums, counts and set unions by secure aggregation. No site learns which other holds what.

Each is a generator that yields sum requests and is sent their results: call it with `yield from`.
"""

import json
import math
from collections.abc import Collection, Generator, Iterable, Sequence
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.data.agreement.budget import Budget
from sealfed.protection.requests import COUNT_BITS, Kind, SumRequest

T = TypeVar("T")
U = TypeVar("U")
Summing = Generator[SumRequest, tuple[Any, int], T]

_BUCKETS = 256
_WIDTHS = 2 ** np.arange(12)  # Of an item, in words of four bytes.
_FREE_NUMBERS = 540  # This many fit in the one ciphertext that any sum costs.
_MAX_NUMBERS = 2**22


def total(numbers: ArrayLike, kind: Kind | ArrayLike = Kind.REAL) -> Summing[Floats]:
    """The sum over sites, in the same shape. `kind` is broadcast to that shape."""
    own = np.asarray(numbers, np.float64)
    if not own.size:
        return own
    found, _ = yield SumRequest(own.ravel(), kind=np.full(own.shape, kind, np.uint8).ravel())
    return np.array(found).reshape(own.shape)


def counts(own: ArrayLike, most: int = 2**COUNT_BITS - 1) -> Summing[NDArray[np.int64]]:
    """As `total`, for integers whose totals are from 0 to `most`. Small ones are packed."""
    own, bits = np.asarray(own), most.bit_length()
    shifts = bits * np.arange(COUNT_BITS // bits)
    packed = yield from total(_packed(own, shifts), Kind.COUNT)
    found = (np.rint(packed).astype(np.int64)[:, None] >> shifts) % 2**bits
    return np.asarray(found.reshape(-1)[: own.size].reshape(own.shape))


def _packed(own: NDArray[Any], shifts: NDArray[np.int64]) -> Floats:
    rows = np.zeros((-(-own.size // len(shifts)), len(shifts)))
    rows.flat[: own.size] = own
    return np.asarray(rows @ 2.0**shifts)


def together(first: Summing[T], second: Summing[U], budget: Budget | None) -> Summing[tuple[T, U]]:
    """Run two that do not depend on each other in step, so that their sums share exchanges.

    With a privacy budget they run in turn, since the second gets what the first leaves of it.
    """
    if budget:
        return (yield from first), (yield from second)
    running: dict[int, Summing[Any]] = {0: first, 1: second}
    results: dict[int, Any] = {}
    answers: dict[int, Any] = dict.fromkeys(running)
    while True:
        requests = {}
        for index in list(answers):
            try:
                requests[index] = running[index].send(answers.pop(index))
            except StopIteration as end:
                results[index] = end.value
        if not requests:
            return results[0], results[1]
        answers = dict(zip(requests, (yield from _merged([*requests.values()])), strict=True))


def _merged(requests: Sequence[SumRequest]) -> Summing[list[tuple[Floats, int]]]:
    numbers = np.concatenate([each.numbers for each in requests])
    found, sites = yield SumRequest(numbers, kind=np.concatenate([each.kinds for each in requests]))
    ends = np.cumsum([len(each.numbers) for each in requests[:-1]], dtype=int)
    return [(part, sites) for part in np.split(np.array(found), ends)]


def alone(summing: Summing[T]) -> T:
    """The result over one site's own rows, with nothing sent."""
    try:
        request = next(summing)
        while True:
            request = summing.send((request.numbers, 1))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def sketch(values: Iterable[str]) -> Floats:
    """A linear-counting sketch of distinct values, for `distinct`. The values must not repeat."""
    marks = np.zeros(_BUCKETS)
    marks[[xxhash.xxh3_64_intdigest(v.encode()) % _BUCKETS for v in islice(values, 4096)]] = 1
    return marks


def distinct(sketches: Floats) -> float:
    """About how many values a sum of sketches holds. Past a thousand or so, infinity."""
    empty = np.count_nonzero(sketches < 0.5)
    return _BUCKETS * math.log(_BUCKETS / empty) if empty else math.inf


def union(items: Collection[Any]) -> Summing[list[tuple[Any, int]]]:
    """Every site's JSON values, each with the number of sites that have it, in a fixed order.

    Each site adds its items' bytes into the rows of a hash table. A row that only one item fell in
    is a multiple of that item. The others go again, in a table with another hash.
    """
    pending = {json.dumps(item, ensure_ascii=False, default=str).encode() for item in items}
    longest = max(map(len, pending), default=0)
    if longest > 4 * _WIDTHS[-1]:
        raise DataError(f"A label has {longest:,} bytes, and the limit is {4 * _WIDTHS[-1]:,}.")
    size, sites, *exceeded = yield from counts([len(pending), 1, *(longest > 4 * _WIDTHS)])
    width = int(_WIDTHS[np.count_nonzero(exceeded)])
    rows, found = round(4 * size / sites), dict[bytes, int]()
    for seed in count():
        rows = max(rows, _FREE_NUMBERS // (2 + width), 1)
        if rows * (2 + width) > _MAX_NUMBERS:
            raise DataError("The sites have too many different labels and categories to agree on.")
        table = np.zeros((rows, 2 + width))
        for item in pending - found.keys():
            checksum, row = divmod(xxhash.xxh3_64_intdigest(item, seed), 2**32)
            table[row % rows] += [1, checksum, *np.frombuffer(item.ljust(4 * width), "<u4")]
        table = np.rint((yield from total(table, Kind.INTEGER)))
        collisions = 0
        for holders, checksum, *words in table[table[:, 0] > 0]:
            item = (np.array(words) / holders).astype("<u4").tobytes().rstrip()
            if xxhash.xxh3_64_intdigest(item, seed) >> 32 == checksum / holders:
                found[item] = int(holders)
            else:
                collisions += 1
        if not collisions:
            break
        rows = 8 * collisions
    return [(json.loads(item), found[item]) for item in sorted(found)]
