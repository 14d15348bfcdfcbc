"""Finds new rows whose numbers lie far from those that a model was trained on."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from sealfed.base.wording import at
from sealfed.config.settings import DataConfig
from sealfed.data.cells import Column, RowMask
from sealfed.data.schema import Schema

log = logging.getLogger(__name__)

# Standard deviations. A model holds no minimum or maximum, since each is one person's value.
FAR = 6
_FAR_IN_A_LONG_TAIL = 15

Scaling = Mapping[str, Sequence[float]] | None


def moments(schema: Schema, scaling: Scaling) -> dict[str, tuple[float, float]]:
    """The training mean and deviation of each column that is not a category."""
    if not scaling:
        return {}
    names = [feature.name for feature in schema.columns if not feature.values]
    return {name: (scaling["mean"][i], scaling["std"][i]) for i, name in enumerate(names)}


def rows(table: pd.DataFrame, schema: Schema, scaling: Scaling, config: DataConfig) -> RowMask:
    """Whether each row has such a number or date. A warning names each column that has one."""
    found, known = np.zeros(len(table), bool), moments(schema, scaling)
    for feature in schema.columns:
        if feature.name not in known:
            continue
        column, (mean, std) = Column.of(table, feature.name, config), known[feature.name]
        values = column.days if feature.kind == "date" else column.numbers
        # Incomes and counts, whose deviation is about their mean, have a long upper tail.
        above = _FAR_IN_A_LONG_TAIL if mean / 3 < std < 4 * mean else FAR
        is_far = (values < mean - FAR * std) | (values > mean + above * std)
        if 0 < mean < 1 and np.isclose(std**2, mean * (1 - mean), rtol=0.1):
            is_far &= (values != 0) & (values != 1)  # The rare value of a 0/1 column is in range.
        if is_far.any():
            first = int(is_far.argmax())
            log.warning(
                '%s: "%s" is %s, over %d standard deviations from its training mean (%d row(s) '
                "in all). Predictions there are unreliable. Check the unit and data.missing.",
                *(at(table.index[first]), feature.name, column.cells.iloc[first], FAR),
                np.count_nonzero(is_far),
            )
        found |= is_far
    return found
