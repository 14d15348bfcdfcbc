"""Statistics of the training rows under differential privacy. Each site adds its own noise.

A site's number of rows is taken as public, as it is in DP-SGD.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.data.schema import Typical

# The histogram has bins of half an octave from 2^-16 to 2^40, for either sign.
_EDGES = 2.0 ** (np.arange(-32, 81) / 2)
_SIGNED_EDGES = np.concatenate([-_EDGES[::-1], [0], _EDGES])
_MEANS_OVER_STDS = np.array([0, 0.5, 1, 1.5, 2.3, 3.5, 5, 8])  # And their negatives.
_USUAL_SIZE = 4.0  # Where noise hides a column's magnitude, those nearer to this one win.
_LOW_NOISE = (
    0.01  # With less noise than this share of the rows, half the budget refines the result.
)
_PASSES = 3


def counts(own: Indices, budget: Budget) -> Summing[list[int]]:
    """The noisy sum of the sites' histograms.

    No count is put below the noise's standard deviation, so a weight of 1/count stays bounded.
    """
    *found, variance = yield from secure_sums.total([*budget.noisy(own, 1), budget.multiplier**2])
    return [round(max(count, math.sqrt(variance), 1)) for count in found]


def common(columns: Sequence[Mapping[str, int]], min_rows: int, budget: Budget) -> list[list[str]]:
    """In each column, the values whose noisy counts are too large to be those of a rare one."""
    sensitivity = math.sqrt(len(columns))
    margin = -NormalDist().inv_cdf(budget.delta / len(columns)) * budget.multiplier * sensitivity
    found = iter(budget.noisy([n for column in columns for n in column.values()], sensitivity))
    return [[value for value in column if next(found) > min_rows + margin] for column in columns]


def typical(
    columns: Sequence[Floats], rows: Indices, budget: Budget
) -> Summing[tuple[list[Typical | None], Floats]]:
    """Each column's usual magnitude; then, as three rows, its mean, deviation and count of values.

    They are those of the normal distribution that fits a noisy histogram, which needs no bounds.
    """
    sensitivity = math.sqrt(len(columns))
    variance, total = yield from secure_sums.total(
        [(budget.multiplier * sensitivity) ** 2, len(rows)]
    )
    share = 0.5 if math.sqrt(variance) < _LOW_NOISE * total else 1.0
    own = budget.take(share).noisy([_histogram(column[rows]) for column in columns], sensitivity)
    found, noise = (yield from secure_sums.total(own)) / total, math.sqrt(variance / share) / total

    zeros, missing = np.where(found[:, -2:] > 1.5 * noise, found[:, -2:], 0).clip(max=0.95).T
    rest = np.maximum(1 - zeros - missing, 0.05)
    mean, square, size, certain = _fit(found[:, :-2], rest, noise)
    mean, square = (moment * rest / (rest + zeros) for moment in (mean, square))
    # Noise can hide a few zeros, or the few values among them, which would then be magnified.
    variance = np.maximum(square - mean**2, min(0.25, noise) * size**2)
    # At either end of the histogram, the true magnitude may lie anywhere beyond it.
    certain = certain.astype(bool) & (size > 4 * _EDGES[0]) & (size < _EDGES[-1] / 4)
    usual = [
        Typical(each) if known else None for each, known in zip(size.tolist(), certain, strict=True)
    ]
    return usual, np.stack([mean, np.sqrt(variance), total * (rest + zeros)])


def mean_and_std(
    columns: Sequence[Floats], rows: Indices, start: Floats, budget: Budget
) -> Summing[Floats]:
    """If budget is left, each pass measures the values within a window, and then narrows it."""
    mean, std, filled = start
    # In each column, a row adds some u in [-1, 1] to one sum and u² to another.
    sensitivity = math.sqrt(2 * len(columns))
    for remaining in range(_PASSES if math.isfinite(budget.multiplier) else 0, 0, -1):
        radius, own, part = 3 * std, np.zeros((2, len(columns))), budget.take(1 / remaining)
        for index, column in enumerate(columns):
            inside = ((column[rows] - mean[index]) / radius[index]).clip(-1, 1)
            own[:, index] = np.nansum(inside), np.nansum(inside**2)
        noisy = part.noisy(own, sensitivity).reshape(-1)
        *sums, variance = yield from secure_sums.total(
            [*noisy, (part.multiplier * sensitivity) ** 2]
        )
        shift, square = np.reshape(sums, own.shape) / filled
        error = math.sqrt(variance) / filled
        mean = mean + radius * shift.clip(-1, 1)
        std = radius * np.sqrt(np.maximum(square - shift**2, error).clip(1e-3, 1))
    return np.stack([mean, std])


def _histogram(values: Floats) -> Floats:
    """Each row is in one bin. The last two are for zeros and missing values."""
    usual = values[(values != 0) & ~np.isnan(values)]
    bins = np.bincount(_SIGNED_EDGES.searchsorted(usual), minlength=len(_SIGNED_EDGES) + 1)
    return np.append(bins, [np.count_nonzero(values == 0), np.count_nonzero(np.isnan(values))])


def _fit(histograms: Floats, masses: Floats, noise: float) -> tuple[Floats, ...]:
    """For each histogram the mean, the mean square, the magnitude, and whether that is certain."""
    means, stds, shapes = _normals()
    sizes = np.hypot(means, stds)
    masses = masses[:, None]
    fits = (masses * (histograms @ shapes.T) - masses**2 * (shapes**2).sum(1) / 2) / noise**2
    likelihoods = np.exp(fits - fits.max(1, keepdims=True))
    prior = _normalised(np.exp(-np.abs(np.log2(sizes / _USUAL_SIZE)) / 4))
    posterior = _normalised(likelihoods * prior)
    # A table's columns are often alike, so each also learns from what the others seem to be.
    for _ in range(10 if len(histograms) > 1 else 0):
        others = (posterior.sum(0) - posterior).clip(min=0) / (len(histograms) - 1)
        posterior = _normalised(likelihoods * (0.3 * prior + 0.7 * others))
    order = np.argsort(sizes)
    size = sizes[order][(posterior[:, order].cumsum(1) < 0.5).sum(1)]
    near = posterior * (np.abs(np.log2(sizes / size[:, None])) < 1.6)
    weights = _normalised(near)
    return weights @ means, weights @ sizes**2, size, near.sum(1) > 1 - 1e-4


@cache
def _normals() -> tuple[Floats, Floats, Floats]:
    """The means and deviations of a grid of normal distributions, and each one's histogram."""
    from scipy.special import ndtr

    ratios = np.concatenate([-_MEANS_OVER_STDS[1:], _MEANS_OVER_STDS])[:, None]
    stds = 2.0 ** (np.arange(-60, 156) / 4) / np.hypot(ratios, 1)
    means, stds = (ratios * stds).reshape(-1), stds.reshape(-1)
    below = ndtr((_SIGNED_EDGES - means[:, None]) / stds[:, None])
    return means, stds, np.diff(below, prepend=0, append=1)


def _normalised(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum(-1, keepdims=True))
