"""Logistic, linear, Poisson and Cox regression, with the results of pooling the rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sealfed.learning.task import LocalData, PreparedTask, SavedModel, Setup, TaskInputs
from sealfed.statistics.exact_task import ExactTask

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from sealfed.config.settings import Config
    from sealfed.data.schema import Schema
    from sealfed.output.run_folder import RunFolder


class RegressionTask(ExactTask):
    models = ("logistic", "linear", "poisson", "cox")
    method = "newton"
    defaults = {"method": {"name": method}, "data": {"test_share": 0.0}}
    tables = ("coefficients.csv", "survival.csv")

    def check(self, config: Config) -> None:
        super().check(config)
        name, data = config.model.name, config.data
        if config.method.name != self.method:
            raise ValueError(
                f'"{name}" is fitted exactly, and not by "{config.method.name}". Remove '
                f'method.name, or set it to "{self.method}".'
            )
        if config.train.class_weights:
            raise ValueError(f'"{name}" takes no train.class_weights, which would bias its risks.')
        unused = {"model.warm_start": config.model.warm_start, "eval.alone": config.eval.alone}
        unused["eval.validation_share"] = bool(config.eval.validation_share)
        if key := next(filter(unused.get, unused), None):
            raise ValueError(f'"{name}" is fitted exactly, and has no use for {key}. Remove it.')
        if name == "cox" and not data.time:
            raise ValueError("cox needs data.time: the column of times to the event or censoring.")
        if name != "cox" and data.time:
            raise ValueError(
                f'data.time makes this a survival study, which "{name}" cannot fit. Set '
                'model.name = "cox", or name the column in data.ignore.'
            )
        if data.time and data.time in (data.label_column, *(data.features or ())):
            raise ValueError(f'data.time is "{data.time}", so it cannot be the label or an input.')

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.statistics.cases import CompleteCases

        self.require_files(inputs)
        min_rows = inputs.identity.min_rows if inputs.identity else 1
        return PreparedTask(config, CompleteCases(config, inputs.own_name, min_rows), _build)

    def publish(
        self, schema: Schema, local_data: LocalData, folder: RunFolder | None
    ) -> dict[str, Any]:
        from sealfed.statistics import publishing

        return publishing.regression(schema, folder)

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        from sealfed.statistics import prediction

        return prediction.predict(model, config, table)

    def evaluate(
        self, model: SavedModel, config: Config, table: pd.DataFrame, label: str
    ) -> dict[str, Any]:
        from sealfed.statistics import prediction

        return prediction.evaluate(model, config, table, label)

    def exportable(self, model: SavedModel) -> nn.Module:
        from sealfed.statistics import prediction

        return prediction.Pipeline(model).eval()


def _build(config: Config, schema: Schema) -> Setup:
    from sealfed.statistics.model import RegressionTrainer

    return Setup(config, RegressionTrainer(config, schema))


TASK = RegressionTask()
