"""The sites' rows for a cohort table, which they make in the opening round."""

from dataclasses import replace

import numpy as np
import torch

from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data import tables
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Column, Indices
from sealfed.data.examples import InMemory, SiteData
from sealfed.data.schema import Feature, Schema
from sealfed.statistics import cohort
from sealfed.statistics.cohort import Cohort, Row
from sealfed.statistics.columns import Levels, StatisticalData, has_levels
from sealfed.statistics.suppression import SMALLEST_CELL

_MOST_GROUPS = 20


class CohortData(StatisticalData):
    needs_label = False

    def __init__(self, config: Config, own: str | None) -> None:
        super().__init__(config, own)
        self._has_label = config.data.label_column in self.pool.table
        self.terms["a label"] = self._has_label

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        rows = self.pool.sites[name][0]
        if (yield from secure_sums.total(len(rows))) < SMALLEST_CELL - 0.5:
            raise DataError(f"A cohort table needs at least {SMALLEST_CELL} rows.")
        labels, is_quantity = yield from self._labels(name)
        features, unused, sites = yield from self._agree_on_columns(name)
        levels = yield from self._levels(features, rows)
        numeric = [feature for feature in features if not has_levels(feature)]
        columns = [(self._inputs.column(each), self._inputs.numbers(each)) for each in numeric]
        found = yield from self._check_units(name, columns, rows, sites)
        typical = dict(zip((each.name for each in numeric), found, strict=True))
        features = [replace(each, typical=typical.get(each.name)) for each in features]
        schema = Schema(
            **tables.schema_fields(features, unused),
            classes=len(labels) if labels else None,
            labels=labels,
            statistics={
                "levels": [levels[f.name].names if has_levels(f) else None for f in features],
                "label_is_a_quantity": is_quantity,
            },
        )
        table = yield from cohort.table(self._cohort(schema, rows))
        return replace(schema, statistics=schema.found | {"cohort": table}), {}

    def described(self, schema: Schema) -> Schema:
        described = super().described(schema)
        return described if self._has_label else replace(described, label=None)

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        """Nothing is trained, so these only count the rows."""
        self._inputs.check(schema, self.pool.sites)
        return {
            name: SiteData(_blank(len(rows)), _blank(0))
            for name, (rows, _) in self.pool.sites.items()
        }

    def own_table(self, schema: Schema, name: str) -> list[Row]:
        """The table of one site's rows, with nothing suppressed. Nothing is sent."""
        own = self._cohort(schema, self.pool.sites[name][0])
        return secure_sums.alone(cohort.table(own, suppress=False))

    def _labels(self, name: str) -> Summing[tuple[list[object] | None, bool]]:
        """The labels that form the groups, and whether the label is a quantity instead."""
        if not self._has_label:
            return None, False
        site = self.pool.site_rows(name)
        is_quantity, _ = yield from self._targets.is_regression(site.rows, False, True)
        if is_quantity or self._config.model.name in ("linear", "poisson"):
            return None, True
        labels = (yield from self._targets.classes_of(site, None))["labels"]
        if len(labels) > _MOST_GROUPS:
            raise DataError(
                f'The label "{self._targets.name}" has {len(labels)} values, and a cohort table '
                f"has at most {_MOST_GROUPS} groups. Merge them in data.labels, or set data.task "
                '= "regression".'
            )
        if (self._targets.classes(labels)[site.rows] < 0).any():
            raise DataError(
                f'Site "{name}" has values of "{self._targets.name}" that data.classes lacks. '
                "List them all."
            )
        return labels, False

    def _cohort(self, schema: Schema, rows: Indices) -> Cohort:
        label, groups = self._targets.name, Levels([cohort.ALL], np.zeros_like(rows))
        if schema.labels:
            groups = Levels([*map(str, schema.labels)], self._targets.classes(schema.labels)[rows])
        columns = {
            feature.name: self._column(feature, names, rows)
            for feature, names in zip(schema.columns, schema.found["levels"], strict=True)
        }
        if schema.found["label_is_a_quantity"]:
            values = Column(self.pool.table[label]).as_numbers('set data.task = "classification"')
            columns = {label: values[rows], **columns}
        spreads = {
            f.name: f.typical.spread for f in schema.columns if f.typical and f.typical.spread
        }
        return Cohort(columns, label, groups, spreads)

    def _column(self, feature: Feature, names: list[str] | None, rows: Indices) -> Levels | Floats:
        if names:
            return Levels(names, self._level_codes(feature)[rows])
        return self._inputs.numbers(feature)[rows]


def _blank(size: int) -> InMemory:
    zeros = torch.zeros(1, 1).expand(size, 1)
    return InMemory(zeros, zeros)
