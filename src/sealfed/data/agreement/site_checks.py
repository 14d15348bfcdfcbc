"""Each site compares its own data with the aggregate, since nobody else can inspect it."""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import at, listed, loosely
from sealfed.config.settings import DataConfig
from sealfed.data.agreement import robust_stats
from sealfed.data.cells import Column, Indices
from sealfed.data.schema import Typical

log = logging.getLogger(__name__)

_OTHER_UNIT, _ROUGHLY_OTHER_UNIT = 7, 25  # Ratios of sizes. The second is for noisy statistics.
_OTHER_SPREAD = 4
_APART, _OUTLIER = 6, 40  # Standard deviations.
_NAMED_CELLS = 5
_MIN_VALUES, _MIN_LABELS = 5, 10
_BINARY = [0, 1], [1, 2], [-1, 1], [2, 4]
_MAX_UNKNOWN = 0.2  # Of a site's training rows, whose labels the model lacks.


class SiteChecks:
    def __init__(self, config: DataConfig) -> None:
        self._accepted = set(map(loosely, config.accept_differences))
        self._are_real_sites = not config.split

    def unit(self, site: str, column: Column, rows: Indices, typical: Typical | None) -> None:
        """Stop a site whose numbers look as if they were in another unit."""
        if typical is None or not self._applies(column):
            return
        values = robust_stats.sample(column.numbers, rows)
        size, spread = robust_stats.size_and_spread(values)
        if len(values) >= _MIN_VALUES and spread and _differs(values, spread, typical):
            raise DataError(
                f'Site "{site}": the typical value of "{column.name}" is {size:.3g} here, and '
                f"about {typical.size:.3g} at the other sites. If its unit differs, convert it. "
                + _how_to_accept(column)
            )

    def outliers(self, sites: Mapping[str, Indices], column: Column, typical: Typical) -> None:
        """Warn of cells that are far from all others, such as 9999 for a missing value."""
        if loosely(column.name) in self._accepted:
            return
        spread = max(typical.spread or typical.size, typical.size / 100)
        is_outlier = np.abs(column.numbers) > typical.size + _OUTLIER * spread
        if not is_outlier.any():
            return
        # Each site's first cell comes before any site's second.
        found = sorted(
            (rank, site, row)
            for site, rows in sites.items()
            for rank, row in enumerate(np.sort(rows[is_outlier[rows]])[:_NAMED_CELLS].tolist())
        )
        cells = [
            f'{column.numbers[row]:g} at site "{site}" ({at(column.cells.index[row])})'
            for _, site, row in found[:_NAMED_CELLS]
        ]
        log.warning(
            '%d cell(s) of "%s" are far from its typical value of %.3g: %s. '
            "If they stand for a missing value, list it in data.missing.",
            *(np.count_nonzero(is_outlier), column.name, typical.size, "; ".join(cells)),
        )

    def labels(
        self,
        site: str,
        column: Column,
        rows: Indices,
        own: Collection[str],
        others: Collection[str],
    ) -> None:
        """Stop a site whose labels look like another coding of most other sites' labels."""
        if self._applies(column) and len(rows) >= _MIN_LABELS and _recoded({*own}, {*others}):
            raise _other_labels(site, column, own, others)

    def unknown_labels(
        self, site: str, column: Column, rows: Indices, unknown: int, known: Collection[str]
    ) -> None:
        """For a site that joins late, or labels that the config lists. A few rows are left out."""
        own = column.keys_at(rows)
        is_accepted = loosely(column.name) in self._accepted
        if unknown > max(1, _MAX_UNKNOWN * len(rows)) and not is_accepted:
            raise _other_labels(site, column, own, known)
        self.labels(site, column, rows, own, known)

    def _applies(self, column: Column) -> bool:
        return self._are_real_sites and loosely(column.name) not in self._accepted


def _differs(values: Floats, spread: float, typical: Typical) -> bool:
    """Whether a site's values are too far from the typical ones to be in the same unit."""
    # The site's true median lies between these quantiles, however few its values are.
    margin = min(0.5, 2 / len(values) ** 0.5)
    skipped, magnitudes = int((0.5 - margin) * len(values)), np.sort(np.abs(values))
    low, high = magnitudes[skipped], magnitudes[-1 - skipped]
    size, usual_spread = typical.size, typical.spread
    if usual_spread is None:
        return bool(low > _ROUGHLY_OTHER_UNIT * size or _ROUGHLY_OTHER_UNIT * high < size)
    larger = low > _OTHER_UNIT * size and spread > _OTHER_SPREAD * usual_spread
    smaller = _OTHER_UNIT * high < size and _OTHER_SPREAD * spread < usual_spread
    # Fahrenheit beside Celsius, or inches beside centimetres.
    gap = max(low - size, size - high)
    apart = gap > max(_APART * spread, _APART * usual_spread, 0.3 * min(size, high))
    return bool(larger or smaller or (usual_spread and typical.agreed and apart))


def _recoded(own: set[str], others: set[str]) -> bool:
    """Whether two sets of labels look like the same classes under different codes."""
    if not (own - others and others - own):
        return False
    own_numbers, other_numbers = _as_numbers(own), _as_numbers(others)
    if (own_numbers is None) != (other_numbers is None):
        return own.isdisjoint(others)
    if len(own) != len(others) or len(own) < 2:
        return False
    if own_numbers is None or other_numbers is None:
        return own.isdisjoint(others)
    # Counted from 1 and not from 0, or as -1 and 1. The classes 2 and 3 beside 0 and 1 are real.
    shifts = set(np.subtract(own_numbers, other_numbers).tolist())
    return shifts in ({1}, {-1}) or (own_numbers in _BINARY and other_numbers in _BINARY)


def _as_numbers(labels: set[str]) -> list[float] | None:
    try:
        return sorted(map(float, labels))
    except ValueError:
        return None


def _other_labels(
    site: str, column: Column, own: Collection[str], others: Collection[str]
) -> DataError:
    return DataError(
        f'Site "{site}": the label "{column.name}" is {listed(sorted(own))} here, and '
        f"{listed(sorted(others))} in the study. If they mean the same, map this site's in "
        "data.labels. " + _how_to_accept(column)
    )


def _how_to_accept(column: Column) -> str:
    return f'If the difference is real, add "{column.name}" to data.accept_differences.'
