"""Tuning a pretrained Hugging Face language model through a LoRA adapter."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from sealfed.base.errors import ConfigError
from sealfed.learning.task import PreparedTask, SavedModel, Task, TaskInputs

if TYPE_CHECKING:
    import pandas as pd

    from sealfed.config.settings import Config
    from sealfed.learning.language.corpus import Corpus
    from sealfed.learning.pretrained.source import Base

# The Hub gives every new model an owner. Only these early families have ids without one.
_OWNERLESS = re.compile(
    r"(albert|(distil|camem)?bert|(distil|xlm-)?roberta|xlnet)-(base|x*large)(-[\w-]+)?"
    r"|gpt2(-medium|-large|-xl)?|distilgpt2|openai-gpt|ctrl|transfo-xl-wt103"
    r"|t5-(small|base|large|3b|11b)|xlm-[cm]lm-[\w-]+",
    re.IGNORECASE,
)


class LanguageTask(Task):
    trains = "adapter"
    defaults: ClassVar[Mapping[str, Any]] = {
        "method": {"name": "lora"},
        "train": {"optimizer": "adamw", "batch_size": 4},
        "eval": {"rows": 32},
    }
    reads_text = is_large = scores_base = True
    estimator = "sealfed.tools.plan.outline"
    attacks = "sealfed.tools.audit.text_attacks"
    exporter = "sealfed.tools.export.merged_folder"

    def accepts(self, name: str) -> bool:
        """A Hub id or a model's folder."""
        if name.endswith(".py"):
            return False
        is_id = "/" in name or "\\" in name or bool(_OWNERLESS.fullmatch(name))
        return is_id or os.path.isdir(name)  # noqa: PTH112

    def model_terms(self, config: Config) -> dict[str, Any]:
        # Each site may keep these where it likes. Their weights are compared instead.
        terms = {"model.name": "a language model", "model.adapter": bool(config.model.adapter)}
        return terms | {"model.revision": None}

    def model_folders(self, config: Config) -> list[str]:
        return [name for name in (config.model.name, config.model.adapter) if name]

    def load_data(self, config: Config, inputs: TaskInputs, count_classes: bool = False) -> Corpus:
        from sealfed.learning.language.corpus import Corpus

        return Corpus(config, inputs.sites, inputs.own_name)

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        if inputs.model is not None or inputs.loss is not None:
            raise ConfigError(
                f'model.name is "{config.model.name}", a language model, so it takes no model= or '
                "loss=. To tune your own, save it with its tokenizer and name that folder."
            )
        from sealfed.learning.language import setup

        return setup.prepare(config, self.load_data(config, inputs), inputs.identity)

    def saved(self, model: SavedModel) -> bool:
        return bool(model.schema.language)

    def prediction_settings(self, model: SavedModel) -> dict[str, Any]:
        settings = super().prediction_settings(model) | (model.schema.language or {})
        base = {"name": model.replacement, "revision": None} if model.replacement else {}
        return settings | {"model": settings["model"] | base | {"adapter": model.folder.resolve()}}

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.learning.language import prediction

        return prediction.predict(config, model.schema, table)

    def merged(self, model: SavedModel, config: Config) -> tuple[Any, Base]:
        """The saved model as one of transformers' own. An adapter is added to whole weights."""
        from sealfed.learning.language import prediction

        return prediction.merged(config.updated("model", quantization="none"), model.schema)


TASK = LanguageTask()
