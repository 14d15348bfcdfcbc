"""A batch may be a tensor, or tuples, lists and dicts of them. These functions reach each one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """The same structure, with the function applied to everything that is not a container."""
    if isinstance(batch, dict):
        return {key: mapped(function, part) for key, part in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(mapped(function, part) for part in batch)
    # Containers such as PackedSequence and BatchEncoding move themselves to a device.
    if isinstance(batch, tuple) and hasattr(batch, "_make") and not hasattr(batch, "to"):
        return batch._make(mapped(function, part) for part in batch)
    return function(batch)


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(part)
    else:
        yield batch


def placed(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """On the model's device, with any floats in its type."""

    def move(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and part.is_floating_point():
            return part.to(device, dtype)
        return part.to(device) if hasattr(part, "to") else part

    return mapped(move, batch)
