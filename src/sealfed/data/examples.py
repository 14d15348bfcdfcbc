"""A site's examples, as training reads them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from sealfed.base import arrays
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.schema import Schema
from sealfed.protection.encoding.lanes import MOST_SITES

Batch = tuple[torch.Tensor, torch.Tensor]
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
    inputs: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: torch.Tensor) -> Batch:
        return self.inputs[rows], self.labels[rows]

    def trial_rows(self) -> torch.Tensor:
        """The extreme labels, which are the ones that a model can lack an output for."""
        if self.labels.ndim != 1 or self.labels.dtype != torch.int64:
            return super().trial_rows()
        return torch.stack([self.labels.argmin(), self.labels.argmax()])

    def targets(self) -> torch.Tensor:
        return self.labels


@dataclass
class FromDataset(Examples):
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: torch.Tensor) -> Batch:
        inputs, targets = default_collate([self.dataset[row] for row in rows.tolist()])
        return inputs, _widened(targets)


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
    if all(isinstance(part, InMemory) for part in parts):
        return InMemory(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))
    return FromDataset(ConcatDataset(map(_as_dataset, parts)))


def _as_dataset(part: Any) -> Any:
    if isinstance(part, _Subset):
        return Subset(_as_dataset(part.whole), part.rows.tolist())
    return TensorDataset(part.inputs, part.labels) if isinstance(part, InMemory) else part.dataset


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


class PythonData:
    """Each site is (train, test). Each of those is (inputs, targets) or a Dataset of such pairs."""

    def __init__(self, sites: Mapping[str, Any], count_classes: bool) -> None:
        self._sites, self.schema = _from_python(sites, count_classes)
        self.names, self.left_out = list(self._sites), Counter[str]()
        self.terms: dict[str, Any] = {}

    def size(self, name: str) -> int:
        return len(self._sites[name].train)

    def digest(self, name: str) -> str:
        """A Dataset may augment its inputs at random, so its targets stand for its rows."""
        content = xxhash.xxh3_128()
        for part in filter(len, (self._sites[name].train, self._sites[name].test)):
            for tensor in [part.targets(), *([part.inputs] if isinstance(part, InMemory) else [])]:
                content.update(arrays.to_numpy(tensor.contiguous()).data)
        return content.hexdigest()

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        yield from ()
        if budget and self.schema.classes and self._rows_of_last_class < 2:
            raise DataError(
                f"Only one example has the highest class, {self.schema.classes - 1}, so under "
                "differential privacy the model's size would show that it is there. Pass a model "
                "that fixes its own number of outputs."
            )
        return self.schema, {}

    @cached_property
    def _rows_of_last_class(self) -> int:
        parts = (part for site in self._sites.values() for part in (site.train, site.test))
        last = (self.schema.classes or 0) - 1
        return sum(int((part.targets() == last).sum()) for part in parts if len(part))

    def disclosed(self) -> dict[str, list[str]]:
        return {}

    def described(self, schema: Schema) -> Schema:
        return schema

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        return self._sites


def _from_python(
    sites: Mapping[str, Any], count_classes: bool
) -> tuple[dict[str, SiteData], Schema]:
    found = {}
    for name, pair in sites.items():
        try:
            train, test = pair
            found[name] = SiteData(_examples(train), _examples(test))
        except (KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise DataError(
                f'Site "{name}" must be (train, test), each a pair (inputs, targets) or a Dataset '
                f"of such pairs; test may be None. Reading it gave: {error}"
            ) from error
        if not len(found[name].train):
            raise DataError(f'Site "{name}" has no training examples.')
    if not found:
        raise DataError("sites is empty.")
    parts = [part for site in found.values() for part in (site.train, site.test) if len(part)]
    inputs, targets = parts[0].batch(torch.arange(1))
    classes = None
    if count_classes and targets.ndim == 1 and not targets.is_floating_point():
        classes = 1 + max(int(part.targets().max()) for part in parts)
    return found, Schema(tuple(inputs.shape[1:]), classes)


def _examples(source: Any) -> Examples:
    if source is None:
        return InMemory(torch.empty(0), torch.empty(0))
    if type(source) is TensorDataset:
        source = source.tensors
    pair = isinstance(source, tuple | list) and all(hasattr(part, "shape") for part in source)
    if pair and source:
        inputs, targets = map(torch.as_tensor, source)
        if len(inputs) != len(targets):
            raise ValueError(f"{len(inputs)} inputs, but {len(targets)} targets.")
        return InMemory(inputs, _widened(targets))
    examples = FromDataset(source)
    if len(examples):
        if not isinstance(source[0], tuple | list):
            raise TypeError(f"the first example is a {type(source[0]).__name__}, not a pair.")
        examples.batch(examples.trial_rows())
    return examples


def _widened(targets: torch.Tensor) -> torch.Tensor:
    """torch's losses take class numbers as int64 only."""
    return targets if targets.is_floating_point() else targets.long()
