"""Standardising each column or image channel, from sums that the sites add up in secret."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sealfed.data.examples import Batch, Examples
from sealfed.state import Tensors

NEUTRAL = {"mean": torch.zeros(1), "std": torch.ones(1)}


def moments(examples: Examples) -> list[float]:
    """The count, the sums and the sums of squares."""
    totals = []
    for rows in torch.arange(len(examples)).split(1024):
        values = examples.batch(rows)[0].double().transpose(0, 1).flatten(1)
        count = values.new_tensor([values.shape[1]])
        totals.append(torch.cat([count, values.sum(1), values.square().sum(1)]))
    return list(torch.stack(totals).sum(0).tolist())


def from_moments(totals: Sequence[float]) -> Tensors:
    mean, square = (torch.tensor(totals[1:], dtype=torch.float64) / totals[0]).reshape(2, -1)
    variance = square - mean**2
    # In a constant column, all that is left of the variance is rounding.
    spread = torch.where(variance > 1e-14 * square, variance.sqrt(), 1.0)
    return {"mean": mean.float(), "std": spread.float()}


def standardise(scaling: Tensors, inputs: torch.Tensor) -> torch.Tensor:
    shape = (-1,) + (1,) * (inputs.ndim - 2)
    return (inputs - scaling["mean"].view(shape)) / scaling["std"].view(shape)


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
