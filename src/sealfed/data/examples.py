"""A site's examples, as training reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError
from sealfed.data import batches
from sealfed.protection.encoding.lanes import MOST_SITES

Batch = tuple[Any, Any]  # Inputs and targets: each a tensor, or a tuple or a dict of them.
Inputs = Callable[[torch.Tensor], torch.Tensor]  # From row indices to a batch.
InputSchema = tuple[dict[str, Any], Tensors]  # The schema's fields for inputs, and their scaling.


class Examples(ABC):
    """A data set that is read in batches of (inputs, targets)."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: torch.Tensor) -> Batch:
        """The inputs and targets at these positions."""

    def trial_rows(self) -> torch.Tensor:
        """A few rows on which to try a model before training."""
        return torch.arange(min(2, len(self)))

    def targets(self) -> torch.Tensor:
        return torch.cat([self.batch(rows)[1] for rows in torch.arange(len(self)).split(1024)])

    def has_classes(self) -> bool:
        """Whether each target is one class number. Other targets may be too large to gather."""
        targets = self.batch(torch.arange(min(1, len(self))))[1]
        is_vector = isinstance(targets, torch.Tensor) and targets.ndim == 1
        return is_vector and not targets.is_floating_point()

    def prefetched(
        self, row_batches: Iterator[torch.Tensor]
    ) -> Iterator[tuple["Examples", torch.Tensor]]:
        """For each batch, some examples that hold it, and its rows among them."""
        return ((self, rows) for rows in row_batches)

    def subset(self, rows: torch.Tensor) -> "Examples":
        """The examples at these positions."""
        return _Subset(self, rows)


@dataclass
class _Subset(Examples):
    whole: Examples
    rows: torch.Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: torch.Tensor) -> Batch:
        return self.whole.batch(self.rows[rows])


@dataclass
class InMemory(Examples):
    inputs: Any
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: torch.Tensor) -> Batch:
        return batches.mapped(lambda part: part[rows], self.inputs), self.labels[rows]

    def trial_rows(self) -> torch.Tensor:
        """Those of the extreme labels, which a model or a loss is the likeliest not to fit."""
        if not self.labels.numel():
            return super().trial_rows()
        sums = self.labels.reshape(len(self), -1).sum(1)
        return torch.stack([sums.argmin(), sums.argmax()])

    def targets(self) -> torch.Tensor:
        return self.labels


@dataclass
class FromDataset(Examples):
    """Reads each example only when a batch needs it."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: torch.Tensor) -> Batch:
        batch = self.collate([self.dataset[row] for row in rows.tolist()])
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(f"a batch is a {type(batch).__name__}, and not (inputs, targets).")
        return batch[0], batches.mapped(widened, batch[1])

    def targets(self) -> torch.Tensor:
        return torch.cat([self.batch(rows)[1] for rows in torch.arange(len(self)).split(16)])

    def subset(self, rows: torch.Tensor) -> "FromDataset":
        return replace(self, dataset=Subset(self.dataset, rows.tolist()))


@dataclass
class RowsOf:
    """Arrays whose first axis is the examples, as a data set of (input, target) pairs."""

    arrays: Batch

    def __len__(self) -> int:
        return len(self.arrays[1])

    def __getitem__(self, row: int) -> Any:
        def copied(array: Any) -> Any:
            return array[row] if isinstance(array, torch.Tensor) else np.array(array[row])

        return batches.mapped(copied, self.arrays)


@dataclass
class TableSubset(Examples):
    """One site's rows of a table that all the sites in a process share."""

    inputs: Inputs
    labels: torch.Tensor
    rows: torch.Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: torch.Tensor) -> Batch:
        chosen = self.rows[rows]
        return self.inputs(chosen), self.labels[chosen]

    def trial_rows(self) -> torch.Tensor:
        return InMemory(self.rows, self.targets()).trial_rows()

    def targets(self) -> torch.Tensor:
        return self.labels[self.rows]

    def subset(self, rows: torch.Tensor) -> Examples:
        return replace(self, rows=self.rows[rows])


@dataclass(frozen=True)
class SiteData:
    train: Examples
    test: Examples
    groups: torch.Tensor | None = None  # With data.group, a random number for each row's group.
    validation: Examples | None = None
    pooled: Examples | None = None  # All sites' training rows, for a method that pools them.


def pooled(parts: Sequence[Any]) -> Examples:
    """Several sites' examples as one data set, which only a simulation can have."""
    if all(isinstance(part, TableSubset) for part in parts):
        rows = torch.cat([part.rows for part in parts])
        return TableSubset(parts[0].inputs, parts[0].labels, rows)
    if all(isinstance(p, InMemory) and isinstance(p.inputs, torch.Tensor) for p in parts):
        return InMemory(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))
    lazy = list(map(_as_dataset, parts))
    return FromDataset(ConcatDataset(part.dataset for part in lazy), lazy[0].collate)


def _as_dataset(part: Any) -> FromDataset:
    if isinstance(part, _Subset):
        return _as_dataset(part.whole).subset(part.rows)
    return FromDataset(RowsOf((part.inputs, part.labels))) if isinstance(part, InMemory) else part


def check_sites(sites: Collection[str], min_sites: int) -> None:
    if len(sites) < min_sites:
        raise ConfigError(f"There are {len(sites)} site(s), and min_sites is {min_sites}.")
    if len(sites) > MOST_SITES:
        raise DataError(
            f"There are {len(sites):,} sites, and the limit is {MOST_SITES:,}. "
            "Keep the largest ones with data.sites."
        )
    for name in sites:
        if not isinstance(name, str) or not name:
            raise DataError(f"A site's name must be text, not {name!r}.")


def widened(targets: Any) -> Any:
    """torch's losses take class numbers as int64 only."""
    is_whole = isinstance(targets, torch.Tensor) and not targets.is_floating_point()
    return targets.long() if is_whole else targets
