"""What each kind of model is told of a study, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sealfed.base.arrays import Tensors
from sealfed.config.settings import Config
from sealfed.learning.training import Scores, Trainer


@dataclass(frozen=True)
class SiteIdentity:
    """Who a deployed site is. All the rows that it reads are its own."""

    name: str
    everyone: list[str]


@dataclass(frozen=True)
class Setup:
    config: Config
    trainer: Trainer
    ranks: dict[str, int] = field(default_factory=dict)  # Of each site's adapter.
    budgets: dict[str, int] = field(default_factory=dict)  # Of columns that each site hides.
    public_evaluation: Callable[[Tensors], Scores] | None = None  # Scores a model on public data.
