"""The centre and scale of numeric columns over all sites, robust to a few outliers.

Quantiles come from summed histograms on a fixed grid. The mean and the standard deviation are
then those of the values that lie within a wide fence around the quartiles.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sealfed.base.arrays import Floats
from sealfed.data import scaling
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.data.schema import Typical
from sealfed.protection.requests import Kind

_SAMPLED_ROWS = 10_000
_POINTS = 20  # A site's values are summarised by at most this many evenly spaced quantiles.
_FENCE = 10  # Interquartile ranges.
_IQR_OF_A_NORMAL = 1.349
_COMMON_ZEROS = 0.1
_CLOSE = 1.25  # A site agrees on a column's size if its own is within this ratio.

# The grid is logarithmic, for either sign, from 2^-64 to 2^64. Each pass finds five more bits.
_STEPS, _OCTAVES = 128, 64
_ZERO = 2 * _OCTAVES * _STEPS
_PASSES, _BINS = 3, 32
_RESOLUTION = 0.0055  # One step, as a share of a value.


def sample(column: Floats, rows: Indices) -> Floats:
    """A sorted sample of a site's values, without zeros, which often mean "none" in any unit."""
    values = column[rows[:: 1 + len(rows) // _SAMPLED_ROWS]]
    return np.sort(values[(values != 0) & ~np.isnan(values)])


def size_and_spread(values: Floats) -> tuple[float, float]:
    """The median magnitude of a `sample`, and a standard deviation from its quartiles."""
    if not len(values):
        return 0.0, 0.0
    low, high = _at(values, 0.25), _at(values, 0.75)
    return float(_at(np.sort(np.abs(values)), 0.5)), float(high - low) / _IQR_OF_A_NORMAL


def typical(
    columns: Sequence[Floats], rows: Indices, sites: int
) -> Summing[tuple[list[Typical | None], Floats]]:
    """For each column, what most sites' values are like, and its fence as [low, high]."""
    points, sizes, spreads = list[Floats](), list[Floats](), list[Floats]()
    for column in columns:
        values = sample(column, rows)
        count = min(_POINTS, len(values))
        points.append(_at(values, (np.arange(count) + 0.5) / max(count, 1)))
        for votes, vote in zip((sizes, spreads), size_and_spread(values), strict=True):
            votes.append(np.array([vote] if vote else []))
    wanted = [(points, 0.25), (points, 0.75), (sizes, 0.5), (spreads, 0.5)]
    queries = [(own, share) for each, share in wanted for own in each]
    found = (yield from _quantiles(queries, sites)).reshape(len(wanted), -1)
    low, high, size, spread = found
    # Codes such as 1 and 2 can have equal quartiles.
    width = np.where(high > low, high - low + _RESOLUTION * (abs(low) + abs(high)), abs(low))
    fences = np.stack([low - _FENCE * width, high + _FENCE * width], 1)
    own_sizes = np.array([own.sum() for own in sizes])
    is_close = (own_sizes <= _CLOSE * size) & (size <= _CLOSE * own_sizes)
    agreed = 2 * (yield from secure_sums.counts(is_close, sites)) > sites
    # At either end of the grid, the true magnitude may lie anywhere beyond it.
    return [
        Typical(*each) if 2.0 ** (1 - _OCTAVES) < each[0] < 2.0 ** (_OCTAVES - 1) else None
        for each in zip(size.tolist(), spread.tolist(), agreed.tolist(), strict=True)
    ], fences


def mean_and_std(columns: Sequence[Floats], rows: Indices, fences: Floats) -> Summing[Floats]:
    """A row of means and one of deviations. Zeros count if they are within the fence, or common."""
    own = np.zeros((4, len(columns)))
    for index, (column, (low, high)) in enumerate(zip(columns, fences, strict=True)):
        values = column[rows]
        inside = values[(low <= values) & (values <= high) & (values != 0)]
        own[:, index] = len(inside), inside.sum(), inside @ inside, np.count_nonzero(values == 0)
    totals = yield from secure_sums.total(
        own, [[Kind.COUNT], [Kind.REAL], [Kind.REAL], [Kind.COUNT]]
    )
    count, zeros = totals[0], totals[3]
    usual = (fences.prod(1) <= 0) | (zeros >= _COMMON_ZEROS * (count + zeros))
    count += zeros * usual
    return scaling.mean_and_std(totals[:3])


def _quantiles(queries: Sequence[tuple[Floats, float]], sites: int) -> Summing[Floats]:
    """For each (own values, share), that quantile of all sites' values. 0 if there are none."""
    owners = np.repeat(np.arange(len(queries)), [len(own) for own, _ in queries])
    indices = _on_grid(np.concatenate([[], *(own for own, _ in queries)]))
    shares = np.array([share for _, share in queries])
    found, ranks = np.zeros(len(queries), int), None
    for remaining in reversed(range(_PASSES)):
        own = _histograms(indices // _BINS**remaining, owners, found)
        bins, ranks = _located((yield from secure_sums.counts(own, _POINTS * sites)), shares, ranks)
        found = found * _BINS + bins
    assert ranks is not None
    return np.where(ranks > 0, _off_grid(found), 0)


def _histograms(indices: Indices, owners: Indices, found: Indices) -> NDArray[np.uint8]:
    """For each query, the last digit of those indices that start with the digits found so far."""
    prefixes, digits = np.divmod(indices, _BINS)
    cells = (owners * _BINS + digits)[prefixes == found[owners]]
    return np.bincount(cells, minlength=len(found) * _BINS).reshape(-1, _BINS).astype(np.uint8)


def _located(counts: Indices, shares: Floats, ranks: Floats | None) -> tuple[Indices, Floats]:
    """The bin of each quantile, and its rank within that bin. A query with no values has rank 0."""
    ranks = np.ceil(counts.sum(1) * shares) if ranks is None else ranks
    below = counts.cumsum(1) - counts
    bins = np.maximum((below < ranks[:, None]).sum(1) - 1, 0)
    return bins, ranks - below[np.arange(len(bins)), bins]


def _on_grid(values: Floats) -> Indices:
    steps = np.rint(_STEPS * (np.log2(np.abs(values)) + _OCTAVES)).clip(1, _ZERO - 1)
    return np.asarray(_ZERO + np.sign(values) * steps, int)


def _off_grid(indices: Indices) -> Floats:
    magnitudes = np.exp2(np.abs(indices - _ZERO) / _STEPS - _OCTAVES)
    # Platforms differ in the last bit of a power, and all sites must get the same numbers.
    return np.asarray(np.sign(indices - _ZERO) * magnitudes.astype(np.float32), np.float64)


def _at(ordered: Floats, shares: float | Floats) -> Floats:
    return np.asarray(ordered[(np.asarray(shares) * len(ordered)).astype(int)])
