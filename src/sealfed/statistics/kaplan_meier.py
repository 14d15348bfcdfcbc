"""Kaplan-Meier curves from counts in agreed intervals, so that no person's time is sent."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.statistics.suppression import SMALLEST_CELL

_MOST_INTERVALS = 60
_DEVIATIONS = 4  # The default grid ends this far above the mean time.


def default_grid(mean: float, sd: float) -> list[float]:
    """Equal steps of 1, 2 or 5 times a power of ten."""
    end = mean + _DEVIATIONS * sd or 1
    power = math.floor(math.log10(end / _MOST_INTERVALS))
    digit = next(each for each in (1, 2, 5, 10) if each * 10.0**power >= end / _MOST_INTERVALS)
    count = math.ceil(end / (digit * 10.0**power))
    return [float(f"{digit * index}e{power}") for index in range(1, count + 1)]


def curves(
    time: Floats, event: Floats, groups: Indices, names: Sequence[str], grid: Sequence[float]
) -> Summing[list[dict[str, Any]]]:
    """For each group and time of the grid, the estimate with Greenwood's variance.

    A row that is censored inside an interval is at risk for half of it, as in a life table. So the
    result is exactly Kaplan and Meier's if every time is on the grid.
    """
    intervals = np.searchsorted(grid, time)
    is_inside = np.append(grid, np.inf)[intervals] != time
    # Rows that outlast the grid are counted alike, whatever became of them.
    endings = np.where(intervals == len(grid), 1, np.where(event > 0, 0, 1 + is_inside))
    own = np.zeros((len(names), len(grid) + 1, 3))
    np.add.at(own, (groups, intervals, endings), 1)
    totals = (yield from secure_sums.counts(own)).tolist()
    return [
        {"group": name} | point
        for name, counts in zip(names, totals, strict=True)
        for point in _curve(counts, grid)
    ]


def _curve(counts: list[list[int]], grid: Sequence[float]) -> Iterator[dict[str, Any]]:
    at_risk, survival, greenwood = sum(map(sum, counts)), 1.0, 0.0
    for time, (events, at_the_end, inside) in zip(grid, counts, strict=False):
        if at_risk < SMALLEST_CELL:
            return
        exposed = at_risk - inside / 2
        survival *= 1 - events / exposed
        greenwood += events / (exposed * (exposed - events)) if survival else 0
        error = survival * math.sqrt(greenwood)
        yield {"time": time, "at_risk": at_risk, "survival": survival, "std_error": error}
        at_risk -= events + at_the_end + inside
