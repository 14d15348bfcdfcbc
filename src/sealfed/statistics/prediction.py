"""Predicting with a saved regression, and scoring it on new rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.config.settings import Config
from sealfed.data import file_data
from sealfed.data.cells import Column
from sealfed.data.readers import sources
from sealfed.data.targets import Targets
from sealfed.learning import evaluation, prediction
from sealfed.learning.task import SavedModel
from sealfed.statistics import cox
from sealfed.statistics.cases import INCOMPLETE
from sealfed.statistics.model import Regression


class Pipeline(nn.Module):
    """From encoded inputs to probabilities or a value, and to NaN for an incomplete row."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self._schema = schema = saved.schema
        self.network = prediction.load(replace(saved, replacement=Regression(schema)))
        self._mean, self._std = (
            torch.tensor(saved.card["scaling"][key], dtype=torch.float64) for key in ("mean", "std")
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        schema = self._schema
        outputs = self.network((inputs.double() - self._mean) / self._std)
        if schema.labels:
            outputs = outputs.softmax(1).float()
        elif schema.target:
            mean, std = torch.tensor(schema.target, dtype=torch.float64)
            outputs = outputs * std + mean
        if schema.scaled == len(schema.columns):
            return outputs  # type: ignore[no-any-return]
        has_levels = inputs[:, schema.scaled :].sum(1, True) == len(schema.columns) - schema.scaled
        return torch.where(has_levels, outputs, torch.nan)


def predict(saved: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
    """The model was fitted to complete rows, so it has no prediction for any other."""
    schema = saved.schema
    inputs = file_data.inputs_for(schema, table, config.data).encoded(schema, warn=True)
    outputs = Pipeline(saved)(inputs(torch.arange(len(table)))).numpy()
    if not schema.labels:
        return pd.DataFrame({"prediction": outputs[:, 0]})
    found = pd.DataFrame(outputs, columns=[f"probability_{label}" for label in schema.labels])
    best = np.where(np.isnan(outputs[:, 0]), -1, outputs.argmax(1))
    found.insert(0, "prediction", np.array([*schema.labels, None], object)[best])
    return found


def evaluate(saved: SavedModel, config: Config, table: pd.DataFrame, label: str) -> dict[str, Any]:
    """The scores on the complete rows. For Cox, they are all taken as one stratum."""
    schema, predicted = saved.schema, predict(saved, config, table)
    kept = predicted["prediction"].notna().to_numpy()
    if time := schema.found["time"]:
        sources.require(table, [time])
        times = Column.of(table, time, config.data).as_numbers("remove the row")
        events = Targets(table[label], config.data).classes(schema.found["outcomes"])
        if (events < 0).any():
            raise DataError(
                f'{at(table.index[events.argmin()])}: "{label}" is neither of '
                f"{schema.found['outcomes']}. Map it to one of those in data.labels."
            )
        kept = kept & ~np.isnan(times)
    if not kept.any():
        raise DataError("No row has all of the model's inputs, so none can be scored.")
    if time:
        risks = predicted["prediction"].to_numpy()
        scores: dict[str, Any] = cox.scores(
            cox.concordant_pairs(risks[kept], times[kept], events[kept])
        )
    else:
        scores = evaluation.of_predictions(predicted[kept], table[label][kept], schema, config.data)
    return scores | {"left_out": {INCOMPLETE: int(np.count_nonzero(~kept))}}
