"""What each kind of model is told of a study, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sealfed.config import Config
from sealfed.state import Tensors
from sealfed.training import Scores, Trainer


@dataclass(frozen=True)
class Seat:
    """Who a deployed site is. All the rows that it reads are its own."""

    name: str
    everyone: list[str]


@dataclass(frozen=True)
class Setup:
    config: Config
    trainer: Trainer
    ranks: dict[str, int] = field(default_factory=dict)  # Of each site's adapter.
    budgets: dict[str, int] = field(default_factory=dict)  # Of columns that each site hides.
    exam: Callable[[Tensors], Scores] | None = None  # Scores a model on public data.
