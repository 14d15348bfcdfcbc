"""Scores a saved model's predictions against new rows' labels."""

from typing import Any

import numpy as np
import pandas as pd

from sealfed.config.settings import DataConfig
from sealfed.data.cells import Column
from sealfed.data.schema import Schema
from sealfed.data.targets import Targets
from sealfed.learning import metrics

_SMALLEST = np.finfo(np.float32).tiny  # A probability that was rounded to 0 has no logarithm.


def of_predictions(
    predicted: pd.DataFrame, labels: pd.Series, schema: Schema, config: DataConfig
) -> dict[str, Any]:
    """`predicted` is what `Task.predict` gave, and each row's label is one that the model knows."""
    if not schema.labels:
        quantities = Column(labels).as_numbers("remove the row")
        return metrics.of_quantities(predicted["prediction"], quantities)
    probabilities = predicted[[f"probability_{label}" for label in schema.labels]].to_numpy(float)
    classes = Targets(labels, config).classes(schema.labels)
    return metrics.of_classes(np.log(probabilities.clip(_SMALLEST)), classes)
