"""The best model so far by validation loss, kept in a site's state beside the current one.

So it is checkpointed and relayed with the rest. A method is shown the state without it.
"""

import math
from typing import NamedTuple

import torch

from sealfed.base.arrays import Tensors

_PREFIX = "sealfed.best/"
_RECORD = _PREFIX + "/record"


class Candidate(NamedTuple):
    """A model, and how it did on the validation rows."""

    tensors: Tensors
    loss: float
    rows: int
    round: int


def current(state: Tensors) -> Tensors:
    """The state without the best model."""
    return {name: tensor for name, tensor in state.items() if not name.startswith(_PREFIX)}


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


def choose(candidates: dict[str, Candidate]) -> str:
    """The name of the model that a site keeps. They are given in the order of preference."""
    return min(candidates, key=lambda name: candidates[name].loss)
