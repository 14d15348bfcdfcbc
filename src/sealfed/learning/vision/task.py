"""The kinds of task for a pretrained image model, which differ in what is trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sealfed.base.errors import ConfigError
from sealfed.learning.pretrained.task import PretrainedTask, names_text, require_no_own_model
from sealfed.learning.task import PreparedTask, SavedModel, TaskInputs

if TYPE_CHECKING:
    import pandas as pd

    from sealfed.config.settings import Config
    from sealfed.learning.pretrained.source import Base


class ImageTask(PretrainedTask):
    """Through LoRA. Its defaults are those of the language task, which hands over to it."""

    trains: Literal["model", "adapter"] = "adapter"

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.learning.vision import setup

        if config.method.name in ("cka-lora", "she-lora"):
            raise ConfigError(f'{config.method.name} is for language models. Use "lora".')
        if config.eval.mmlu:
            raise ConfigError("eval.mmlu is for models that write, and this one reads images.")
        return setup.prepare(config, inputs, "lora")

    def saved(self, model: SavedModel) -> bool:
        return bool(model.schema.backbone)

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.learning.vision import prediction

        return prediction.predict(model, config, table)

    def merged(self, model: SavedModel, config: Config) -> tuple[Any, Base]:
        from sealfed.learning.vision import prediction

        return prediction.merged(model, config)


class WholeImageTask(ImageTask):
    """With no adapter, under the methods for whole models."""

    trains = "model"
    defaults: ClassVar[Mapping[str, Any]] = {
        "train": {"optimizer": "adamw", "lr": 1e-5, "head_lr": 3e-3, "batch_size": 16},
        "eval": {"rows": 32},
    }

    def check(self, config: Config) -> None:
        super().check(config)
        model, method = config.model, config.method
        if names_text(config):
            raise ValueError(_needs_adapter(config))
        if method.traits.trains == "adapter":
            raise ValueError(
                f'model.tune is "{model.tune}", and "{method.name}" trains an adapter. Remove '
                'model.tune, or use a method for whole models, such as "fedavg" or "ditto".'
            )
        if model.adapter or model.targets or model.lora_dropout or model.quantization != "none":
            raise ValueError(
                "model.adapter, targets, lora_dropout and quantization are for LoRA, and "
                f'"{method.name}" trains no adapter here. Remove them, or use "lora".'
            )

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.learning.vision import backbone, setup

        require_no_own_model(config, inputs)
        if not backbone.is_image_model(config):
            raise ConfigError(_needs_adapter(config))
        return setup.prepare(config, inputs, config.model.tune or "all")


class HeadImageTask(WholeImageTask):
    defaults: ClassVar[Mapping[str, Any]] = {
        "train": {"optimizer": "adamw", "lr": 3e-3, "batch_size": 16},
        "eval": {"rows": 32},
    }


def _needs_adapter(config: Config) -> str:
    name, tune = config.method.name, config.model.tune
    asked = f'model.tune is "{tune}"' if tune else f'"{name}" averages whole models'
    return (
        f'{asked}, but "{config.model.name}" is taken for a language model, which is tuned '
        'through an adapter. Use method.name = "lora" or another method for adapters, and no '
        "model.tune."
    )


TASK, WHOLE, HEAD = ImageTask(), WholeImageTask(), HeadImageTask()
