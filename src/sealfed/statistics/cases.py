"""The sites' complete rows for a regression, which they fit in the opening round.

Every sum behind the published results so has the same members. After the columns are chosen, each
is also over the same rows, since a sum over all rows less one over the complete rows could be a
single person's.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import DataError
from sealfed.base.wording import at, listed, loosely
from sealfed.config.settings import Config
from sealfed.data import cells, tables
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Column, Indices, RowMask
from sealfed.data.examples import SiteData, TableSubset
from sealfed.data.file_data import UNSEEN_LABEL
from sealfed.data.schema import Feature, Schema
from sealfed.statistics import analysis, summaries, terms
from sealfed.statistics.columns import MISSING, RARE, StatisticalData, has_levels

log = logging.getLogger(__name__)

INCOMPLETE, _RARE = "a missing value", "a level that is rare at every site"
_LARGE_LOSS = 0.2  # Of the rows, above which the columns that cause it are named.


class CompleteCases(StatisticalData):
    def __init__(self, config: Config, own: str | None, min_rows: int) -> None:
        data, self._family = config.data, config.model.name or ""
        # A column with a reference level has levels, even if they are numbers.
        factors = [n for n in config.model.reference if loosely(n) != loosely(data.label_column)]
        ignored = [*(data.ignore or ()), *filter(None, [data.time])]
        categories = [*(data.categories or ()), *factors] or None
        super().__init__(config.updated("data", categories=categories, ignore=ignored), own)
        self._is_binary = self._family in ("logistic", "cox")
        self._has_quantity = self._family != "logistic"
        self._quantity = Column.of(self.pool.table, data.time or self._targets.name, data)
        self._lost: dict[str, dict[str, RowMask]] = {}
        self._min_rows, self._has_warned = min_rows, False

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        quantity = self._quantities()
        features, unused, sites = yield from self._agree_on_columns(name)
        rows = self._complete(features, name)
        self._warn_of_losses(features)
        fields, outcomes = yield from self._outcomes(name, rows, sites)
        if outcomes:
            rows = rows[self._targets.classes(outcomes)[rows] >= 0]
        features = yield from self._without_empty_levels(features, rows)
        levels = yield from self._levels(features, rows)

        numeric = [feature for feature in features if not feature.values]
        columns = [(self._inputs.column(each), self._inputs.numbers(each)) for each in numeric]
        columns += [(self._quantity, quantity)] if self._has_quantity else []
        typical = yield from self._check_units(name, columns, rows, sites)
        measured = dict(zip((each.name for each in numeric), typical, strict=False))
        features = [replace(each, typical=measured.get(each.name)) for each in features]
        schema = Schema(**tables.schema_fields(features, unused), **fields)

        inputs = self._encoded(features, rows)
        _, means, sds = yield from summaries.moments([*inputs.T, quantity[rows]])
        if self._family in ("linear", "poisson"):
            target = (means[-1], sds[-1] or 1.0) if self._family == "linear" else (0.0, 1.0)
            schema = replace(schema, target=target, typical=typical[-1])
        schema = replace(schema, statistics={"outcomes": outcomes, "time": self._config.data.time})
        # One-hot inputs stay 0 or 1.
        is_number = np.arange(inputs.shape[1]) < len(numeric)
        centres = np.where(is_number, means[:-1], 0)
        scales = np.where(is_number & (sds[:-1] > 0), sds[:-1], 1)
        inputs -= centres
        inputs /= scales
        names = {column: each.names for column, each in levels.items()}
        chosen = terms.of(features, names, self._config.model.reference, strict=sites > 1)
        study = analysis.Analysis(self._config, schema, chosen, means, sds, centres, scales, sites)
        # A site that checks its data alone gets a model of zeros, since its own rows may fit none.
        found = study.unfitted()
        if sites > 1:
            lost = len(self.pool.sites[name][0]) - len(rows)
            found = yield from study.run(inputs, self._outputs(schema)[rows], lost, levels, rows)
        scaling = {"mean": torch.from_numpy(centres), "std": torch.from_numpy(scales)}
        return replace(schema, statistics=schema.found | found), scaling

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        outputs, kept = self._outputs(schema), np.ones(len(self.pool.table), bool)
        lost = self._losses(schema.columns) | {UNSEEN_LABEL: np.isnan(outputs).any(1)}
        for reason, rows in lost.items():
            self.left_out[reason] = int(np.count_nonzero(rows & kept))
            kept &= ~rows
        self._warn_of_losses(schema.columns)
        self._inputs.check(schema, self.pool.sites)
        self._targets.check(schema, self.pool.sites)
        targets = torch.from_numpy(np.nan_to_num(outputs))
        if self._family == "logistic":
            targets = targets[:, 0].long()

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(self._encoded(schema.columns, rows.numpy()))

        sites, subset = {}, partial(TableSubset, inputs, targets)
        for name, parts in self.pool.sites.items():
            train, test = (subset(torch.from_numpy(rows[kept[rows]])) for rows in parts)
            sites[name] = SiteData(train, test, self.pool.group_numbers(train.rows))
        return sites

    def _quantities(self) -> Floats:
        """The times, or the label of a linear or Poisson model. A logistic one has only zeros."""
        if not self._has_quantity:
            return np.zeros(len(self.pool.table))
        values = self._quantity.as_numbers("choose another model")
        if self._family != "linear" and (is_negative := values < 0).any():
            first, what = int(is_negative.argmax()), "time" if self._is_binary else "count"
            raise DataError(
                f'{at(self.pool.table.index[first])}: "{self._quantity.name}" is '
                f"{values[first]:g}, but a {what} cannot be negative. Correct the cell, or list "
                "the value under data.missing."
            )
        return values

    def _outputs(self, schema: Schema) -> Floats:
        """A column of outcomes, after one of times for Cox. NaN where a label is unknown."""
        if schema.target:
            return ((self._quantities() - schema.target[0]) / schema.target[1])[:, None]
        classes = self._targets.classes(schema.found["outcomes"])
        events = np.where(classes < 0, np.nan, classes)
        return np.column_stack([self._quantities(), events] if self._has_quantity else [events])

    def _outcomes(
        self, name: str, rows: Indices, sites: int
    ) -> Summing[tuple[dict[str, Any], list[Any] | None]]:
        """The schema's fields for the label, and any two labels, with the event second."""
        label = self._targets.name
        if not self._is_binary:
            return {"label": label, "classes": 1}, None
        # No label leaves a site that has too many.
        self._require_two(len(np.unique(self._targets.column.merged[0][rows])))
        site = replace(self.pool.site_rows(name), rows=rows)
        fields = yield from self._targets.classes_of(site, None)
        self._require_two(len(fields["labels"]))
        reference = terms.reference(self._config.model.reference, label)
        if terms.place(reference, list(cells.keys(fields["labels"])), label, strict=sites > 1):
            fields |= {key: fields[key][::-1] for key in ("labels", "counts")}
        if self._family == "cox":
            return {"label": label, "classes": None}, fields["labels"]
        return fields | {"classes": 2}, fields["labels"]

    def _require_two(self, labels: int) -> None:
        if labels > 2:
            raise DataError(
                f'The label "{self._targets.name}" has {labels:,} values, and {self._family} needs '
                "two. Merge them in data.labels, as in { no = 0, yes = [1, 2] }."
            )

    def _complete(self, features: Sequence[Feature], name: str) -> Indices:
        rows = np.sort(self.pool.sites[name][0])  # In order, they are read much faster.
        kept = rows[~np.any([lost[rows] for lost in self._losses(features).values()], 0)]
        if len(kept) < self._min_rows:
            few = f"{len(kept)} complete row(s), and its policy's min_rows is {self._min_rows}"
            raise DataError(
                f'Site "{name}" has {few if len(kept) else "no complete row"}. Most often missing: '
                f"{self._most_missing(features, rows)}. Choose other columns in data.features."
            )
        return np.asarray(kept)

    def _losses(self, features: Sequence[Feature]) -> dict[str, RowMask]:
        """The rows to leave out, by reason. All simulated sites ask for the same."""
        key = repr([(feature.name, feature.values) for feature in features])
        if key not in self._lost:
            missing, rare = np.isnan(self._quantities()), np.zeros(len(self.pool.table), bool)
            for feature in features:
                missing |= self._is_missing(feature)
                if has_levels(feature):
                    rare |= self._level_codes(feature) == RARE
            self._lost[key] = {INCOMPLETE: missing, _RARE: rare}
        return self._lost[key]

    def _is_missing(self, feature: Feature) -> RowMask:
        if has_levels(feature):
            return np.asarray(self._level_codes(feature) == MISSING)
        return np.isnan(self._inputs.numbers(feature))

    def _most_missing(self, features: Sequence[Feature], rows: Indices) -> str:
        shares = {feature.name: self._is_missing(feature)[rows].mean() for feature in features}
        shares[self._quantity.name] = np.isnan(self._quantities())[rows].mean()
        worst = sorted(filter(shares.get, shares), key=lambda name: -shares[name])[:4]
        return ", ".join(f'"{name}" ({shares[name]:.0%})' for name in worst) or "none"

    def _warn_of_losses(self, features: Sequence[Feature]) -> None:
        """Once, and before the fit, since the loss may be why it fails."""
        if self._has_warned:
            return
        self._has_warned, size = True, len(self.pool.table)
        incomplete, rare = self._losses(features).values()
        if incomplete.sum() > _LARGE_LOSS * size:
            log.warning(
                "%d of %d rows lack a value and are left out. Most often missing: %s.",
                *(incomplete.sum(), size, self._most_missing(features, np.arange(size))),
            )
        if (rare := rare & ~incomplete).any():
            columns = [f for f in features if has_levels(f) and RARE in self._level_codes(f)[rare]]
            log.warning(
                "%d row(s) are left out, since their value of %s is too rare to leave a site. "
                "To keep them, list all the column's values in data.levels.",
                *(rare.sum(), listed([feature.name for feature in columns])),
            )

    def _without_empty_levels(
        self, features: Sequence[Feature], rows: Indices
    ) -> Summing[list[Feature]]:
        own = [
            count
            for feature in features
            if feature.values
            for count in np.bincount(self._level_codes(feature)[rows], None, len(feature.values))
        ]
        counts = iter((yield from secure_sums.counts(own)))
        return [replace(f, values=[v for v in f.values if next(counts) > 0.5]) for f in features]

    def _encoded(self, features: Sequence[Feature], rows: Indices) -> Floats:
        """As `TabularInputs.encoded`, in double precision, for complete rows."""
        encoded = np.empty((sum(len(feature.values) or 1 for feature in features), len(rows)))
        columns = iter(encoded)
        for feature in (each for each in features if not each.values):
            next(columns)[:] = self._inputs.numbers(feature)[rows]
        for feature in (each for each in features if each.values):
            codes = self._level_codes(feature)[rows]
            for level in range(len(feature.values)):
                next(columns)[:] = codes == level
        return encoded.T
