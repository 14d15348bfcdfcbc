"""The cohort table. Counts are summed first, and then only the figures that will be published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.statistics import summaries, suppression
from sealfed.statistics.columns import MISSING, RARE, Levels

Row = dict[str, Any]

FIELDS = ("column", "level", "group", "n", "missing", "percent", "mean", "sd", "q1", "median", "q3")
ALL, OTHER = "all", "(other)"

# If a column holds only such codes, its mean and deviation give the count of each.
_CODINGS = ((0, 1, 2), (1, 2, 3), (-1, 0, 1))


@dataclass(frozen=True)
class Cohort:
    """One site's rows."""

    columns: Mapping[str, Levels | Floats]
    label: str
    groups: Levels  # With no label, one group.
    spreads: Mapping[str, float]  # Of numeric columns, where outliers inflate the deviation.


def table(cohort: Cohort, suppress: bool = True) -> Summing[list[Row]]:
    """The rows of cohort.csv, over all sites. A suppressed figure is None."""
    groups, sizes = yield from _groups(cohort.groups, suppress)
    # The table's first column is all rows, and one group alone would only repeat it.
    names = [ALL, *groups.names] if len(sizes) > 1 else [ALL]
    own = [_counts(column, groups) for column in cohort.columns.values()]
    totals = yield from _summed(own, int(sizes.sum()))
    rows = list(_label_rows(cohort.label, groups.names, sizes))
    numeric: dict[str, tuple[list[Row], Indices]] = {}
    for (name, column), counts in zip(cohort.columns.items(), totals, strict=True):
        levels = [*column.names, OTHER] if isinstance(column, Levels) else []
        if levels and not counts[-2].any():
            levels, counts = levels[:-1], np.delete(counts, -2, 0)
        cells = suppression.with_margins(counts)
        shown = np.where(suppress and suppression.hidden_cells(cells), None, cells)  # type: ignore[call-overload]
        found = list(_count_rows(name, levels, names, shown))
        rows += found
        if not levels:
            numeric[name] = found, counts[0]
    yield from _add_summaries(cohort, groups.codes, numeric, suppress)
    return [dict.fromkeys(FIELDS) | row for row in rows]


def _groups(labels: Levels, suppress: bool) -> Summing[tuple[Levels, Indices]]:
    """The labels, with the smallest pooled until no group is small, and the groups' sizes."""
    own = np.bincount(labels.codes, minlength=len(labels.names))
    sizes = np.rint((yield from secure_sums.total(own))).astype(int)
    pooled = suppression.pooled_until_safe(sizes[:, None], _has_small) & suppress
    kept = np.flatnonzero(~pooled & (sizes > 0))
    places = np.full(len(sizes), len(kept))
    places[kept] = range(len(kept))
    names = [labels.names[each] for each in kept] + ([OTHER] if pooled.any() else [])
    names = [f"({name})" if name == ALL else name for name in names]
    merged = np.bincount(places, sizes)[: len(names)].astype(int)
    return Levels(names, places[labels.codes]), merged


def _counts(column: Levels | Floats, groups: Levels) -> Indices:
    """By group, a row for each level and one for all others, or one for numbers. Then missing."""
    if isinstance(column, Levels):
        size = len(column.names) + 2
        codes = np.where(column.codes >= 0, column.codes, 0)
        codes[column.codes == RARE], codes[column.codes == MISSING] = size - 2, size - 1
    else:
        size, codes = 2, np.isnan(column).astype(np.intp)
    width = len(groups.names)
    return np.bincount(codes * width + groups.codes, minlength=size * width).reshape(size, width)


def _summed(tables: Sequence[Indices], most: int) -> Summing[list[Indices]]:
    """Tables of one width, in one sum."""
    if not tables:
        return []
    totals = yield from secure_sums.counts(np.vstack(tables), most)
    return np.split(totals, np.cumsum([len(each) for each in tables])[:-1])


def _label_rows(label: str, names: Sequence[str], sizes: Indices) -> Iterator[Row]:
    if len(names) > 1:
        for name, size in zip(names, sizes.tolist(), strict=True):
            share = 100 * size / int(sizes.sum())
            yield {"column": label, "level": name, "group": ALL, "n": size, "percent": share}


def _count_rows(
    column: str, levels: Sequence[str], groups: Sequence[str], cells: Any
) -> Iterator[Row]:
    """A share is of the values that are not missing, so it is hidden with either count."""
    for index, level in enumerate(levels or [None]):
        for place, group in enumerate(groups):
            n, missing, present = cells[[index, -2, -1], place]
            share = 100 * n / present if levels and present and n is not None else None
            row = {"column": column, "level": level, "group": group}
            yield row | {"n": n, "missing": missing, "percent": share}


def _add_summaries(
    cohort: Cohort,
    groups: Indices,
    numeric: Mapping[str, tuple[list[Row], Indices]],
    suppress: bool,
) -> Summing[None]:
    """`numeric` has each column's rows, and its count of values in each group."""
    values = {name: np.asarray(cohort.columns[name]) for name in numeric}
    counts = {name: each[:, None] for name, (_, each) in numeric.items()}
    counts |= yield from _code_counts(values, groups, counts)
    rows, samples = [], []
    for name, (own_rows, _) in numeric.items():
        withheld = [
            _has_small(counts[name].sum(0)),
            *suppression.pooled_until_safe(counts[name], _has_small),
        ]
        sizes = [counts[name].sum(), *counts[name].sum(1)]
        for place, row in enumerate(own_rows):
            if sizes[place] and not (suppress and withheld[place]):
                sample = values[name][groups == place - 1] if place else values[name]
                rows.append(row)
                samples.append(sample[~np.isnan(sample)])
    if not rows:
        return
    found = yield from summaries.moments(samples)
    places = [
        summaries.decimals(min(sd, cohort.spreads.get(row["column"], sd)), mean)
        for row, (_, mean, sd) in zip(rows, found.T.tolist(), strict=True)
    ]
    quartiles = yield from summaries.quartiles(samples, found, places)
    hides_a_count = {row["column"] for row in rows if row["n"] is None}
    for row, (_, mean, sd), digits, (q1, median, q3) in zip(
        rows, found.T.tolist(), places, quartiles.tolist(), strict=True
    ):
        # All the digits of a mean would give away its denominator.
        if row["column"] in hides_a_count:
            mean, sd = round(mean, digits), round(sd, digits)
        row |= {"mean": mean, "sd": sd, "q1": q1, "median": median, "q3": q3}


def _code_counts(
    values: Mapping[str, Floats], groups: Indices, counts: Mapping[str, Indices]
) -> Summing[dict[str, Indices]]:
    """For each column that holds only three codes, the count of each in each group."""
    misfits = [
        [not np.isin(column[~np.isnan(column)], coding).all() for coding in _CODINGS]
        for column in values.values()
    ]
    own = {}
    for name, sites in zip(values, (yield from secure_sums.total(misfits)), strict=True):
        if sites.min() < 0.5:
            is_code = values[name] == np.array(_CODINGS[sites.argmin()])[:, None]
            width = len(counts[name])
            own[name] = np.stack([np.bincount(groups[i], minlength=width) for i in is_code], 1)
    most = max((int(each.sum()) for each in counts.values()), default=0)
    return dict(zip(own, (yield from _summed(list(own.values()), max(most, 1))), strict=True))


def _has_small(counts: Indices) -> bool:
    return bool(suppression.is_small(counts).any())
