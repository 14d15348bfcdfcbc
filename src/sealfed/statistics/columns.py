"""A table's columns as statisticians read them: numbers, or levels with their usual spelling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data import cells, hashing, targets
from sealfed.data.agreement import robust_stats, secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_checks import SiteChecks
from sealfed.data.cells import Column, Indices
from sealfed.data.file_data import FileData
from sealfed.data.schema import Feature, Typical
from sealfed.data.tables import TabularInputs

MISSING, RARE = -1, -2  # Codes of rows that hold none of the agreed levels.

_LONGEST_SPELLING = 200


@dataclass(frozen=True)
class Levels:
    """A column of categories, or of yes and no."""

    names: list[str]
    codes: Indices  # For each row.


class StatisticalData(FileData):
    """The sites' rows for an exact study. Every input is a column of the table."""

    _inputs: TabularInputs

    def __init__(self, config: Config, own: str | None) -> None:
        self._config, self._checks = config, SiteChecks(config.data)
        self._codes: dict[tuple[str, ...], Indices] = {}  # All simulated sites ask for the same.
        super().__init__(config, own)

    def digest(self, name: str) -> str:
        used = {*self._candidates, self._config.data.label_column, self._config.data.time}
        rows = np.concatenate(self.pool.sites[name])
        table = self.pool.table[[column for column in self.pool.table if column in used]]
        return xxhash.xxh3_128_hexdigest(hashing.of_plain_rows(table.iloc[rows]).tobytes())

    def _encoder(self, config: Config) -> TabularInputs:
        if not self._candidates:
            raise DataError("The data has no column to study, beside the outcome and the site.")
        return TabularInputs(self.pool.table, self._candidates, config.data)

    def _agree_on_columns(self, name: str) -> Summing[tuple[list[Feature], dict[str, str], int]]:
        used, unused, sites = yield from self._inputs.agree_on_columns(
            self.pool.site_rows(name), None
        )
        used = [replace(f, values=sorted(f.values, key=targets.sort_key), gaps=False) for f in used]
        return used, unused, sites

    def _level_codes(self, feature: Feature) -> Indices:
        key = feature.name, *feature.values
        if key not in self._codes:
            column = self._inputs.column(feature)
            if feature.kind == "boolean":
                numbers = self._inputs.numbers(feature)
                codes = np.select(
                    [numbers == 0, numbers == 1, np.isnan(numbers)], [0, 1, MISSING], RARE
                )
            else:
                is_missing = (column.codes < 0) | column.holds(cells.UNKNOWN)
                codes = column.positions(feature.values)
                codes = np.select([codes >= 0, is_missing], [codes, MISSING], RARE)
            self._codes[key] = codes
        return self._codes[key]

    def _levels(self, features: Sequence[Feature], rows: Indices) -> Summing[dict[str, Levels]]:
        """Each level is named in the spelling that most sites use.

        A site sends one only for a level that it may disclose anyway.
        """
        features = [feature for feature in features if has_levels(feature)]
        if not features:
            return {}
        own = [
            [index, level, spelling]
            for index, feature in enumerate(features)
            for level, spelling in self._spellings(feature, rows).items()
        ]
        names = [list(feature.values) or ["no", "yes"] for feature in features]
        found = yield from secure_sums.union(own)
        for (index, level, spelling), _ in sorted(found, key=lambda each: each[1]):
            names[index][level] = spelling
        return {
            feature.name: Levels(each, self._level_codes(feature))
            for feature, each in zip(features, names, strict=True)
        }

    def _spellings(self, feature: Feature, rows: Indices) -> dict[int, str]:
        column, levels = self._inputs.column(feature), self._level_codes(feature)
        rows = rows[(levels[rows] >= 0) & np.isnan(column.numbers[rows])]
        codes, first, counts = np.unique(column.codes[rows], return_index=True, return_counts=True)
        disclosed = self._inputs.disclosed.get(feature.name, ())
        is_public = feature.kind == "boolean" or feature.name in self._config.data.levels
        return {
            int(levels[rows[first[each]]]): str(column.spellings[codes[each]])[:_LONGEST_SPELLING]
            for each in np.argsort(counts, kind="stable")
            if is_public or column.keys[codes[each]] in disclosed
        }

    def _check_units(
        self, name: str, columns: Sequence[tuple[Column, Floats]], rows: Indices, sites: int
    ) -> Summing[list[Typical | None]]:
        """Stop this site if its numbers look to be in another unit."""
        if not columns:
            return []
        typical, _ = yield from robust_stats.typical([values for _, values in columns], rows, sites)
        for (column, _), each in zip(columns, typical, strict=True):
            self._checks.unit(name, column, rows, each)
        return typical


def has_levels(feature: Feature) -> bool:
    return feature.kind in ("category", "boolean")
