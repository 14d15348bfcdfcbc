"""Tabular inputs: how the sites agree to use each column, and its encoding as a tensor."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import listed, loosely
from sealfed.config.settings import DataConfig
from sealfed.data import cells, scaling
from sealfed.data.agreement import categories, personal_details, scales, secure_sums, survey
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.scales import Scale
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_checks import SiteChecks
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.agreement.survey import ColumnSurvey
from sealfed.data.cells import Column, Indices
from sealfed.data.examples import Inputs, InputSchema
from sealfed.data.schema import Feature, Schema, Typical

log = logging.getLogger(__name__)

_REMEDY = "name the column in data.categories or data.ignore"


def schema_fields(used: Sequence[Feature], unused: Mapping[str, str]) -> dict[str, Any]:
    """The fields of the schema that describe a table's inputs."""
    return {
        "kind": "table",
        "shape": (sum(len(feature.values) or 1 + feature.gaps for feature in used),),
        "features": [feature.name for feature in used],
        "columns": used,
        "unused": unused,
    }


class TabularInputs:
    """A table's feature columns, for all the sites in this process."""

    kind = "table"  # Sites compare this, and checkpoints store it.

    def __init__(self, table: pd.DataFrame, names: Sequence[str], config: DataConfig) -> None:
        self._columns = {name: Column.of(table, name, config) for name in names}
        self.names, self._config, self._checks = list(names), config, SiteChecks(config)
        self._categorical = {*(config.categories or ()), *config.levels}
        self._named = {*self._categorical, *(config.features or ()), *config.ranges}
        self.disclosed: dict[str, set[str]] = defaultdict(set)
        self._checked_sites: set[str] = set()

    def agree(self, site: SiteRows, budget: Budget | None) -> Summing[InputSchema]:
        """The fields of the schema that describe the inputs, and their scaling."""
        features, unused, sites = yield from self._survey(site, budget)
        numeric = [feature for feature in features if feature.kind != "category"]
        (used, unused), scales = yield from secure_sums.together(
            self._with_categories(features, unused, site, sites, budget),
            self._scales(numeric, site, sites, budget),
            budget,
        )
        used = [replace(f, typical=scales[f.name].typical) if f.name in scales else f for f in used]
        fields = schema_fields(used, unused)
        means, stds = [scales[f.name].mean for f in numeric], [scales[f.name].std for f in numeric]
        return fields, scaling.for_table(means, stds, fields["shape"][0])

    def agree_on_columns(
        self, site: SiteRows, budget: Budget | None
    ) -> Summing[tuple[list[Feature], dict[str, str], int]]:
        """The columns to use, the reason for each of the others, and the number of sites."""
        features, unused, sites = yield from self._survey(site, budget)
        used, unused = yield from self._with_categories(features, unused, site, sites, budget)
        return used, unused, sites

    def column(self, feature: Feature) -> Column:
        return self._columns[feature.name]

    def numbers(self, feature: Feature) -> Floats:
        column = self.column(feature)
        return column.days if feature.kind == "date" else column.as_numbers(_REMEDY)

    def check(self, schema: Schema, sites: Mapping[str, tuple[Indices, Indices]]) -> None:
        """Warn of outliers, and check each site that took no part in agreeing on the schema."""
        every_row = {name: np.concatenate(parts) for name, parts in sites.items()}
        for feature in schema.columns:
            if feature.typical and feature.kind == "number":
                column = self._columns[feature.name]
                for name in sorted(sites.keys() - self._checked_sites):
                    self._checks.unit(name, column, sites[name][0], feature.typical)
                self._checks.outliers(every_row, column, feature.typical)

    def encoded(self, schema: Schema, *, warn: bool = False) -> Inputs:
        """Each row as its numbers, then missing-value indicators, then one-hot categories."""
        numeric = [feature for feature in schema.columns if not feature.values]
        categorical = [feature for feature in schema.columns if feature.values]
        size = len(next(iter(self._columns.values())).cells)
        numbers = torch.empty(size, len(numeric))
        codes = torch.empty(size, len(categorical), dtype=torch.int32)
        for index, feature in enumerate(numeric):
            numbers[:, index] = torch.from_numpy(self.numbers(feature))
        gaps = [index for index, feature in enumerate(numeric) if feature.gaps]
        start, [width] = len(numeric) + len(gaps), schema.shape
        for index, feature in enumerate(categorical):
            column = self._columns[feature.name]
            found = column.positions(feature.values)
            unseen = column.keys_at(np.flatnonzero(found < 0)) if warn else []
            if new := [value for value in unseen if value not in cells.UNKNOWN]:
                log.warning(
                    '"%s" holds %s, which training never saw: taken as missing.',
                    feature.name,
                    listed(new, 3),
                )
            # Missing and unseen values set a spare last input, which is then dropped.
            codes[:, index] = torch.from_numpy(np.where(found < 0, width, start + found))
            start += len(feature.values)
        if width == len(numeric):
            return numbers.__getitem__

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            own = numbers[rows]
            one_hot = own.new_zeros(len(rows), width + 1 - len(numeric) - len(gaps))
            batch = torch.cat([own, own[:, gaps].isnan(), one_hot], 1)
            return batch.scatter_(1, codes[rows].long(), 1)[:, :width]

        return inputs

    @cached_property
    def _screened(self) -> dict[str, tuple[Column, personal_details.PersonalDataScreen, int]]:
        return {
            name: (column, personal_details.PersonalDataScreen(column), position)
            for position, (name, column) in enumerate(self._columns.items())
        }

    def _survey(
        self, site: SiteRows, budget: Budget | None
    ) -> Summing[tuple[list[Feature], dict[str, str], int]]:
        """As `agree_on_columns`, but no column has its categories yet."""
        self._checked_sites.add(site.name)
        names = sorted(self._columns, key=_by_name)
        min_rows = self._config.min_category_rows if budget else None
        found, sites = yield from survey.take(
            [self._screened[n] for n in names], site.rows, min_rows
        )
        surveys = dict(zip(names, found, strict=True))
        unused = {
            name: why for name in names if (why := self._exclusion_reason(name, surveys[name]))
        }
        order = sorted(names, key=lambda name: surveys[name].counts.position)
        return [self._feature(n, surveys[n]) for n in order if n not in unused], unused, sites

    def _with_categories(
        self,
        features: Sequence[Feature],
        unused: dict[str, str],
        site: SiteRows,
        sites: int,
        budget: Budget | None,
    ) -> Summing[tuple[list[Feature], dict[str, str]]]:
        """The features that are left once each has its categories, and all unused columns."""
        names = sorted((f.name for f in features if f.kind == "category"), key=_by_name)
        if budget and len(names) < len(features) and set(names) - self._config.levels.keys():
            budget = budget.take(0.4)
        values, reasons = yield from self._categories(names, site, sites, budget)
        unused = unused | reasons
        used = [replace(f, values=values.get(f.name, [])) for f in features if f.name not in unused]
        if not used:
            reasons_shown = "; ".join(f'"{name}": {why}' for name, why in [*unused.items()][:12])
            raise DataError(
                f"No column is left to learn from. Not used: {reasons_shown}. "
                "To learn from text, name its column in data.text."
            )
        return used, unused

    def _exclusion_reason(self, name: str, found: ColumnSurvey) -> str | None:
        if name in self._config.levels or name in self._config.ranges:
            return None
        if found.is_empty:
            return "empty"
        if name in self._named:
            return None
        # The mean of a nearly empty column would give away its few values.
        counts, min_rows = found.counts, self._config.min_category_rows
        if not counts.words and 0 < counts.numbers < min(min_rows, counts.missing):
            return "too few values"
        return found.exclusion or (personal_details.IDENTIFIER if found.mixes_codes else None)

    def _feature(self, name: str, found: ColumnSurvey) -> Feature:
        if name in self._categorical:
            return Feature(name, "category")
        gaps = bool(found.counts.missing)
        if found.exclusion == personal_details.DATE:
            return Feature(name, "date", gaps=found.counts.missing > found.counts.words)
        if not found.is_numeric and name not in self._config.ranges:
            return Feature(name, "category")
        return Feature(name, "boolean" if found.counts.booleans else "number", gaps=gaps)

    def _categories(
        self, names: Sequence[str], site: SiteRows, sites: int, budget: Budget | None
    ) -> Summing[tuple[dict[str, list[str]], dict[str, str]]]:
        """Each column's values, and the reason for each column that has none."""
        levels, min_rows = self._config.levels, self._config.min_category_rows
        values = {name: sorted({*cells.keys(levels[name])}) for name in names if name in levels}
        if not (columns := {name: self._columns[name] for name in names if name not in levels}):
            return values, {}
        own = categories.candidates(columns, site, min_rows, self._named, budget)
        offers, unused = yield from categories.offers(own, min_rows, self._named, sites)
        if not offers:
            return values, unused

        # Only now do any values leave a site.
        offered: dict[str, list[str]] = {name: [] for name in offers}
        order = list(offers)
        for name in order:
            self.disclosed[name].update(offers[name])
        items = [[index, value] for index, name in enumerate(order) for value in offers[name]]
        for (index, value), _ in (yield from secure_sums.union(items)):
            offered[order[index]].append(value)
        for name, found in offered.items():
            if not found:
                unused[name] = categories.RARE
            elif len(found) > categories.limit(name in self._named):
                unused[name] = categories.TOO_MANY
            else:
                values[name] = found
        return values, unused

    def _scales(
        self, features: Sequence[Feature], site: SiteRows, sites: int, budget: Budget | None
    ) -> Summing[dict[str, Scale]]:
        ranges = self._config.ranges
        given = {f.name: Scale.of_range(*ranges[f.name]) for f in features if f.name in ranges}
        rest = [feature for feature in features if feature.name not in given]

        def check(index: int, typical: Typical | None) -> None:
            if rest[index].kind == "number":
                self._checks.unit(site.name, self._columns[rest[index].name], site.rows, typical)

        columns = list(map(self.numbers, rest))
        found = yield from scales.scales(columns, site.rows, sites, budget, check)
        return given | {feature.name: scale for feature, scale in zip(rest, found, strict=True)}


def _by_name(name: str) -> tuple[str, str]:
    """Sites may keep their columns in any order, and spell them in their own ways."""
    return loosely(name), name
