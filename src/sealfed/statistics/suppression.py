"""Which cells of a cohort table to hide, so that no small count follows by subtraction."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from sealfed.data.cells import Indices

SMALLEST_CELL = 5

Flags = NDArray[np.bool_]


def is_small(counts: Indices) -> Flags:
    return (counts > 0) & (counts < SMALLEST_CELL)


def with_margins(counts: Indices) -> Indices:
    """From rows of levels and one of missing values, by group, to the table as it is published.

    A row is added for the values that are not missing, and a first column for all groups.
    """
    rows = np.vstack([counts, counts[:-1].sum(0)])
    return np.column_stack([rows.sum(1), rows])


def hidden_cells(table: Indices) -> Flags:
    """The cells under five in a table `with_margins`, and enough others to protect them.

    For each small cell, a linear program finds the cheapest way to move one person to or from it
    that keeps every margin true, and the cells that this would change are hidden (Cox 1995). The
    groups' sizes are public, and so is a count of no missing values.
    """
    is_hidden = table < SMALLEST_CELL
    is_hidden[-2] = is_small(table[-2])
    counts, hidden, covered = table.ravel(), is_hidden.ravel(), np.zeros(table.size, bool)
    floors = np.zeros(table.shape, int)
    floors[-2] = 1
    can_fall, can_rise = counts > floors.ravel(), counts >= floors.ravel()
    margins = _margins(*table.shape)
    # Among equal cells the first is cheaper, so that every site hides the same ones.
    prices = counts + np.sqrt(np.arange(table.size) / table.size)
    for cell in np.flatnonzero(hidden).tolist():
        if not covered[cell]:
            moved = _cheapest_move(margins, np.where(hidden, 0, prices), can_rise, can_fall, cell)
            hidden |= moved
            covered |= moved
    return hidden.reshape(table.shape)


def pooled_until_safe(counts: Indices, is_unsafe: Callable[[Indices], bool]) -> Flags:
    """The groups to withhold, given a row of counts for each.

    They are the unsafe ones, and then the smallest others until their total is safe, since that
    total is what all groups less the published ones would give.
    """
    withheld = np.array([is_unsafe(row) for row in counts])
    for group in np.argsort(counts.sum(1), kind="stable"):
        if is_unsafe(counts[withheld].sum(0)):
            withheld[group] = True
    return withheld


def _margins(rows: int, columns: int) -> sparse.csr_array:
    """Equations that any change to the flattened table must satisfy."""
    across = np.append(-1, np.ones(columns - 1))[None]
    down = np.zeros((2, rows))
    down[0, :-2], down[0, -1], down[1, -2:] = 1, -1, 1
    parts = [sparse.kron(sparse.eye(rows), across), sparse.kron(down, sparse.eye(columns))]
    return sparse.csr_array(sparse.vstack(parts))


def _cheapest_move(
    margins: sparse.csr_array, prices: NDArray[np.float64], rises: Flags, falls: Flags, cell: int
) -> Flags:
    size = len(prices)
    # The variables are each cell's rise, and then each cell's fall.
    for forced, barred in ((cell, size + cell), (size + cell, cell)):
        bounds = np.column_stack([np.zeros(2 * size), np.append(rises, falls)])
        bounds[forced, 0], bounds[barred, 1] = 1, 0
        equations = {"A_eq": sparse.hstack([margins, -margins]), "b_eq": [0] * margins.shape[0]}
        found = optimize.linprog(np.tile(prices + 1e-3, 2), bounds=bounds, **equations)
        if found.success:
            return np.asarray(abs(found.x[:size] - found.x[size:]) > 1e-6)
    return np.ones(size, bool)
