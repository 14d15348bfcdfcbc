"""What kind each of a table's columns is, from counts that add up across sites."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sealfed.data.agreement import personal_details, secure_sums
from sealfed.data.agreement.personal_details import PersonalDataScreen
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Column, RowIndices

_FEW = 10
_GLANCE = 200  # Rows that are enough to tell whether values repeat.
_CODE = r"^[a-z].*\d{3}"  # Such as "PC 17599".
_NEARLY_ALL = 0.85


class CellCounts(NamedTuple):
    """Over one column's training rows."""

    position: int
    gaps: int
    numbers: int
    truths: int
    words: int
    formatted: int  # Words that are meant as numbers, such as "$1,200".
    codes: int
    fractions: int
    glanced: int  # Numbers, among which `kinds_of_number` are counted.
    kinds_of_number: int
    kinds_of_word: int


class ColumnSurvey(NamedTuple):
    """All sites' counts for one column, and the reason, if any, to keep it local."""

    counts: CellCounts
    exclusion: str | None

    @property
    def is_numeric(self) -> bool:
        """If it is mostly numbers, its words are mistakes, and encoding it will name the first."""
        counts = self.counts
        varied = counts.kinds_of_number > max(_FEW, counts.kinds_of_word)
        return counts.numbers + counts.formatted >= counts.words - counts.formatted or varied

    @property
    def is_empty(self) -> bool:
        return not self.counts.numbers + self.counts.truths + self.counts.words

    @property
    def mixes_codes(self) -> bool:
        """As ticket numbers do, of which some have letters and hardly any repeats."""
        counts = self.counts
        varied = counts.kinds_of_number > 0.6 * counts.glanced and not counts.fractions
        return self.is_numeric and varied and counts.codes >= max(2, counts.numbers / 20)


def take(
    columns: Sequence[tuple[Column, PersonalDataScreen, int]], rows: RowIndices, least: int | None
) -> Summing[tuple[list[ColumnSurvey], int]]:
    """Each column comes with its position. Also returns the number of sites.

    With `least`, for differential privacy, a site says only which kinds of cell fill so many rows.
    """
    own = []
    for column, screen, position in columns:
        counts = _count(column, position, rows)
        if least:
            numbers, words = counts.numbers + counts.truths >= least, counts.words >= least
            counts = CellCounts(position, 0, numbers and not words, 0, words, *[0] * 6)
        exclusion = screen.exclusion(rows, least or 1)
        votes = [
            exclusion == (reason, sure) for reason in personal_details.REASONS for sure in (1, 0)
        ]
        own.append([*counts, *votes, bool(counts.numbers + counts.words), 1])
    surveys, fields = [], len(CellCounts._fields)
    for total in np.rint((yield from secure_sums.total(own))).astype(int).tolist():
        *votes, voters, sites = total[fields:]
        upheld = (
            reason
            for reason, sure, unsure in zip(
                personal_details.REASONS, votes[::2], votes[1::2], strict=True
            )
            if sure or unsure > _NEARLY_ALL * voters
        )
        surveys.append(ColumnSurvey(CellCounts(*total[:fields]), next(upheld, None)))
    return surveys, sites


def _count(column: Column, position: int, rows: RowIndices) -> CellCounts:
    numbers = column.numbers[rows]
    numbers, words = numbers[~np.isnan(numbers)], rows[column.words[rows]]
    truths = int(np.count_nonzero(column.truths[rows] >= 0))
    return CellCounts(
        position=position,
        gaps=len(rows) - len(numbers) - truths,
        numbers=len(numbers),
        truths=truths,
        words=len(words),
        formatted=int(np.count_nonzero(column.formatted[words])),
        codes=int(np.count_nonzero(column.matches(_CODE)[words])) if len(words) else 0,
        fractions=bool((numbers != np.rint(numbers)).any()),
        glanced=len(numbers[:_GLANCE]),
        kinds_of_number=len(np.unique(numbers[:_GLANCE])),
        kinds_of_word=len(np.unique(column.codes[words[:_GLANCE]])) if len(words) else 0,
    )
