"""Statistics of the training rows under differential privacy. Each site adds its own noise.

A site's number of rows is taken as public, as it is in DP-SGD.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from sealfed.arrays import Floats
from sealfed.data import agreeing
from sealfed.data.agreeing import Asking
from sealfed.data.budget import Budget
from sealfed.data.cells import Rows
from sealfed.data.schema import Typical

# Magnitudes fall in bins of a factor of 4, from 4^-8 up. Two more bins count zeros and gaps.
_LOWEST, _BINS = -8, 32
_USUAL_BIN = 1 - _LOWEST  # That of 4 to 16. Where noise hides the answer, nearer bins win.
_CERTAIN = 5  # Standard deviations of noise.
_STD_OVER_MEAN_DEVIATION = 1.25


def counts(own: Rows, budget: Budget) -> Asking[list[int]]:
    """Of a histogram. None is put below its noise, so that a weight of 1/count stays bounded."""
    *found, variance = yield from agreeing.total([*budget.noisy(own, 1), budget.multiplier**2])
    return [round(max(count, math.sqrt(variance), 1)) for count in found]


def common(columns: Sequence[Mapping[str, int]], least: int, budget: Budget) -> list[list[str]]:
    """In each column, the values whose noisy counts are too large to be those of a rare one."""
    sensitivity = math.sqrt(len(columns))
    margin = -NormalDist().inv_cdf(budget.delta / len(columns)) * budget.multiplier * sensitivity
    found = iter(budget.noisy([n for column in columns for n in column.values()], sensitivity))
    return [[value for value in column if next(found) > least + margin] for column in columns]


def typical(
    columns: Sequence[Floats], rows: Rows, budget: Budget
) -> Asking[tuple[list[Typical | None], Floats]]:
    """Each column's usual magnitude; then, as two rows, a bound on it and its count of values."""
    own, sensitivity = np.zeros((len(columns), _BINS + 2)), math.sqrt(len(columns))
    for histogram, column in zip(own, columns, strict=True):
        values = column[rows]
        magnitudes = np.abs(values[(values != 0) & ~np.isnan(values)])
        bins = (np.log2(magnitudes) // 2 - _LOWEST).clip(0, _BINS - 1).astype(int)
        histogram[:_BINS] = np.bincount(bins, minlength=_BINS)
        histogram[_BINS:] = np.count_nonzero(values == 0), np.count_nonzero(np.isnan(values))
    noisy = budget.noisy(own, sensitivity).reshape(-1)
    variance = (budget.multiplier * sensitivity) ** 2
    *flat, variance, total = yield from agreeing.total([*noisy, variance, len(rows)])
    noise, found = math.sqrt(variance), np.reshape(flat, own.shape)

    scores = found[:, :_BINS] / noise
    support = scores + 0.4 * (np.roll(scores, 1, 1) + np.roll(scores, -1, 1))
    distance = np.abs(np.arange(_BINS) - _USUAL_BIN)
    modes = (support - 0.4 * distance).argmax(1)
    sizes = 2 * 4.0 ** (modes + _LOWEST)
    each = np.arange(len(columns))
    certain = scores[each, modes] > _CERTAIN
    # The bound grows to take in each next bin that clearly holds more than a few wild cells.
    tops = modes.copy()
    for _ in range(3):
        above = found[each, np.minimum(tops + 1, _BINS - 1)]
        tops += above > max(2 * noise, 0.02 * total)
    gaps = np.where(found[:, -1] > 2 * noise, found[:, -1], 0)
    filled = np.maximum(total - gaps, min(total, 2 * noise))
    return [
        Typical(size) if sure else None for size, sure in zip(sizes.tolist(), certain, strict=True)
    ], np.stack([1.5 * 4.0 ** (tops + 1 + _LOWEST), filled])


def mean_and_std(
    columns: Sequence[Floats], rows: Rows, start: Floats, budget: Budget
) -> Asking[Floats]:
    """Each pass measures the values within a window, and then centres and narrows the window."""
    (radius, filled), centre = start, np.zeros(len(columns))
    # In each column, a row adds some u in [-1, 1] to one sum and |u| to another.
    sensitivity = math.sqrt(2 * len(columns))
    [variance] = yield from agreeing.total([(budget.multiplier * sensitivity) ** 2])
    passes = 2 if math.sqrt(variance) > 0.02 * filled.max() else 4
    error = math.sqrt(passes * variance) / filled
    for left in range(passes, 0, -1):
        own = np.zeros((2, len(columns)))
        for index, column in enumerate(columns):
            inside = ((column[rows] - centre[index]) / radius[index]).clip(-1, 1)
            # A gap counts as lying at the centre, so that the sums need no exact count of gaps.
            own[:, index] = np.nansum(inside), np.nansum(np.abs(inside))
        noisy = budget.take(1 / left).noisy(own, sensitivity)
        shift, deviation = (yield from agreeing.total(noisy)) / filled
        # A shift that noise could explain is mostly ignored.
        centre = centre + radius * shift.clip(-1, 1) * shift**2 / (shift**2 + 2 * error**2)
        std = _STD_OVER_MEAN_DEVIATION * radius * deviation.clip(error.clip(0.01, 0.3), 1)
        radius = np.minimum(radius, 3 * std + 2 * radius * error)
    return np.stack([centre, std])
