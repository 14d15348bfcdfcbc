"""Cox's partial likelihood (1972) with Efron's ties (1977), and Harrell's concordance index.

Each site is a stratum, so no risk set or pair spans two sites. Both take n log n time.
"""

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.cells import Indices
from sealfed.statistics.likelihoods import Derivatives, Likelihood, weighted_products


def partial_likelihood(x: Floats, time: Floats, event: Floats) -> Likelihood:
    if not event.any():
        return lambda beta: Derivatives.zeros(len(beta))
    # With the latest time first, each risk set is the first so many rows.
    order = np.argsort(-time, kind="stable")
    x, time, event = x[order] - x.mean(0), time[order], event[order]
    events = np.flatnonzero(event)
    times, first, tie, tied = np.unique(
        -time[events], return_index=True, return_inverse=True, return_counts=True
    )
    last_at_risk = np.searchsorted(-time, times, "right")[tie] - 1
    # The k-th of d tied events sees the risk set less k / d of each of them.
    removed = (np.arange(len(events)) - first[tie]) / tied[tie]

    def over_risk_sets(values: Floats) -> Floats:
        of_ties = np.add.reduceat(values[events], first)[tie]
        return np.asarray(values.cumsum(0)[last_at_risk] - removed[:, None] * of_ties)

    def at(beta: Floats) -> Derivatives:
        linear = x @ beta
        linear -= linear.max()
        risk = np.exp(linear)[:, None]
        totals = over_risk_sets(risk)[:, 0]
        means = over_risk_sets(risk * x) / totals[:, None]
        hazard = np.bincount(last_at_risk, 1 / totals, len(x))[::-1].cumsum()[::-1]
        hazard[events] -= np.add.reduceat(removed / totals, first)[tie]
        expected = risk[:, 0] * hazard
        information = weighted_products(x, expected) - means.T @ means
        total = float(linear[events].sum() - np.log(totals).sum())
        return Derivatives(total, (event - expected) @ x, information)

    return at


def concordant_pairs(risk: Floats, time: Floats, event: Floats) -> Floats:
    """The pairs in which the higher risk had the earlier event, and all comparable pairs.

    Equal risks count as half. A row that was censored at an event's time outlived that event.
    """
    order = np.lexsort((event, -time))
    ranks = np.unique(risk[order], return_inverse=True)[1]
    events = np.flatnonzero(event[order])
    _, first, tie = np.unique(-time[order][events], return_index=True, return_inverse=True)
    outlived_by = events[first][tie]
    lower, equal = _count_in_prefixes(ranks, outlived_by, ranks[events])
    return np.array([lower + equal / 2, outlived_by.sum()])


def scores(pairs: Floats) -> dict[str, float | None]:
    """From `concordant_pairs`, or a sum of them."""
    concordant, comparable = np.rint(2 * pairs).tolist()
    return {"concordance": concordant / comparable if comparable else None}


def _count_in_prefixes(values: Indices, ends: Indices, limits: Indices) -> tuple[int, int]:
    """How many of values[:end] are below each limit, and equal to it, in total.

    This is a wavelet matrix: one linear pass for each bit, from the highest.
    """
    starts, lower = np.zeros_like(ends), 0
    for bit in reversed(range(int(values.max(initial=0)).bit_length())):
        is_zero, goes_right = (values >> bit) % 2 == 0, (limits >> bit) % 2 == 1
        zeros = np.append(0, is_zero.cumsum())
        lower += int((zeros[ends] - zeros[starts])[goes_right].sum())
        starts, ends = (
            np.where(goes_right, zeros[-1] + place - zeros[place], zeros[place])
            for place in (starts, ends)
        )
        values = np.concatenate([values[is_zero], values[~is_zero]])
    return lower, int((ends - starts).sum())
