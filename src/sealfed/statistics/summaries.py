"""Means, deviations and quartiles of values that are spread over the sites."""

import math
from collections.abc import Sequence

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing

_SHARES = np.array([0.25, 0.5, 0.75])
_BINS = 4
_REACH = 2  # Standard deviations. By Cantelli's inequality, the quartiles lie within √3.
_FINEST = 1e-12  # Of the values' magnitude.


def moments(samples: Sequence[Floats]) -> Summing[Floats]:
    """A row of counts, one of means, and one of standard deviations with n - 1."""
    own = [[len(sample) for sample in samples], [sample.sum() for sample in samples]]
    counts, sums = yield from secure_sums.total(own)
    counts = np.rint(counts)
    means = sums / counts.clip(min=1)
    # A second pass keeps the digits that a large mean would cancel.
    squares = [((sample - mean) ** 2).sum() for sample, mean in zip(samples, means, strict=True)]
    sds = np.sqrt((yield from secure_sums.total(squares)) / (counts - 1).clip(min=1))
    return np.stack([counts, means, np.where(sds > 1e-14 * abs(means), sds, 0)])


def decimals(spread: float, mean: float) -> int:
    """The decimal places that resolve a hundredth of the spread."""
    return -math.floor(math.log10(max(spread / 100, _FINEST * abs(mean)) or 1))


def quartiles(samples: Sequence[Floats], found: Floats, places: Sequence[int]) -> Summing[Floats]:
    """For each sample, the quartiles of its values once they are rounded to so many places.

    A quartile lies between two ranks, as in R and pandas. Each rank is found from histograms of
    four bins, of which only the one that holds it is divided again, so the tails stay coarse.

    Args:
        samples: This site's values.
        found: Their `moments` over all sites.
        places: For each sample, its `decimals`.
    """
    counts, means, sds = found[:, :, None]
    scales = np.array([float(f"1e{each}") for each in places])[:, None]
    whole = [
        np.sort(np.rint(sample * scale)) for sample, scale in zip(samples, scales, strict=True)
    ]
    positions = (counts - 1) * _SHARES
    ranks = np.hstack([np.floor(positions), np.ceil(positions)])
    # The value of each rank is above `low`, and at most `low + width`.
    low = np.floor((means - _REACH * sds) * scales) - 1 + np.zeros_like(ranks)
    width = np.ceil(2 * _REACH * sds * scales) + 3 + np.zeros_like(ranks)
    while (width > 1).any():
        width = np.ceil(width / _BINS)
        edges = low[..., None] + width[..., None] * np.arange(1, _BINS)
        own = np.array([v.searchsorted(e, "right") for v, e in zip(whole, edges, strict=True)])
        up_to = yield from secure_sums.counts(own, int(counts.max()))
        low += width * (up_to <= ranks[..., None]).sum(2)
    below, above = np.hsplit(low + 1, 2)
    return np.asarray((below + positions % 1 * (above - below)) / scales)
