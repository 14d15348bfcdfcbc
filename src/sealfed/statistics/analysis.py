"""A regression from its checks to its results, as one site takes part in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import listed, loosely
from sealfed.config.settings import Config
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.cells import Indices
from sealfed.data.schema import Schema
from sealfed.statistics import cox, kaplan_meier, size_checks
from sealfed.statistics.columns import Levels
from sealfed.statistics.design import Design, made_alike
from sealfed.statistics.likelihoods import FAMILIES
from sealfed.statistics.newton import Maximum
from sealfed.statistics.terms import Input


@dataclass(frozen=True)
class Analysis:
    config: Config
    schema: Schema
    inputs: Sequence[Input]
    means: Floats  # Over all sites: of each encoded input, and last of the time or the quantity.
    sds: Floats
    centres: Floats  # These two standardise the inputs.
    scales: Floats
    sites: int

    @cached_property
    def design(self) -> Design:
        model, terms = self.config.model, [each for each in self.inputs if not each.is_reference]
        names, places = [each.name for each in terms], [each.place for each in terms]
        return Design(model.name or "", names, places, model.ridge, model.site_effects)

    def unfitted(self) -> dict[str, Any]:
        return {"design": asdict(self.design), "weights": [0.0] * (1 + len(self.design.terms))}

    def run(
        self, x: Floats, y: Floats, left_out: int, levels: Mapping[str, Levels], rows: Indices
    ) -> Summing[dict[str, Any]]:
        """The schema's statistics, which are the same at every site, bit for bit.

        Args:
            x: This site's standardised inputs.
            y: Its outcomes, as `Design.fit` takes them.
            left_out: How many of its rows are incomplete.
            levels: The columns that have any, for all rows of the table.
            rows: The rows of `x` in that table.
        """
        design, family = self.design, self.design.family
        size, lost, total = yield from secure_sums.total([len(y), left_out, y[:, -1].sum()])
        fit: dict[str, Any] = {"rows": round(size), "left_out": round(lost)}
        fit["events"] = round(total) if self.schema.found["outcomes"] else None
        fit["caution"] = self._check(fit["rows"], fit["events"])
        if design.has_intercept:
            yield from self._require_no_site_indicator(x, fit["rows"])
        start = np.zeros(1 + len(design.terms))
        if family != "cox":
            start[0] = FAMILIES[family].link(total / size)
        x = x if design.inputs == [*range(x.shape[1])] else x[:, design.inputs]
        survival = (yield from self._curves(y, levels, rows)) if family == "cox" else None
        found, weights = yield from design.fit(x, y, start)
        if family == "cox":
            own = cox.concordant_pairs(design.linear_predictor(x, weights), *y.T)
            fit |= cox.scores((yield from secure_sums.total(own)))
        estimates, errors = design.in_own_units(
            found,
            self.centres[design.inputs],
            self.scales[design.inputs],
            self.schema.target or (0, 1),
        )
        figures = self._figures(found, fit["rows"])
        errors *= figures.get("residual_sd", self._unit) / self._unit
        numbers = yield from made_alike([*weights, *estimates, *errors, *figures.values()])
        parts = np.split(numbers, np.cumsum([len(weights), len(estimates), len(errors)]))
        weights, estimates, errors, values = (part.tolist() for part in parts)
        return {
            "design": asdict(design),
            "weights": weights,
            "estimates": estimates,
            "std_errors": errors,
            "references": [each.name for each in self.inputs if each.is_reference],
            "fit": fit | dict(zip(figures, values, strict=True)) | {"steps": found.steps},
            "survival": survival,
        }

    @property
    def _unit(self) -> float:
        return self.schema.target[1] if self.schema.target else 1

    def _figures(self, found: Maximum, rows: int) -> dict[str, float]:
        design = self.design
        if design.family != "linear":
            return {"log_likelihood": found.log_likelihood}
        free = rows - design.degrees_of_freedom(found) - design.site_effects * self.sites
        squares = max(-2 * found.log_likelihood, 0)
        if free < 1:
            raise DataError(
                f"There are too few rows, {rows}, to leave any for the residuals. Choose fewer "
                f"columns than {listed(self.schema.features or [], 8)} in data.features."
            )
        return {
            "residual_sd": self._unit * math.sqrt(squares / free),
            "residual_df": free,
            "r2": 1 - squares / (rows - 1),  # The outcome is standardised.
        }

    def _check(self, rows: int, events: int | None) -> str | None:
        """Raise for what cannot be fitted, or not safely. Returns any caution."""
        config, label, ridge = self.config, self.schema.label, self.design.ridge
        if events is None and not self.sds[-1]:
            raise DataError(f'The label "{label}" is the same in every complete row.')
        constant = [each.column for each in self.inputs if not self.sds[each.place]]
        if constant and not (ridge and self.design.terms):
            raise DataError(
                f"All {rows:,} complete rows have the same value of {listed(constant)}, so there "
                "is no effect to estimate. Add that to data.ignore."
            )
        counts = {}
        for each in self._indicators(rows):
            share = self.means[each.place]
            counts[f'the rarer value of "{each.name}"'] = round(rows * min(share, 1 - share))
        count, what = rows, "complete rows"
        if events is not None:
            count, what = events, "events"
            if self.design.family == "logistic" and 2 * events > rows:
                count, what = rows - events, "rows without the event"
            counts[f'the rarer value of "{label}"'] = count
        columns = [each.column for each in self.inputs if not each.is_reference]
        caution = size_checks.for_terms(count, what, columns, ridge)
        size_checks.for_groups(counts, config.data.min_category_rows, config.eval.folds)
        return caution

    def _indicators(self, rows: int) -> list[Input]:
        """The inputs that hold only 0 and 1, as their mean and deviation show."""
        means, variances = self.means, self.sds**2 * (rows - 1) / rows
        fits = (variances > 0) & np.isclose(variances, means * (1 - means), rtol=1e-9, atol=0)
        return [each for each in self.inputs if fits[each.place]]

    def _require_no_site_indicator(self, x: Floats, rows: int) -> Summing[None]:
        """Its row of the Hessian would be one site's sums, and nobody else's."""
        indicators = self._indicators(rows)
        own = []
        for each in indicators:
            is_one = x[:, each.place] * self.scales[each.place] + self.centres[each.place] > 0.5
            own.append([is_one.any(), not is_one.all()])
        holders = yield from secure_sums.counts(own)
        for each, sites in zip(indicators, holders, strict=True):
            if sites.sum() == self.sites and sites.min() == 1:
                raise DataError(
                    f'"{each.name}" tells one site from the others, so its sums would be that '
                    f'site\'s alone. Add "{each.column}" to data.ignore, and set '
                    "model.site_effects = true."
                )

    def _curves(
        self, y: Floats, levels: Mapping[str, Levels], rows: Indices
    ) -> Summing[list[dict[str, Any]]]:
        model, names, groups = self.config.model, ["all"], np.zeros_like(rows)
        if model.curves_by:
            column = next((n for n in levels if loosely(n) == loosely(model.curves_by)), None)
            if column is None:
                raise ConfigError(
                    f'model.curves_by is "{model.curves_by}", which is not an input with levels. '
                    "Name it in data.categories, and in data.features if that is set."
                )
            names = [f"{column}={level}" for level in levels[column].names]
            groups = levels[column].codes[rows]
        grid = sorted({*(model.times or kaplan_meier.default_grid(self.means[-1], self.sds[-1]))})
        return (yield from kaplan_meier.curves(y[:, 0], y[:, 1], groups, names, grid))
