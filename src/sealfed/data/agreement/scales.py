"""How numeric columns are scaled: as the config says, or by exact or noisy statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.agreement import private_stats, robust_stats
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.data.schema import Typical

_STDS_IN_A_RANGE = 4


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float
    typical: Typical | None = None

    @classmethod
    def of_range(cls, low: float, high: float) -> "Scale":
        return cls((low + high) / 2, (high - low) / _STDS_IN_A_RANGE)


def scales(
    columns: Sequence[Floats],
    rows: Indices,
    sites: int,
    budget: Budget | None,
    check: Callable[[int, Typical | None], None],
) -> Summing[list[Scale]]:
    """Each column's scale over all sites.

    `check` runs before the means are summed, so a site that it stops does not affect them.
    """
    if not columns:
        return []
    if budget:
        typical, start = yield from private_stats.typical(columns, rows, budget)
    else:
        typical, start = yield from robust_stats.typical(columns, rows, sites)
    for index, each in enumerate(typical):
        check(index, each)
    if budget:
        found = yield from private_stats.mean_and_std(columns, rows, start, budget)
    else:
        found = yield from robust_stats.mean_and_std(columns, rows, start)
    return [Scale(*each) for each in zip(*np.asarray(found).tolist(), typical, strict=True)]
