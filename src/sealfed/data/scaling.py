"""Standardises each column or image channel, and soft-clips a table's extreme values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from sealfed.base.arrays import Floats, Tensors
from sealfed.data.examples import Batch, Examples, InMemory

NEUTRAL = {"mean": torch.zeros(1), "std": torch.ones(1)}

# Values within _KNEE standard deviations are unchanged. Larger ones approach _LIMIT.
_KNEE, _LIMIT = 4.0, 10.0
_SMALL = 2**18  # Values.


def for_table(means: Sequence[float], stds: Sequence[float], width: int) -> Tensors:
    """One-hot inputs and missing-value indicators stay 0 or 1: scaled, a rare one would be huge."""
    if not means:
        return {}
    found = {"mean": torch.zeros(width), "std": torch.ones(width)}
    found["mean"][: len(means)], found["std"][: len(stds)] = torch.tensor([means, stds])
    return found | {"tails": torch.tensor([_KNEE, _LIMIT])}


def mean_and_std(totals: Floats) -> Floats:
    """A row of means and one of deviations, from rows of counts, sums and sums of squares."""
    mean, square = totals[1:] / totals[0].clip(min=1)
    variance = square - mean**2
    # In a constant column, all that is left of the variance is rounding.
    return np.stack([mean, np.sqrt(np.where(variance > 1e-14 * square, variance, 1.0))])


def standardise(scaling: Tensors, inputs: torch.Tensor) -> torch.Tensor:
    """A missing value becomes the mean."""
    shape = (-1,) + (1,) * (inputs.ndim - 2)
    scores = ((inputs - scaling["mean"].view(shape)) / scaling["std"].view(shape)).nan_to_num_()
    if "tails" not in scaling:
        return scores
    knee, limit = scaling["tails"].tolist()
    inner = scores.clamp(-knee, knee)
    excess = scores.sub_(inner)
    return inner.addcdiv_(excess, excess.abs().div_(limit - knee).add_(1))


def applied(scaling: Tensors, examples: Examples) -> Examples:
    """A small table is standardised all at once, which costs less than doing so for each batch."""
    if not scaling:
        return examples
    scaled, size = _Standardised(scaling, examples), len(examples)
    if "tails" in scaling and 0 < size * len(scaling["mean"]) <= _SMALL:
        return InMemory(*scaled.batch(torch.arange(size)))
    return scaled


@dataclass
class _Standardised(Examples):
    scaling: Tensors
    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: torch.Tensor) -> Batch:
        inputs, targets = self.examples.batch(rows)
        return standardise(self.scaling, inputs), targets

    def prefetched(
        self, row_batches: Iterator[torch.Tensor]
    ) -> Iterator[tuple[Examples, torch.Tensor]]:
        """A table's batches are so small that it pays to encode many at once."""
        if "tails" not in self.scaling:
            yield from super().prefetched(row_batches)
            return
        for first in row_batches:
            more = _SMALL // (len(first) * len(self.scaling["mean"]))
            chunk = [first, *islice(row_batches, more)]
            block = InMemory(*self.batch(torch.cat(chunk)))
            for rows in torch.arange(len(block)).split(list(map(len, chunk))):
                yield block, rows

    def trial_rows(self) -> torch.Tensor:
        return self.examples.trial_rows()
