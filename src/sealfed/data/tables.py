"""A table's columns as inputs: what kind each is, as the sites agree, and its encoding."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from sealfed.config import DataConfig
from sealfed.data import agreeing
from sealfed.data.agreeing import Asking
from sealfed.data.cells import Column, Rows
from sealfed.data.examples import Inputs
from sealfed.data.places import listed, loosely
from sealfed.data.schema import Feature, Schema
from sealfed.errors import DataError

log = logging.getLogger(__name__)

MOST_CATEGORIES, MOST_IF_NAMED = 100, 1000

_FEW = 10  # So few values identify nobody.
_GLANCE = 200  # Rows that are enough to tell whether values repeat.
_ID = re.compile(r"(^|[\W_]|[a-z](?=ID|Id))(?i:id|uuid|mrn)s?$|^(?i:id)[\W_]")
_SERIAL = re.compile(r"(?i)(no|nr|num|number|index|row|key|record|unnamed: 0)\.?$")
_REMEDY = "name the column in data.categories or data.ignore"


class _Survey(NamedTuple):
    """Counts over one column's training rows, which add up across sites."""

    position: float
    rows: float
    numbers: float
    truths: float
    words: float
    dressed: float
    fractions: float
    kinds_of_number: float
    kinds_of_word: float
    repeats: float


class Table:
    def __init__(self, table: pd.DataFrame, names: Sequence[str], config: DataConfig) -> None:
        self._columns = {name: Column.of(table, name, config) for name in names}
        self.names = list(names)
        self._categorical = set(config.categories or ())
        self._named = self._categorical | set(config.features or ())

    def agree(self, rows: Rows) -> Asking[dict[str, Any]]:
        """The fields of the schema that describe the inputs."""
        # Sites may keep their columns in any order.
        positions = {name: position for position, name in enumerate(self._columns)}
        names = sorted(self._columns, key=lambda name: (loosely(name), name))
        own = [_survey(self._columns[name], positions[name], rows) for name in names]
        totals = np.rint((yield from agreeing.total(own))).tolist()
        surveys = {name: _Survey(*total) for name, total in zip(names, totals, strict=True)}

        numeric = {name for name in names if self._is_numeric(name, surveys[name])}
        counted = [name for name in names if name not in numeric or _ID.search(name)]
        sketches = [agreeing.sketch(self._columns[name].keys_at(rows[:20_000])) for name in counted]
        kinds = dict(
            zip(counted, map(agreeing.distinct, (yield from agreeing.total(sketches))), strict=True)
        )
        reasons = {
            name: self._objection(name, surveys[name], kinds.get(name, 0), name in numeric)
            for name in names
        }
        unused = {name: reason for name, reason in reasons.items() if reason}

        # Only now do any values leave a site, and never those of an identifier or of free text.
        worded = [name for name in names if name not in numeric and name not in unused]
        values = dict(zip(worded, (yield from self._values(worded, rows)), strict=True))
        used = []
        for name in sorted(names, key=lambda name: surveys[name].position):
            survey = surveys[name]
            if name in values:
                used.append(Feature(name, "category", values[name]))
            elif name not in unused:
                gaps = survey.numbers + survey.truths < survey.rows
                used.append(Feature(name, "boolean" if survey.truths else "number", gaps=gaps))
        if not used:
            raise DataError(
                f"No column is left to learn from. Not used: {listed(unused) or 'none'}. "
                "To learn from text, name its column in data.text."
            )
        return {
            "kind": "table",
            "shape": (sum(len(f.values) or 1 + f.gaps for f in used),),
            "features": [feature.name for feature in used],
            "columns": used,
            "unused": unused,
        }

    def encoded(self, schema: Schema, *, warn: bool = False) -> Inputs:
        """The numbers, a mark for each gap in them, and then one input for each category."""
        plain = [feature for feature in schema.columns if not feature.values]
        worded = [feature for feature in schema.columns if feature.values]
        size = len(next(iter(self._columns.values())).cells)
        numbers, codes = (
            torch.empty(size, len(plain)),
            torch.empty(size, len(worded), dtype=torch.int32),
        )
        for index, feature in enumerate(plain):
            numbers[:, index] = torch.from_numpy(self._columns[feature.name].as_numbers(_REMEDY))
        gaps = [index for index, feature in enumerate(plain) if feature.gaps]
        start, [width] = len(plain) + len(gaps), schema.shape
        for index, feature in enumerate(worded):
            column = self._columns[feature.name]
            found = column.positions(feature.values)
            if warn and (new := column.keys_at(np.flatnonzero(found < 0))):
                log.warning(
                    '"%s" holds %s, which training never saw: taken as missing.',
                    feature.name,
                    listed(new, 3),
                )
            # Missing and unseen values mark a spare input, which is then cut off.
            codes[:, index] = torch.from_numpy(np.where(found < 0, width, start + found))
            start += len(feature.values)
        if width == len(plain):
            return numbers.__getitem__

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            own = numbers[rows]
            marks = own.new_zeros(len(rows), width + 1 - len(plain) - len(gaps))
            batch = torch.cat([own, own[:, gaps].isnan(), marks], 1)
            return batch.scatter_(1, codes[rows].long(), 1)[:, :width]

        return inputs

    def _is_numeric(self, name: str, survey: _Survey) -> bool:
        """If it is mostly numbers, its words are mistakes, and encoding it will name the first."""
        numbers, words = survey.numbers + survey.dressed, survey.words - survey.dressed
        varied = survey.kinds_of_number > max(_FEW, survey.kinds_of_word)
        return name not in self._categorical and (numbers >= words or varied)

    def _objection(self, name: str, survey: _Survey, kinds: float, numeric: bool) -> str | None:
        filled = survey.numbers + survey.truths + survey.words
        if not filled:
            return "empty"
        if name in self._named:
            if not numeric and kinds > 1.2 * MOST_IF_NAMED:
                raise DataError(
                    f'Column "{name}" has over {MOST_IF_NAMED:,} different values, which is too '
                    "many for categories. Group them, or leave the column out."
                )
            return None
        serial = _SERIAL.search(name) and not survey.repeats and filled > 2 * _FEW
        if not survey.fractions and (serial or (_ID.search(name) and kinds > _FEW)):
            return "an identifier"
        if not numeric and kinds > min(MOST_CATEGORIES, max(_FEW, filled / 2)):
            return "too many different values for categories"
        return None

    def _values(self, names: Sequence[str], rows: Rows) -> Asking[list[list[str]]]:
        own = [
            [n, key] for n, name in enumerate(names) for key in self._columns[name].keys_at(rows)
        ]
        values: list[list[str]] = [[] for _ in names]
        for (index, key), _ in (yield from agreeing.union(own)) if names else ():
            values[index].append(key)
        return values


def _survey(column: Column, position: int, rows: Rows) -> _Survey:
    numbers = column.numbers[rows]
    numbers = numbers[~np.isnan(numbers)]
    kinds, words = len(np.unique(numbers[:_GLANCE])), rows[column.words[rows]]
    return _Survey(
        position,
        len(rows),
        len(numbers),
        int(np.count_nonzero(column.truths[rows] >= 0)),
        len(words),
        int(np.count_nonzero(column.dressed[words])),
        bool((numbers != np.rint(numbers)).any()),
        kinds,
        len(np.unique(column.codes[words[:_GLANCE]])) if len(words) else 0,
        len(numbers[:_GLANCE]) - kinds + len(words),
    )
