"""Last round's ranges in place of a sum of this round's, which saves a small update an exchange.

The true ranges ride in the same upload. So the total shows whether the guess held, and if it did
not, only the values are sent again.
"""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from sealfed.base.arrays import Floats, Update
from sealfed.protection.description import Ranges
from sealfed.protection.encoding import codec
from sealfed.protection.encoding.layout import COMFORTABLE_ERROR, Layout

HEADROOM = 3
_MOST_SLACK = 32  # A piece whose range has shrunk by more would lose too much of its precision.
_MOST_LANES = 100_000  # Past this, a wrong guess costs far more than a right one saves.


def are_worth_it(layout: Layout, error: float) -> bool:
    """`error` is that of the mean under its true ranges."""
    return layout.lane_count <= _MOST_LANES and HEADROOM * error <= COMFORTABLE_ERROR


def to_remember(last: Sequence[float], layout: Layout, error: float) -> Ranges:
    """What the next round starts from. It trusts ranges that the last ones would have predicted."""
    if not are_worth_it(layout, error):
        return [], False
    return list(layout.bounds), not last or suit(with_headroom(last), layout.bounds)


def with_headroom(ranges: Sequence[float]) -> list[float]:
    return [HEADROOM * each for each in ranges]


def suit(expected: Sequence[float], ranges: Sequence[float]) -> bool:
    pairs = zip(expected, ranges, strict=True)
    return all(not true or true <= bound <= _MOST_SLACK * true for bound, true in pairs)


def encode(update: Update, weight: float, layout: Layout) -> Iterator[Floats]:
    own = codec.ranges(update, layout.specs, weight)
    yield layout.width.to_wide(own)
    if all(reach <= bound for reach, bound in zip(own, layout.bounds, strict=True)):
        yield from layout.encode(update, weight)
    else:
        # With zeros here, this total and the next would differ by exactly this site's update.
        noise = np.frombuffer(os.urandom(8 * layout.lane_count), np.int64)
        yield (noise >> 64 - layout.width.bits).astype(np.float64)
