"""The column to predict: classes or a quantity, agreed on from the sites' training rows."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.config import DataConfig
from sealfed.data import agreeing, cells, scaling
from sealfed.data.agreeing import Asking
from sealfed.data.cells import Column, Mask, Rows
from sealfed.data.schema import Schema
from sealfed.errors import DataError

MOST_CLASSES = 10_000

_FEW = 20  # So few whole numbers are classes, whatever their values.
_REMEDY = 'set data.task = "classification"'


def merged(labels: pd.Series, config: DataConfig) -> pd.Series:
    """The labels under the names that data.labels gives them, and NaN where there is none."""
    column = Column.of(labels.to_frame(), str(labels.name), config)
    renamed = {
        key: name
        for name, values in (config.labels or {}).items()
        for key in cells.keys(pd.Series(values, dtype=object))
    }
    gone = (column.codes < 0) | column.holds(cells.UNKNOWN if column.words.any() else cells.BLANKS)
    if renamed:
        names = list(map(renamed.get, column.keys, column.spellings))
        labels = pd.Series(np.array([*names, None], object)[column.codes], labels.index)
        gone &= column.positions(list(renamed)) < 0
    return (
        labels.astype(object).mask(gone).rename(column.name)
        if gone.any()
        else labels.rename(column.name)
    )


class Targets:
    def __init__(self, labels: pd.Series, config: DataConfig) -> None:
        self._column, self._config = Column(labels), config
        self.name = self._column.name
        self._positions: dict[tuple[str, ...], Rows] = {}  # All simulated sites ask for the same.

    @property
    def strata(self) -> Rows:
        """For an uneven split: the classes, or ten bands of a quantity."""
        column = self._column
        if not np.isnan(column.numbers).any() and len(column.keys) > _FEW * 5:
            bands = np.quantile(column.numbers, np.arange(1, 10) / 10)
            return np.searchsorted(bands, column.numbers)
        return column.positions(sorted(set(column.keys), key=_order))

    def agree(self, rows: Rows, *, tabular: bool) -> Asking[dict[str, Any]]:
        """The fields of the schema that describe the label."""
        column, name = self._column, self._column.name
        numbers = column.numbers[rows]
        numbers = numbers[~np.isnan(numbers)]
        if np.isinf(numbers).any():
            column.as_numbers("remove the row")
        own = [len(rows) - len(numbers), len(numbers), bool((numbers % 1).any())]
        sketch = agreeing.sketch(column.keys_at(rows[: 5 * MOST_CLASSES]))
        words, count, fractions, *marks = yield from agreeing.total([*own, *sketch])
        task, kinds = self._config.task, agreeing.distinct(np.array(marks))
        if task is None and not self._config.labels and count >= 10 * words:
            column.as_numbers(_REMEDY)
            task = "regression" if fractions else None
            if tabular and not fractions and kinds > _FEW:
                # Classes are numbered from 0 or 1 with few gaps. Ages and prices are not.
                beyond = (numbers < 0) | (numbers > 1.25 * kinds) | (kinds == np.inf)
                task = "regression" if (yield from agreeing.total(beyond.any())) else None
        if task == "regression":
            values = torch.from_numpy(column.as_numbers(_REMEDY)[rows, None])
            mean, std = scaling.mean_and_std((yield from agreeing.total(scaling.moments(values))))
            return {"label": name, "classes": 1, "target": (float(mean), float(std))}
        return (yield from self.classes_of(rows))

    def classes_of(self, rows: Rows) -> Asking[dict[str, Any]]:
        labels = yield from self._spellings(rows)
        own_counts = np.bincount(self.classes(labels)[rows], minlength=len(labels))
        counts = np.rint((yield from agreeing.total(own_counts))).astype(int).tolist()
        return {
            "label": self._column.name,
            "classes": len(labels),
            "labels": labels,
            "counts": counts,
        }

    def encoded(self, schema: Schema) -> tuple[torch.Tensor, Mask]:
        """Each row's target, and whether it has one that the model can give."""
        if schema.target:
            mean, std = schema.target
            values = (self._column.as_numbers(_REMEDY) - mean) / std
            return torch.from_numpy(values).float()[:, None], ~np.isnan(values)
        classes = self.classes(schema.labels or [])
        return torch.from_numpy(classes), classes >= 0

    def classes(self, labels: list[Any]) -> Rows:
        known = tuple(map(str, labels))
        if known not in self._positions:
            self._positions[known] = self._column.positions(list(cells.keys(pd.Series(known))))
        return self._positions[known]

    def _spellings(self, rows: Rows) -> Asking[list[Any]]:
        """Each label in its most common spelling."""
        column, own = self._column, dict[str, Any]()
        for code, _ in Counter(column.codes[rows].tolist()).most_common():
            own.setdefault(column.keys[code], column.spellings[code])
        _require_classes(column.name, max(2, len(own)))
        found = yield from agreeing.union(own.values())
        found.sort(key=lambda each: (each[1], -len(str(each[0]))))
        spellings = [spelling for spelling, _ in found]
        labels = dict(zip(cells.keys(pd.Series(spellings, dtype=object)), spellings, strict=True))
        # A site that checks its data alone may well have only one class.
        if found[-1][1] > 1 or len(labels) > 1:
            _require_classes(column.name, len(labels))
        seen: dict[str, str] = {}
        for key in labels:
            if (other := seen.setdefault(key.lower(), key)) != key and not self._config.task:
                raise DataError(
                    f'The label "{column.name}" holds both "{other}" and "{key}". If they are the '
                    f"same, merge them in data.labels, and if not, {_REMEDY}."
                )
        return [labels[key] for key in sorted(labels, key=_order)]


def _order(key: str) -> tuple[float, str]:
    """Numbers sort as numbers."""
    try:
        return float(key), ""
    except ValueError:
        return np.inf, key


def _require_classes(name: str, count: int) -> None:
    if not 2 <= count <= MOST_CLASSES:
        raise DataError(
            f'The label "{name}" has {count:,} different value(s) in the training rows, and a '
            f"classifier needs from 2 to {MOST_CLASSES:,}."
        )
