"""Sites whose examples are tensors or data sets, from `sites=` or from data.loader."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from sealfed.base import arrays
from sealfed.base.arrays import Tensors
from sealfed.base.errors import DataError, explain
from sealfed.data import batches
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.examples import Examples, FromDataset, InMemory, RowsOf, SiteData, widened
from sealfed.data.generators import seeded
from sealfed.data.schema import Schema

_DIGESTED_ROWS = 32  # Of a data set, which may be too large to read whole.


class PythonData:
    """Each site is (train, test). Each of those is (inputs, targets) or a Dataset of such pairs."""

    def __init__(self, sites: Mapping[str, Any], count_classes: bool) -> None:
        self._sites = {name: _site(name, pair) for name, pair in sites.items()}
        if not self._sites:
            raise DataError("sites is empty.")
        self.names, self.left_out = list(self._sites), Counter[str]()
        self.terms: dict[str, Any] = {}
        inputs, _ = self._sites[self.names[0]].train.batch(torch.arange(1))
        self._shape = tuple(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else ()
        self._counts_classes = count_classes and self._sites[self.names[0]].train.has_classes()

    def size(self, name: str) -> int:
        return len(self._sites[name].train)

    def digest(self, name: str) -> str:
        content = xxhash.xxh3_128()
        for part in filter(len, (self._sites[name].train, self._sites[name].test)):
            if isinstance(part, InMemory):
                add_to_digest(content, [part.labels, part.inputs])
            else:
                content.update(_sampled_digest(part))
        return content.hexdigest()

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        """The number of classes, if the model needs it. A site may lack the highest ones."""
        if not self._counts_classes:
            return Schema((), None), {}
        highest = max(self._rows_by_class)
        if budget and self._rows_by_class[highest] < 2:
            raise DataError(
                f"Only one example has the highest class, {highest}, so under "
                "differential privacy the model's size would show that it is there. Pass a model "
                "that fixes its own number of outputs."
            )
        found = yield from secure_sums.union([highest])
        return Schema((), 1 + max(number for number, _ in found)), {}

    @cached_property
    def _rows_by_class(self) -> Counter[int]:
        parts = (part for site in self._sites.values() for part in (site.train, site.test))
        return Counter(torch.cat([part.targets() for part in parts if len(part)]).tolist())

    def disclosed(self) -> dict[str, list[str]]:
        if not self._counts_classes:
            return {}
        return {"the highest class": [str(max(self._rows_by_class))]}

    def described(self, schema: Schema) -> Schema:
        """Examples may differ in length, so the sites compare their models' shapes instead."""
        return replace(schema, shape=self._shape)

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        return self._sites


def is_array_pair(source: Any) -> bool:
    """Whether it is (inputs, targets), with all the examples on each array's first axis."""
    if not (isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[1], "shape")):
        return False
    return all(hasattr(part, "shape") for part in batches.leaves(source[0]))


def examples_of(source: Any) -> Examples:
    """From None, (inputs, targets) or a data set. It reads no more than two examples."""
    if source is None:
        return InMemory(torch.empty(0), torch.empty(0))
    if isinstance(source, Examples):
        return source
    if isinstance(source, DataLoader | IterableDataset):
        raise TypeError(f"a {type(source).__name__} has no rows by number. Give a Dataset.")
    if type(source) is TensorDataset and not hasattr(source, "collate_fn"):
        source = source.tensors
    if is_array_pair(source):
        parts = list(batches.leaves(source))
        if odd := [len(part) for part in parts if len(part) != len(source[1])]:
            raise ValueError(f"{odd[0]} inputs, but {len(source[1])} targets.")
        if any(isinstance(part, np.memmap) for part in parts):
            return FromDataset(RowsOf((source[0], source[1])))
        inputs, targets = batches.mapped(_tensor, source)
        return InMemory(inputs, widened(targets))
    examples = FromDataset(source, _collate_fn(source))
    if len(examples):
        examples.batch(examples.trial_rows())
    return examples


def add_to_digest(content: xxhash.xxh3_128, batch: Any) -> None:
    for part in batches.leaves(batch):
        if isinstance(part, torch.Tensor):
            content.update(arrays.to_numpy(part.to_dense().contiguous()).data)
        elif isinstance(part, str | bytes | int | float):
            content.update(repr(part).encode())


def _site(name: str, pair: Any) -> SiteData:
    try:
        train, test = pair
        site = SiteData(examples_of(train), examples_of(test))
    except Exception as error:  # A data set runs the user's own code.
        raise DataError(
            f'Site "{name}" must be (train, test), each a pair (inputs, targets) or a Dataset '
            f"of such pairs; test may be None. Reading it gave: {explain(error)}"
        ) from error
    if not len(site.train):
        raise DataError(f'Site "{name}" has no training examples.')
    return site


def _tensor(array: Any) -> torch.Tensor:
    return torch.as_tensor(array.to_numpy(copy=True) if hasattr(array, "to_numpy") else array)


def _collate_fn(dataset: Any) -> Any:
    """random_split hides a data set's own inside a Subset."""
    if own := getattr(dataset, "collate_fn", None):
        return own
    return _collate_fn(dataset.dataset) if isinstance(dataset, Subset) else default_collate


def _sampled_digest(examples: Examples) -> bytes:
    """Of the length and some targets, unless augmentation changes those whatever the seed."""
    rows = torch.arange(0, len(examples), 1 + len(examples) // _DIGESTED_ROWS)

    def digests() -> Iterator[bytes]:
        for seed in (0, 1):
            content = xxhash.xxh3_128()
            with seeded(seed):
                for row in rows.split(1):
                    add_to_digest(content, examples.batch(row)[1])
            yield content.digest()

    first, second = digests()
    return b"%d" % len(examples) + (first if first == second else b"")
