"""Infers each column's type from counts that are summed over the sites."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sealfed.data.agreement import personal_details, secure_sums
from sealfed.data.agreement.personal_details import PersonalDataScreen
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Column, Indices

_FEW = 10
_SAMPLED_ROWS = 200  # Rows that are enough to tell whether values repeat.
_CODE = r"^[a-z].*\d{3}"  # Such as "PC 17599".
_NEARLY_ALL = 0.85


class CellCounts(NamedTuple):
    """Over one column's training rows."""

    position: int
    missing: int
    numbers: int
    booleans: int
    words: int
    formatted: int  # Text that is meant as numbers, such as "$1,200".
    codes: int
    fractions: int
    sampled: int  # Numbers, among which `distinct_numbers` are counted.
    distinct_numbers: int
    distinct_words: int


class ColumnSurvey(NamedTuple):
    """All sites' counts for one column, and the reason, if any, to keep it local."""

    counts: CellCounts
    exclusion: str | None

    @property
    def is_numeric(self) -> bool:
        """In a mostly numeric column, text is a mistake, which encoding will report."""
        counts = self.counts
        varied = counts.distinct_numbers > max(_FEW, counts.distinct_words)
        return counts.numbers + counts.formatted >= counts.words - counts.formatted or varied

    @property
    def is_empty(self) -> bool:
        return not self.counts.numbers + self.counts.booleans + self.counts.words

    @property
    def mixes_codes(self) -> bool:
        """Whether it looks like ticket numbers: some have letters, and hardly any repeats."""
        counts = self.counts
        varied = counts.distinct_numbers > 0.6 * counts.sampled and not counts.fractions
        return self.is_numeric and varied and counts.codes >= max(2, counts.numbers / 20)


def take(
    columns: Sequence[tuple[Column, PersonalDataScreen, int]], rows: Indices, min_rows: int | None
) -> Summing[tuple[list[ColumnSurvey], int]]:
    """Survey the columns, each given with its position. Also returns the number of sites.

    Under differential privacy `min_rows` is given, and a site reports only which types of cell fill
    at least that many rows.
    """
    own = []
    for column, screen, position in columns:
        counts = _count(column, position, rows)
        if min_rows:
            numbers, words = counts.numbers + counts.booleans >= min_rows, counts.words >= min_rows
            counts = CellCounts(position, 0, numbers and not words, 0, words, *[0] * 6)
        exclusion = screen.exclusion(rows, min_rows or 1)
        votes = [
            exclusion == (reason, certain)
            for reason in personal_details.REASONS
            for certain in (1, 0)
        ]
        own.append([*counts, *votes, bool(counts.numbers + counts.words), 1])
    surveys, fields = [], len(CellCounts._fields)
    for total in (yield from secure_sums.counts(own)).tolist():
        *votes, voters, sites = total[fields:]
        reasons = (
            reason
            for reason, certain, uncertain in zip(
                personal_details.REASONS, votes[::2], votes[1::2], strict=True
            )
            if certain or uncertain > _NEARLY_ALL * voters
        )
        surveys.append(ColumnSurvey(CellCounts(*total[:fields]), next(reasons, None)))
    return surveys, sites


def _count(column: Column, position: int, rows: Indices) -> CellCounts:
    numbers = column.numbers[rows]
    numbers, words = numbers[~np.isnan(numbers)], rows[column.words[rows]]
    booleans = int(np.count_nonzero(column.booleans[rows] >= 0))
    return CellCounts(
        position=position,
        missing=len(rows) - len(numbers) - booleans,
        numbers=len(numbers),
        booleans=booleans,
        words=len(words),
        formatted=int(np.count_nonzero(column.formatted[words])),
        codes=int(np.count_nonzero(column.matches(_CODE)[words])) if len(words) else 0,
        fractions=bool((numbers != np.rint(numbers)).any()),
        sampled=len(numbers[:_SAMPLED_ROWS]),
        distinct_numbers=len(np.unique(numbers[:_SAMPLED_ROWS])),
        distinct_words=len(np.unique(column.codes[words[:_SAMPLED_ROWS]])) if len(words) else 0,
    )
