"""The default task: a whole model that maps a table's rows, images or hashed text to labels."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from sealfed.config.registry import TEXT_MODELS, plugin_parts
from sealfed.learning.task import PreparedTask, SavedModel, Setup, Task, TaskInputs

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from sealfed.config.settings import Config
    from sealfed.data.schema import Schema
    from sealfed.learning.models import Builder
    from sealfed.learning.supervised import Loss

_TEXT_TRAINING = {"optimizer": "adamw", "lr": 0.003}  # An LSTM learns next to nothing by SGD.


class SupervisedTask(Task):
    models = ("mlp", "cnn", "leaf-femnist", "leaf-celeba", *TEXT_MODELS)
    attacks = "sealfed.tools.audit.input_attacks"

    def accepts(self, name: str) -> bool:
        return name in self.models or bool(plugin_parts(name))

    def trains_alone(self, schema: Schema) -> bool:
        return schema.kind == "table"

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.learning import models

        source = config.model.name if inputs.model is None else inputs.model
        builder = None if source is None else models.resolve(source)
        if inputs.model is not None:
            config = config.updated("model", name=None)
        local_data = self.load_data(config, inputs, not builder or models.takes(builder, "classes"))
        return PreparedTask(config, local_data, partial(_build, builder, inputs.loss))

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.learning import prediction

        return prediction.predict(model, config, table)

    def exportable(self, model: SavedModel) -> nn.Module:
        from sealfed.learning import prediction

        return prediction.Pipeline(model).eval()


def _build(builder: Builder | None, loss: Loss | None, config: Config, schema: Schema) -> Setup:
    from sealfed.learning import models
    from sealfed.learning.supervised import Supervised

    if builder is None:
        name = models.default_name(schema)
        config, builder = config.updated("model", name=name), models.BUILT_IN[name]
    chosen = config.train.model_fields_set & _TEXT_TRAINING.keys() or config.train.momentum
    if config.model.name in TEXT_MODELS and not chosen:
        config = config.updated("train", **_TEXT_TRAINING)
    return Setup(config, Supervised(models.build(builder, schema), config.train, loss, schema))


TASK = SupervisedTask()
