"""Standardising each column or image channel, from sums that the sites add up in secret."""

from dataclasses import dataclass

import numpy as np
import torch

from sealfed.arrays import Floats
from sealfed.data import agreeing
from sealfed.data.examples import Batch, Examples
from sealfed.data.schema import Schema
from sealfed.state import Tensors

NEUTRAL = {"mean": torch.zeros(1), "std": torch.ones(1)}

_VALUES_AT_ONCE = 2**21


def agree(examples: Examples, schema: Schema) -> agreeing.Asking[Tensors]:
    """Marks of categories and gaps stay 0 or 1: scaled, a rare one would be huge."""
    scaled, step = schema.scaled, max(1, _VALUES_AT_ONCE // int(np.prod(schema.shape)))
    batches = (examples.batch(rows)[0] for rows in torch.arange(len(examples)).split(step))
    totals = yield from agreeing.total(sum(moments(batch[:, :scaled]) for batch in batches))
    found = {"mean": torch.zeros(schema.shape[0]), "std": torch.ones(schema.shape[0])}
    found["mean"][:scaled], found["std"][:scaled] = mean_and_std(totals)
    return found


def moments(batch: torch.Tensor) -> Floats:
    """For each column or channel the count, the sum and the sum of squares, leaving out NaN."""
    values = batch.double().transpose(0, 1).flatten(1)
    parts = (~values.isnan()).sum(1), values.nansum(1), values.square().nansum(1)
    return torch.stack(parts).numpy()


def mean_and_std(totals: Floats) -> tuple[torch.Tensor, torch.Tensor]:
    mean, square = torch.from_numpy(totals[1:] / totals[0].clip(min=1))
    variance = square - mean**2
    # In a constant column, all that is left of the variance is rounding.
    return mean, torch.where(variance > 1e-14 * square, variance.sqrt(), 1.0)


def standardise(scaling: Tensors, inputs: torch.Tensor) -> torch.Tensor:
    """A missing value becomes the mean."""
    shape = (-1,) + (1,) * (inputs.ndim - 2)
    return ((inputs - scaling["mean"].view(shape)) / scaling["std"].view(shape)).nan_to_num_()


def applied(scaling: Tensors, examples: Examples) -> Examples:
    return _Standardised(scaling, examples) if scaling else examples


@dataclass
class _Standardised(Examples):
    scaling: Tensors
    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: torch.Tensor) -> Batch:
        inputs, targets = self.examples.batch(rows)
        return standardise(self.scaling, inputs), targets

    def trial_rows(self) -> torch.Tensor:
        return self.examples.trial_rows()
