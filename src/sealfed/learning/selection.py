"""The best model so far by validation loss, and the first one, from which each fold starts.

They are kept in a site's state beside the current model, so they are checkpointed and relayed
with it. A method is shown the state without them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sealfed.base.arrays import Tensors

_PREFIX, _FIRST = "sealfed.best/", "sealfed.first/"
_RECORD = _PREFIX + "/record"
_FEWEST_BATCHES, _STANDARD_ERRORS = 5, 2


class Candidate(NamedTuple):
    """A model, and how it did on the validation rows."""

    tensors: Tensors
    loss: float
    rows: int
    round: int


def current(state: Tensors) -> Tensors:
    """The state without the best model and the first."""
    return {name: t for name, t in state.items() if not name.startswith((_PREFIX, _FIRST))}


def with_first(state: Tensors, model: Tensors) -> Tensors:
    """The state with this as its first model."""
    return state | {_FIRST + name: tensor for name, tensor in model.items()}


def first(state: Tensors) -> Tensors:
    """The first model that `with_first` left in the state."""
    return {name.removeprefix(_FIRST): t for name, t in state.items() if name.startswith(_FIRST)}


def best(state: Tensors) -> Candidate | None:
    """The best model that `stored` left in the state."""
    if _RECORD not in state:
        return None
    loss, rows, number = state[_RECORD].tolist()
    names = (name for name in state if name.startswith(_PREFIX) and name != _RECORD)
    tensors = {name.removeprefix(_PREFIX): state[name] for name in names}
    return Candidate(tensors, loss, round(rows), round(number))


def stored(state: Tensors, candidate: Candidate | None) -> Tensors:
    """The state with this as its best model."""
    if candidate is None:
        return state
    record = torch.tensor(candidate[1:], dtype=torch.float64)
    return state | {_PREFIX + name: t for name, t in candidate.tensors.items()} | {_RECORD: record}


def better(old: Candidate | None, new: Candidate | None) -> Candidate | None:
    """Losses on other rows, as when a site is absent, cannot be compared, so the newer wins."""
    if new is None or not new.rows or not math.isfinite(new.loss):
        return old
    return old if old and old.rows == new.rows and old.loss < new.loss else new


def choose(losses: Mapping[str, Sequence[float]]) -> str:
    """The model that a site keeps: the first, unless another is clearly better.

    A site has few validation rows, and the model of least loss on them is often just the luckiest.

    Args:
        losses: By model, its loss on each of the same batches of validation rows.
    """
    (usual, reference), *_ = losses.items()
    best = min(losses, key=lambda name: sum(losses[name]))
    if not math.isfinite(sum(reference)):
        return best
    gains = np.subtract(reference, losses[best])
    if len(gains) < _FEWEST_BATCHES:
        return usual
    std_error = gains.std(ddof=1) / math.sqrt(len(gains))
    return best if gains.mean() > _STANDARD_ERRORS * std_error else usual
