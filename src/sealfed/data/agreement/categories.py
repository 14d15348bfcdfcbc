"""Which values of a text column become categories, and so may leave their sites.

A site offers a value only if several of its own rows hold it. Before any is sent, the sites find
out whether a column's values are shared or site-specific, as wards and doctors are.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from sealfed.base.errors import DataError
from sealfed.data.agreement import personal_details, private_stats, secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.cells import UNKNOWN, Column, Indices

TOO_MANY = "too many different values for categories"
RARE = "values that are rare, or particular to one site"

_MAX_CATEGORIES, _MAX_IF_NAMED = 100, 1000
_TINY_SITE = 10  # Times data.min_category_rows. Such a site cannot tell rare values from common.
_MIN_SHARED = 0.25  # Of the sites' values in a column, below which it is site-specific.
_PUBLIC = {"f", "m", "female", "male"}  # These reveal nothing about any person.
_PASSES, _BINS = 6, 16


@dataclass(frozen=True)
class Candidates:
    """One site's values in one column."""

    common: list[str]
    rare: list[str]  # At a tiny site, the others. They leave only if several sites hold them.


def limit(is_named: bool) -> int:
    """The most categories of a column, which is higher if the config names it."""
    return _MAX_IF_NAMED if is_named else _MAX_CATEGORIES


def candidates(
    columns: Mapping[str, Column],
    site: SiteRows,
    min_rows: int,
    named: Collection[str],
    budget: Budget | None,
) -> dict[str, Candidates]:
    """For each column, the values that this site could offer. Nothing is sent yet."""
    frequency = {name: _value_counts(each, site, bool(budget)) for name, each in columns.items()}
    if budget:
        found = private_stats.common(list(frequency.values()), min_rows, budget)
    else:
        found = [
            [value for value in own if own[value] >= min_rows or value in _PUBLIC]
            for own in frequency.values()
        ]
    is_tiny = not budget and len(site.rows) < _TINY_SITE * min_rows
    own = {}
    for name, common in zip(columns, found, strict=True):
        if name in named and len(frequency[name]) > _MAX_IF_NAMED:
            raise DataError(
                f'Column "{name}" has over {_MAX_IF_NAMED:,} different values, which is too '
                "many for categories. Group them, or leave the column out."
            )
        rare = sorted(frequency[name].keys() - common) if is_tiny else []
        if name not in named:
            common, rare = map(personal_details.without_contacts, (common, rare))
        own[name] = Candidates(common, rare)
    return own


def offers(
    own: Mapping[str, Candidates], min_rows: int, named: Collection[str], sites: int
) -> Summing[tuple[dict[str, list[str]], dict[str, str]]]:
    """The values that this site will send, and the reason for each column that stays local."""
    if sites == 1:  # A site that checks its data alone is shown all that could leave.
        return {name: each.common + each.rare for name, each in own.items()}, {}
    # A value counts as shared if it is common at two sites, or held by `min_rows` tiny ones.
    needed = max(2, min_rows, sites // 100)
    votes = [
        dict.fromkeys(each.common, needed - 1) | dict.fromkeys(each.rare, 1)
        for each in own.values()
    ]
    limits = [limit(name in named) for name in own]
    found = yield from _heavy_hitters(votes, needed, limits, sites)
    sent, unused = {}, {}
    for (name, each), (values, share) in zip(own.items(), found, strict=True):
        if values is None:
            unused[name] = TOO_MANY
        elif name in named or share >= _MIN_SHARED:
            sent[name] = each.common + [value for value in each.rare if value in values]
        else:
            unused[name] = RARE
    return sent, unused


def _heavy_hitters(
    votes: list[dict[str, int]], needed: int, limits: list[int], sites: int
) -> Summing[list[tuple[set[str] | None, float]]]:
    """For each column: this site's values with `needed` votes in all, and their share of votes.

    The values are None if the column has more of them than its limit.

    A whole hash would let other sites test a guess. So votes are summed by the first four bits of
    a value's hash, and by four more only where there are enough (Zhu et al. 2020, on finding heavy
    hitters). A rarer value reveals only a few bits, which many guesses would match.
    """
    hashes = [
        {value: xxhash.xxh3_64_intdigest(value.encode()) % _BINS**_PASSES for value in own}
        for own in votes
    ]
    prefixes: list[list[int] | None] = [[0] for _ in votes]
    all_votes, kept_votes = np.zeros(len(votes)), np.zeros(len(votes))
    for remaining in reversed(range(_PASSES)):
        active = [(index, prefix) for index, each in enumerate(prefixes) for prefix in each or ()]
        row_of, table = (
            {each: row for row, each in enumerate(active)},
            np.zeros((len(active), _BINS)),
        )
        for index, own in enumerate(hashes):
            for value, number in own.items():
                prefix, digit = divmod(number // _BINS**remaining, _BINS)
                if (index, prefix) in row_of:
                    table[row_of[index, prefix], digit] += votes[index][value]
        if remaining == _PASSES - 1:
            totals = yield from secure_sums.counts(table)
            all_votes = totals.sum(1)
        else:
            totals = yield from secure_sums.counts(table.clip(max=needed), needed * sites)
        longer: list[list[int]] = [[] for _ in votes]
        kept_votes[:] = 0
        for row, digit in np.argwhere(totals >= needed).tolist():
            index, prefix = active[row]
            longer[index].append(prefix * _BINS + digit)
            kept_votes[index] += totals[row, digit]
        prefixes = [
            None if before is None or len(now) > most else now
            for before, now, most in zip(prefixes, longer, limits, strict=True)
        ]
    shares = kept_votes / all_votes.clip(min=1)
    return [
        (None if found is None else {value for value in own if own[value] in found}, share)
        for own, found, share in zip(hashes, prefixes, shares.tolist(), strict=True)
    ]


def _value_counts(column: Column, site: SiteRows, private: bool) -> dict[str, int]:
    """For each value, how many rows hold it, or how many groups."""
    (codes, values), rows, groups = column.merged, site.rows, site.groups
    own = codes[rows]
    if groups is not None:
        own = np.unique(groups[rows] * (len(values) + 1) + own + 1) % (len(values) + 1) - 1
    found, counts = np.unique(own[own >= 0], return_counts=True)
    frequency = dict(zip(values[found].tolist(), counts.tolist(), strict=True))
    # Under differential privacy, one row must not decide how all the others are read.
    keeps_na = "na" in frequency and not private and _na_is_a_value(column, rows)
    return {
        value: count
        for value, count in frequency.items()
        if value not in UNKNOWN or (value == "na" and keeps_na)
    }


def _na_is_a_value(column: Column, rows: Indices) -> bool:
    """R writes a missing value as NA, but among EU and AS it is North America, and Na is sodium."""
    spellings = {str(column.spellings[code]) for code in np.unique(column.codes[rows]) if code >= 0}
    others = spellings - {"NA"}
    are_codes = bool(others) and all(len(each) == 2 and each.isupper() for each in others)
    has_other_gaps = bool(column.cells.iloc[rows].isna().any())
    return "Na" in spellings or are_codes or has_other_gaps
