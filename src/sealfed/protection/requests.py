"""What a method asks for, and what a protection must do about it."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from sealfed.base import arrays
from sealfed.base.arrays import Update
from sealfed.base.timing import Timer
from sealfed.protection.sums import Sum

T = TypeVar("T")

Exchange = Generator[bytes, bytes, T]
"""Yields uploads and is sent the total of each."""

Adders = Mapping[str, Callable[[str], Sum]]
"""The server's side of a protection: for each scheme that it accepts, a new sum for a topic."""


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
    """Ask for the weighted mean of `values` over the sites: `mean = yield share(values, weight)`.

    Where every site holds the same `origin` for a tensor, only the change from it travels, and the
    1% bound applies to that change. Tensors named in `precise` get the widest digits.
    """
    return MeanRequest(values, arrays.checked_weight(weight), origin or {}, precise)


@dataclass(frozen=True)
class SumRequest:
    """A site's part in a small, exact, unweighted sum."""

    numbers: Sequence[float]


@dataclass(frozen=True)
class ClearRequest:
    """A site's part in a step that the server takes in clear. Only selective methods have any."""

    step: str
    values: Mapping[str, NDArray[Any]]
    weight: float = 1.0


@dataclass
class RoundContext:
    """A site's line to the server during one round."""

    topic: str  # The id of the message being answered, which ties an upload to its round and step.
    digits: dict[str, int] = field(default_factory=dict)  # The width that each sum starts from.
    timer: Timer = field(default_factory=Timer)
    sites: int = 0  # In the last total.


class Protection(Protocol):
    """A site's side of a protection. It sees named arrays, and never a model."""

    def mean(self, share: MeanRequest, line: RoundContext) -> Exchange[dict[str, Any]]: ...

    def tally(self, numbers: Sequence[float], line: RoundContext) -> Exchange[list[float]]: ...
