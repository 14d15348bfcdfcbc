"""Tuning a pretrained Hugging Face language model through a LoRA adapter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from sealfed.base.errors import ConfigError
from sealfed.config import registry
from sealfed.learning.pretrained.task import PretrainedTask, names_text, require_no_own_model
from sealfed.learning.task import PreparedTask, SavedModel, Task, TaskInputs
from sealfed.learning.vision import task as vision

if TYPE_CHECKING:
    import pandas as pd

    from sealfed.config.settings import Config
    from sealfed.learning.language.corpus import Corpus
    from sealfed.learning.pretrained.source import Base


class LanguageTask(PretrainedTask):
    """It also stands for LoRA on an image model, until `resolved` has read the model's config."""

    trains = "adapter"
    defaults: ClassVar[Mapping[str, Any]] = {
        "method": {"name": "lora"},
        "train": {"optimizer": "adamw", "batch_size": 4},
        "eval": {"rows": 32},
    }
    reads_text = True
    estimator = "sealfed.tools.plan.outline"
    attacks = "sealfed.tools.audit.text_attacks"

    def variant(self, method: str | None, tune: str | None) -> Task:
        traits = registry.methods().get(method or "")
        if tune == "head":
            return vision.HEAD
        is_whole = tune == "all" or (not tune and traits and traits.trains == "model")
        return vision.WHOLE if is_whole else self

    def resolved(self, config: Config) -> Task:
        if names_text(config):
            return self
        from sealfed.learning.vision import backbone

        return vision.TASK if backbone.is_image_model(config) else self

    def check(self, config: Config) -> None:
        super().check(config)
        if names_text(config) and (problem := _only_for_images(config)):
            raise ValueError(problem)

    def load_data(self, config: Config, inputs: TaskInputs, count_classes: bool = False) -> Corpus:
        from sealfed.learning.language.corpus import Corpus

        return Corpus(config, inputs.sites, inputs.own_name)

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        require_no_own_model(config, inputs)
        if (task := self.resolved(config)) is not self:
            return task.prepare(config, inputs)
        if problem := _only_for_images(config):
            raise ConfigError(problem)
        from sealfed.learning.language import setup

        return setup.prepare(config, self.load_data(config, inputs), inputs.identity)

    def saved(self, model: SavedModel) -> bool:
        return bool(model.schema.language)

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.learning.language import prediction

        return prediction.predict(config, model.schema, table)

    def merged(self, model: SavedModel, config: Config) -> tuple[Any, Base]:
        from sealfed.learning.language import prediction

        return prediction.merged(config, model.schema)


def _only_for_images(config: Config) -> str | None:
    if asked := config.eval.extra_training:
        return f"eval.{asked} is not available for a language model. Remove it."
    if config.train.augment:
        return "train.augment is for images, and this is a language model. Remove it."
    return None


TASK = LanguageTask()
