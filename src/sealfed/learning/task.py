"""A kind of task, such as a supervised model or a language model. model.name chooses it.

A server imports every task to check its config, so torch, pandas and transformers are imported
only inside functions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from sealfed.base import seeds
from sealfed.base.errors import ConfigError
from sealfed.config.loading import merged

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from sealfed.base.arrays import Tensors
    from sealfed.config.settings import Config
    from sealfed.data.agreement.budget import Budget
    from sealfed.data.agreement.secure_sums import Summing
    from sealfed.data.examples import SiteData
    from sealfed.data.schema import Schema
    from sealfed.learning.training import Scores, Trainer
    from sealfed.output.run_folder import RunFolder


class LocalData(Protocol):
    """The rows of the sites in this process."""

    names: list[str]
    left_out: Counter[str]
    terms: dict[str, Any]  # What other sites' data must have in common with it.

    def size(self, name: str) -> int:
        """A site's number of training rows."""

    def digest(self, name: str) -> str:
        """Changes with a site's rows and their order. It must never leave the site."""

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        """One site's part in finding what all sites' models take and give, and the scaling."""

    def disclosed(self) -> dict[str, list[str]]:
        """By column, the values that have left these sites in the opening round."""

    def described(self, schema: Schema) -> Schema:
        """The agreed schema, plus how this process reads its files."""

    def examples(self, schema: Schema) -> dict[str, SiteData]:
        """Each site's training and test examples, encoded as agreed."""


@dataclass(frozen=True)
class SiteIdentity:
    """Who a deployed site is. All the rows that it reads are its own."""

    name: str
    everyone: list[str]
    min_rows: int = 1  # Its policy's, for a task that drops rows once the columns are agreed.


@dataclass(frozen=True, kw_only=True)
class TaskInputs:
    """What a study is given besides its config."""

    model: Any = None  # These four are arguments of `sealfed.run`.
    sites: Mapping[str, Any] | None = None
    loss: Any = None
    metrics: Any = None
    identity: SiteIdentity | None = None  # None in a simulation.

    @property
    def own_name(self) -> str | None:
        return self.identity.name if self.identity else None


@dataclass(frozen=True)
class Setup:
    """A task's model, ready to train."""

    config: Config  # With any defaults that depend on the data filled in.
    trainer: Trainer
    ranks: dict[str, int] = field(default_factory=dict)  # Of each site's adapter.
    budgets: dict[str, int] = field(default_factory=dict)  # Of columns that each site encrypts.
    public_evaluation: Callable[[Tensors], Scores] | None = None  # Scores a model on public data.


class PreparedTask(NamedTuple):
    config: Config
    local_data: LocalData
    build: Callable[[Config, Schema], Setup]  # Called once the sites have agreed on a schema.


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: dict[str, Any]  # The contents of model.json.
    schema: Schema
    replacement: Any  # The `model=` of `sealfed.predict`, if any.
    loss: Any = None  # These two are arguments of `sealfed.evaluate`.
    metrics: Any = None


class Task(ABC):
    """A subclass gives `models`, `prepare` and `predict`. The other defaults suit tables."""

    models: tuple[str, ...] = ()  # Its built-in values of model.name.
    trains: Literal["model", "adapter"] = "model"
    defaults: ClassVar[Mapping[str, Any]] = {}  # Settings whose defaults differ for this task.
    fixed: ClassVar[dict[str, Any]] = {}  # Top-level settings that it sets, whatever the config.
    method: str | None = None  # Its only method.name, if it has one of its own.
    has_model = True
    is_exact = False  # Whether it publishes exact statistics, which need one set of sites.
    tables: tuple[str, ...] = ()  # The files that `publish` writes in a run's folder.
    takes_own_code = False  # Whether it uses a loader, a loss, metrics and model.options.
    reads_text = False  # Whether every cell of a table is read as text.
    is_large = False  # Whether one run fills the memory and every core.
    scores_base = False  # Whether the model is scored before the first round too.
    # The tools lie above this package, so a task names its parts of them by module.
    estimator = "sealfed.tools.plan.estimator"  # Defines ESTIMATOR, for `plan`.
    attacks: str | None = None  # Defines `findings`. Without it, `audit` gives only an inventory.
    exporter: str | None = "sealfed.tools.export.onnx_file"  # Defines `write`, for `export`.

    def accepts(self, name: str) -> bool:
        """Whether this model.name is of this kind of task."""
        return name in self.models

    def variant(self, method: str | None, tune: str | None) -> Task:
        """The task for this method.name and model.tune, if they call for another."""
        return self

    def resolved(self, config: Config) -> Task:
        """The task that runs this config, if only the model's own files can tell."""
        return self

    def trains_alone(self, schema: Schema) -> bool:
        """The default of eval.alone, which costs each site one more training of the model."""
        return False

    def check(self, config: Config) -> None:
        """Raise ValueError if the settings cannot work for this kind of task."""
        if config.method.traits.trains == "regression":
            raise ValueError(
                f'method.name is "{config.method.name}", so model.name must be logistic, linear, '
                "poisson or cox."
            )
        if config.data.time:
            raise ValueError(
                'data.time makes this a survival study, so model.name must be "cox". To leave '
                "the column out, name it in data.ignore."
            )

    def publish(
        self, schema: Schema, local_data: LocalData, folder: RunFolder | None
    ) -> dict[str, Any]:
        """Write any `tables` of a finished run, and return what its summary gains."""
        return {}

    def model_terms(self, config: Config) -> dict[str, Any]:
        """What the sites compare in place of any [model] settings that may differ between them."""
        return {}

    def model_folders(self, config: Config) -> list[str]:
        """Folders that the model may be read from. A sweep repeats a run when they change."""
        return []

    def load_data(
        self, config: Config, inputs: TaskInputs, count_classes: bool = False
    ) -> LocalData:
        """`count_classes` is for tensors from Python, if the model needs their number."""
        from sealfed.data import local_data

        return local_data.read(config, inputs.sites, inputs.own_name, count_classes)

    @abstractmethod
    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        """Read the data, and refuse whatever can be refused before the sites agree on a schema."""

    def saved(self, model: SavedModel) -> bool:
        """Whether a run of this kind of task saved the model."""
        return model.card.get("model") in self.models

    def prediction_settings(self, model: SavedModel) -> dict[str, Any]:
        """The config that `predict` is given, before the user's overrides."""
        return merged({"data": model.schema.reading}, model.card.get("own_code", {}))

    @abstractmethod
    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        """A `prediction` for each row, and any columns that go with it."""

    def evaluate(
        self, model: SavedModel, config: Config, table: pd.DataFrame, label: str
    ) -> dict[str, Any]:
        """The scores on rows that all have a label that the model knows.

        By default they come from what `predict` gives for classes or for a quantity. A task that
        cannot score some rows counts them under `left_out`, by reason.
        """
        from sealfed.learning import evaluation

        predicted = self.predict(model, config, table)
        return evaluation.of_predictions(predicted, table[label], model.schema, config.data)

    def exportable(self, model: SavedModel) -> nn.Module:
        """A module from encoded, unscaled inputs to probabilities, or to one column of values.

        The inputs are a float32 batch as `file_data.inputs_for` encodes it, with NaN for a gap.
        """
        raise ConfigError(
            f'A "{model.card.get("model")}" model cannot be exported to ONNX. '
            "Use it with sealfed predict."
        )


def seed_model(config: Config) -> None:
    """Call before building a model, so that every site starts from the same weights."""
    import torch

    torch.manual_seed(seeds.derive(config.seed, "model"))
