"""What a site's program can ask for, and the one loop that answers such requests."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sealfed.base import arrays
from sealfed.base.arrays import Update

T = TypeVar("T")


@dataclass(frozen=True)
class MeanRequest:
    """A site's part in a weighted mean."""

    values: Update
    weight: float
    origin: Update
    precise: Collection[str]

    def changes(self) -> dict[str, Any]:
        return {
            name: value - self.origin[name] if name in self.origin else value
            for name, value in self.values.items()
        }

    def from_changes(self, mean: Update) -> dict[str, Any]:
        return {
            name: self.origin[name] + change if name in self.origin else change
            for name, change in mean.items()
        }


def share(
    values: Update,
    weight: float = 1.0,
    *,
    origin: Update | None = None,
    precise: Collection[str] = (),
) -> MeanRequest:
    """Ask for a weighted mean over the sites, as in `mean = yield share(values, weight)`.

    Args:
        values: This site's tensors or arrays, by name. Every site must give the same shapes.
        weight: This site's weight, such as its number of examples. It travels protected too.
        origin: Tensors that every site holds alike. Only the change from each is sent, and the
            1% bound on the error applies to that change.
        precise: The names of tensors that need the most precision, such as variances.

    Returns:
        A request to yield from a method. The method is then sent the mean of `values`.

    Raises:
        UpdateError: The weight is not 0 or from 1e-15 to 1e15.
    """
    return MeanRequest(values, arrays.checked_weight(weight), origin or {}, precise)


class Kind(IntEnum):
    """Of a number in an exact sum. Each takes less room than the one before."""

    REAL = 0
    INTEGER = 1  # Of less than 2^53 in size, at every site.
    COUNT = 2  # An integer that is not negative, and whose total is below 2^COUNT_BITS.


COUNT_BITS = 35  # The narrowest lane holds so many, and a sign.


@dataclass(frozen=True)
class SumRequest:
    """A site's part in a small, exact, unweighted sum."""

    numbers: Sequence[float] | NDArray[np.float64]
    optional: bool = False  # The round can stand without it. If it is lost, its total is None.
    kind: Kind | Sequence[Kind] | NDArray[np.integer] = Kind.REAL  # For all numbers, or for each.

    @property
    def kinds(self) -> NDArray[np.uint8]:
        return np.full(len(self.numbers), self.kind, np.uint8)


@dataclass(frozen=True)
class ClearRequest:
    """A site's part in a step that the server takes in clear. Only selective methods have any."""

    step: str
    values: Mapping[str, NDArray[Any]]
    weight: float = 1.0


Request = MeanRequest | SumRequest | ClearRequest


def drive(requests: Generator[Any, Any, T], answer: Callable[[Any], Any]) -> Generator[Any, Any, T]:
    """Send each of `requests` its answer. If `answer` is a generator, what it yields passes on."""
    reply = None
    while True:
        try:
            request = requests.send(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        reply = answer(request)
        if isinstance(reply, Generator):
            reply = yield from reply
