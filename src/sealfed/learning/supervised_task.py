"""The default task: a whole model that maps a table's rows, images or hashed text to labels."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from sealfed.config.registry import TEXT_MODELS, plugin_parts
from sealfed.learning.task import PreparedTask, SavedModel, Setup, Task, TaskInputs

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from sealfed.config.settings import Config
    from sealfed.data.schema import Schema
    from sealfed.learning.models import Builder
    from sealfed.learning.own_metrics import Metrics
    from sealfed.learning.supervised import Loss

_TEXT_TRAINING = {"optimizer": "adamw", "lr": 0.003}  # An LSTM learns next to nothing by SGD.


class SupervisedTask(Task):
    models = ("mlp", "cnn", "leaf-femnist", "leaf-celeba", *TEXT_MODELS)
    attacks = "sealfed.tools.audit.input_attacks"
    takes_own_code = True

    def accepts(self, name: str) -> bool:
        return name in self.models or bool(plugin_parts(name))

    def trains_alone(self, schema: Schema) -> bool:
        return schema.kind == "table"

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.learning import models
        from sealfed.learning.supervised import own_functions

        source = config.model.name if inputs.model is None else inputs.model
        builder = None if source is None else models.resolve(source)
        if inputs.model is not None:
            config = config.updated("model", name=None)
        config = config.updated("train", loss=None) if inputs.loss else config
        config = config.updated("eval", metrics=None) if inputs.metrics else config
        loss, metrics = own_functions(config, inputs.loss, inputs.metrics)
        needs_classes = not builder or models.takes(builder, "classes")
        needs_classes &= "classes" not in config.model.options
        local_data = self.load_data(config, inputs, needs_classes)
        return PreparedTask(config, local_data, partial(_build, builder, loss, metrics))

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.learning import prediction

        return prediction.predict(model, config, table)

    def evaluate(
        self, model: SavedModel, config: Config, table: pd.DataFrame, label: str
    ) -> dict[str, Any]:
        from sealfed.learning import evaluation

        found = super().evaluate(model, config, table, label)
        return evaluation.with_own_scores(found, model, config, table, label)

    def exportable(self, model: SavedModel) -> nn.Module:
        from sealfed.learning import prediction

        return prediction.Pipeline(model).eval()


def _build(
    builder: Builder | None,
    loss: Loss | None,
    metrics: Metrics | None,
    config: Config,
    schema: Schema,
) -> Setup:
    from sealfed.learning import models
    from sealfed.learning.supervised import Supervised

    if builder is None:
        name = models.default_name(schema)
        config, builder = config.updated("model", name=name), models.BUILT_IN[name]
    chosen = config.train.model_fields_set & _TEXT_TRAINING.keys() or config.train.momentum
    if config.model.name in TEXT_MODELS and not chosen:
        config = config.updated("train", **_TEXT_TRAINING)
    model = models.build(builder, schema, config.model.options)
    return Setup(config, Supervised(model, config.train, loss, schema, metrics))


TASK = SupervisedTask()
