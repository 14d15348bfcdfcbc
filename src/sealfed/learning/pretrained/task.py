"""What the tasks that tune a pretrained model have in common."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from sealfed.base.errors import ConfigError
from sealfed.learning.task import SavedModel, Task, TaskInputs

if TYPE_CHECKING:
    from sealfed.config.settings import Config
    from sealfed.learning.pretrained.source import Base

# The Hub gives every new model an owner. Only these early families have ids without one.
_OWNERLESS = re.compile(
    r"(albert|(distil|camem)?bert|(distil|xlm-)?roberta|xlnet)-(base|x*large)(-[\w-]+)?"
    r"|gpt2(-medium|-large|-xl)?|distilgpt2|openai-gpt|ctrl|transfo-xl-wt103"
    r"|t5-(small|base|large|3b|11b)|xlm-[cm]lm-[\w-]+",
    re.IGNORECASE,
)


class PretrainedTask(Task):
    is_large = scores_base = True
    exporter = "sealfed.tools.export.merged_folder"

    def accepts(self, name: str) -> bool:
        """A Hub id or a model's folder."""
        if name.endswith(".py"):
            return False
        is_id = "/" in name or "\\" in name or bool(_OWNERLESS.fullmatch(name))
        return is_id or os.path.isdir(name)  # noqa: PTH112

    def model_terms(self, config: Config) -> dict[str, Any]:
        # Each site may keep these where it likes. Their weights are compared instead.
        # Kits and checkpoints hold this name for any pretrained model.
        terms = {"model.name": "a language model", "model.adapter": bool(config.model.adapter)}
        return terms | {"model.revision": None}

    def model_folders(self, config: Config) -> list[str]:
        return [name for name in (config.model.name, config.model.adapter) if name]

    def prediction_settings(self, model: SavedModel) -> dict[str, Any]:
        saved = model.schema.language or model.schema.backbone or {}
        settings, changes = super().prediction_settings(model) | saved, dict[str, Any]()
        if model.replacement:
            changes |= {"name": model.replacement, "revision": None}
        if settings["model"].get("tune", "lora") == "lora":
            changes["adapter"] = model.folder.resolve()
        return settings | {"model": settings["model"] | changes}

    @abstractmethod
    def merged(self, model: SavedModel, config: Config) -> tuple[Any, Base]:
        """The saved model as one of transformers' own, with any adapter added to its weights."""


def names_text(config: Config) -> bool:
    """Whether the config alone shows that the model is a language model."""
    data, name = config.data, config.model.name or ""
    keys = data.prompt, data.response, data.messages, data.text
    return any(keys) or bool(_OWNERLESS.fullmatch(name))


def require_no_own_model(config: Config, inputs: TaskInputs) -> None:
    if inputs.model is not None or inputs.loss is not None:
        raise ConfigError(
            f'model.name is "{config.model.name}", a pretrained model, so it takes no model= or '
            "loss=. To tune your own, save it with its tokenizer or its image processor, and name "
            "that folder."
        )
