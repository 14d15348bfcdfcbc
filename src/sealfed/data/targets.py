"""The column to predict: classes or a regression target, agreed on from the training rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.base.errors import DataError
from sealfed.base.wording import at, listed
from sealfed.config.settings import DataConfig
from sealfed.data import cells
from sealfed.data.agreement import personal_details, private_stats, scales, secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.scales import Scale
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_checks import SiteChecks
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.cells import Column, Indices, RowMask
from sealfed.data.schema import Schema, Typical

MOST_CLASSES = 10_000
_FEW = 20  # Up to this many distinct integers are classes, whatever their values.
_REMEDY = 'set data.task = "classification"'
_LIST = r"""^\[\s*(["'].*["']\s*,\s*["'].*["'])\s*\]$"""


def merged(labels: pd.Series, config: DataConfig) -> pd.Series:
    """The labels under the names that data.labels gives them, and NaN where there is none."""
    column = Column.of(labels.to_frame(), str(labels.name), config)
    _require_single_label(column)
    renamed = {
        key: name for name, values in (config.labels or {}).items() for key in cells.keys(values)
    }
    is_missing = (column.codes < 0) | column.holds(
        cells.UNKNOWN if column.words.any() else cells.BLANKS
    )
    if renamed:
        names = list(map(renamed.get, column.keys, column.spellings))
        labels = pd.Series(np.array([*names, None], object)[column.codes], labels.index)
        is_missing &= column.positions(list(renamed)) < 0
    if is_missing.any():
        labels = labels.astype(object).mask(is_missing)
    return labels.rename(column.name)


class Targets:
    """The label column, for all the sites in this process."""

    def __init__(self, labels: pd.Series, config: DataConfig) -> None:
        self.column, self._config, self._checks = Column(labels), config, SiteChecks(config)
        self.name = self.column.name
        self.disclosed: set[str] = set()
        self._checked_sites: set[str] = set()
        self._positions: dict[
            tuple[str, ...], Indices
        ] = {}  # All simulated sites ask for the same.

    @property
    def strata(self) -> Indices:
        """For a Dirichlet split: each row's class, or its decile of a regression target."""
        column = self.column
        if not np.isnan(column.numbers).any() and len(column.keys) > _FEW * 5:
            bands = np.quantile(column.numbers, np.arange(1, 10) / 10)
            return np.searchsorted(bands, column.numbers)
        return column.positions(sorted(set(column.keys), key=sort_key))

    def agree(
        self, site: SiteRows, budget: Budget | None, *, tabular: bool
    ) -> Summing[dict[str, Any]]:
        """The fields of the schema that describe the label."""
        is_regression, sites = yield from self.is_regression(site.rows, bool(budget), tabular)
        if not is_regression:
            part = budget and budget.take(0.1 if tabular else 0.5)
            return (yield from self.classes_of(site, part))

        def check(index: int, typical: Typical | None) -> None:
            self._checked_sites.add(site.name)
            self._checks.unit(site.name, self.column, site.rows, typical)

        values = self.column.as_numbers(_REMEDY)
        if self.name in self._config.ranges:
            scale = Scale.of_range(*self._config.ranges[self.name])
        else:
            part = budget and budget.take(0.25)
            [scale] = yield from scales.scales([values], site.rows, sites, part, check)
        target = scale.mean, scale.std
        return {"label": self.name, "classes": 1, "target": target, "typical": scale.typical}

    def classes_of(self, site: SiteRows, budget: Budget | None) -> Summing[dict[str, Any]]:
        """The schema's fields for classification: the labels, and each one's count of rows."""
        if self._config.classes:
            keys = cells.keys(self._config.classes)
            spellings = dict(zip(keys, self._config.classes, strict=True))
            labels = [spellings[key] for key in sorted(spellings, key=sort_key)]
        else:
            labels = yield from self._labels(site, bool(budget))
        classes = self.classes(labels)[site.rows]
        own = np.bincount(classes[classes >= 0], minlength=len(labels))
        if budget:
            counts = yield from private_stats.counts(own, budget)
        else:
            counts = (yield from secure_sums.counts(own)).tolist()
        if not self._config.classes:
            # The only site with some label may have left since, as one does if its labels differ.
            held = np.array(counts)
            if budget:
                held = yield from secure_sums.total(own >= self._config.min_category_rows)
            labels = [label for label, count in zip(labels, held, strict=True) if count > 0.5]
            counts = [count for count, kept in zip(counts, held, strict=True) if kept > 0.5]
        counts = [max(1, count) for count in counts]
        return {"label": self.name, "classes": len(labels), "labels": labels, "counts": counts}

    def check(self, schema: Schema, sites: Mapping[str, tuple[Indices, Indices]]) -> None:
        """Warn of outliers, and check each site that took no part in agreeing on the schema."""
        column, labels = self.column, schema.labels or []
        for name in sorted(sites.keys() - self._checked_sites):
            train, _ = sites[name]
            self._checks.unit(name, column, train, schema.typical)
            if labels and (unknown := np.count_nonzero(self.classes(labels)[train] < 0)):
                known = list(cells.keys(labels))
                self._checks.unknown_labels(name, column, train, int(unknown), known)
        if schema.typical:
            every_row = {name: np.concatenate(parts) for name, parts in sites.items()}
            self._checks.outliers(every_row, column, schema.typical)

    def encoded(self, schema: Schema) -> tuple[torch.Tensor, RowMask]:
        """Each row's target, and whether it has one that the model can give."""
        if schema.target:
            mean, std = schema.target
            values = (self.column.as_numbers(_REMEDY) - mean) / std
            return torch.from_numpy(values).float()[:, None], ~np.isnan(values)
        classes = self.classes(schema.labels or [])
        return torch.from_numpy(classes), classes >= 0

    def classes(self, labels: list[Any]) -> Indices:
        """Each row's index among the labels, or -1."""
        known = tuple(map(str, labels))
        if known not in self._positions:
            self._positions[known] = self.column.positions(list(cells.keys(known)))
        return self._positions[known]

    def is_regression(
        self, rows: Indices, private: bool, tabular: bool
    ) -> Summing[tuple[bool, int]]:
        """Whether the task is regression, and the number of sites."""
        column, config = self.column, self._config
        numbers = column.numbers[rows]
        numbers = numbers[~np.isnan(numbers)]
        if np.isinf(numbers).any():
            column.as_numbers("remove the row")
        own = np.array([len(rows) - len(numbers), len(numbers), np.count_nonzero(numbers % 1)])
        distinct = np.unique(numbers[: 5 * MOST_CLASSES])
        own_sketch = secure_sums.sketch(map(repr, distinct.tolist()))
        if private:
            # Under differential privacy, each site judges by its own rows and says yes or no.
            own, own_sketch = own >= config.min_category_rows, np.zeros(0)
            own[2] |= (
                tabular and len(distinct) > _FEW and _exceeds_class_range(numbers, len(distinct))
            )
        words, count, fractions, mapped, sites, *sketch = (
            yield from secure_sums.counts([*own, bool(config.labels), 1, *own_sketch])
        ).tolist()
        if config.task or config.classes or mapped or count < 10 * words:
            return config.task == "regression", sites
        column.as_numbers(_REMEDY)
        if fractions or private or not tabular:
            return fractions > 0, sites
        if (distinct_count := secure_sums.distinct(np.array(sketch))) <= _FEW:
            return False, sites
        exceeding = yield from secure_sums.total(_exceeds_class_range(numbers, distinct_count))
        return bool(exceeding), sites

    def _labels(self, site: SiteRows, private: bool) -> Summing[list[Any]]:
        """Each label in its most common spelling."""
        column, own = self.column, self._own_labels(site, private)
        self._checked_sites.add(site.name)
        self.disclosed.update(map(str, own.values()))
        # Every site sends None, so its count is the number of sites.
        found = yield from secure_sums.union([*own.values(), None])
        sites = next(count for spelling, count in found if spelling is None)
        found = [each for each in found if each[0] is not None]
        found.sort(key=lambda each: (each[1], -len(str(each[0]))))
        keys = cells.keys([spelling for spelling, _ in found])
        labels, others = dict[str, Any](), Counter(dict.fromkeys(own, -1))
        for key, (spelling, count) in zip(keys, found, strict=True):
            labels[key] = spelling
            others[key] += count
        usual = [key for key in others if 2 * others[key] > sites - 1]
        self._checks.labels(site.name, column, site.rows, own, usual)
        if private:
            self._require_common(site, list(labels.values()))
        # A site that checks its data alone may well have only one class.
        if sites > 1 or len(labels) != 1:
            _require_classes(column.name, len(labels))
        seen: dict[str, str] = {}
        for key in labels:
            if (other := seen.setdefault(key.lower(), key)) != key and not self._config.task:
                raise DataError(
                    f'The label "{column.name}" holds both "{other}" and "{key}". If they are the '
                    f"same, merge them in data.labels, and if not, {_REMEDY}."
                )
        return [labels[key] for key in sorted(labels, key=sort_key)]

    def _own_labels(self, site: SiteRows, private: bool) -> dict[str, Any]:
        """By key, the spellings that this site will send."""
        column, own = self.column, dict[str, Any]()
        min_rows = self._config.min_category_rows if private else 1
        for code, count in Counter(column.codes[site.rows].tolist()).most_common():
            if count >= min_rows:
                own.setdefault(column.keys[code], column.spellings[code])
        _require_classes(column.name, max(2, len(own)))
        if not self._config.task and column.words[site.rows].any():
            is_text = len(own) > max(_FEW, 0.9 * len(site.rows))
            if is_text or len(personal_details.without_contacts(list(own))) < len(own):
                raise DataError(
                    f'Site "{site.name}": the label "{column.name}" looks like free text or '
                    "people's details, and every site would learn each of its values. "
                    f"Check data.label. If these are classes, {_REMEDY}."
                )
        return own

    def _require_common(self, site: SiteRows, labels: list[Any]) -> None:
        """Stop if several rows hold a label that is too rare to publish.

        A single such row is dropped instead, so that no one row decides a model's labels.
        """
        codes, keys = self.column.merged
        found, counts = np.unique(
            codes[site.rows[self.classes(labels)[site.rows] < 0]], return_counts=True
        )
        if rare := keys[found[counts > 1]].tolist():
            raise DataError(
                f'Site "{site.name}": under differential privacy a label must be public, but no '
                f"site has {self._config.min_category_rows} rows of {listed(rare)}. List all the "
                "labels in data.classes."
            )


def _require_single_label(column: Column) -> None:
    if column.all_numeric:
        return
    several = column.matches(_LIST)
    if column.cells.dtype == object:
        several = several | column.cells.map(pd.api.types.is_list_like).to_numpy(bool)
    if several.any():
        first = int(several.argmax())
        raise DataError(
            f'{at(column.cells.index[first])}: the label "{column.name}" holds a list, '
            f"{str(column.cells.iloc[first])[:60]}, but a row can have only one label. Give each "
            "label a column of 0 and 1, and name one of those in data.label."
        )


def _exceeds_class_range(numbers: np.ndarray, distinct_count: float) -> bool:
    """Whether integers are too spread out to be classes, which count from 0 or 1 with few gaps."""
    return bool(
        ((numbers < 0) | (numbers > 1.25 * distinct_count) | (distinct_count == np.inf)).any()
    )


def sort_key(key: str) -> tuple[float, str]:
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
