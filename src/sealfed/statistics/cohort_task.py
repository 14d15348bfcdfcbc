"""method.name = "describe": the cohort table, with no model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from sealfed.base.errors import ConfigError
from sealfed.learning.task import LocalData, PreparedTask, SavedModel, Setup, TaskInputs
from sealfed.statistics.exact_task import ExactTask

if TYPE_CHECKING:
    import pandas as pd

    from sealfed.config.settings import Config
    from sealfed.data.schema import Schema
    from sealfed.output.run_folder import RunFolder
    from sealfed.statistics.cohort_data import CohortData


class CohortTask(ExactTask):
    method = "describe"
    has_model = False
    tables = ("cohort.csv",)

    def prepare(self, config: Config, inputs: TaskInputs) -> PreparedTask:
        from sealfed.config.settings import EvalConfig
        from sealfed.statistics.cohort_data import CohortData

        self.require_files(inputs)
        # So the config of a model also serves for its cohort table.
        config = config.updated("data", test_share=0.0, test=None).updated("model", warm_start=None)
        config = config.model_copy(update={"eval": EvalConfig(rows=0)})
        return PreparedTask(config, CohortData(config, inputs.own_name), _build)

    def publish(
        self, schema: Schema, local_data: LocalData, folder: RunFolder | None
    ) -> dict[str, Any]:
        from sealfed.statistics import publishing

        return publishing.cohort(schema, cast("CohortData", local_data), folder)

    def predict(self, model: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
        raise ConfigError("A cohort table is no model, and cannot predict.")


def _build(config: Config, schema: Schema) -> Setup:
    """Every study has a trainer. This one's model is never trained, scored or saved."""
    from torch import nn

    from sealfed.learning.supervised import Supervised

    train = config.train.model_copy(update={"class_weights": None, "device": "cpu"})
    return Setup(config, Supervised(nn.Linear(1, 1), train, nn.functional.mse_loss, schema))


TASK = CohortTask()
