"""Scores a saved model on new rows that have labels."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.base.errors import ConfigError, SealfedError, explain
from sealfed.config.settings import Config, DataConfig
from sealfed.data import file_data, scaling
from sealfed.data.cells import Column
from sealfed.data.examples import Examples, TableSubset
from sealfed.data.schema import Schema
from sealfed.data.targets import Targets
from sealfed.learning import metrics, prediction
from sealfed.learning.supervised import Supervised, own_functions
from sealfed.learning.task import SavedModel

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


def of_examples(saved: SavedModel, config: Config, examples: Examples) -> dict[str, Any]:
    """The scores that a run's last evaluation would give, with the user's own loss and metrics."""
    loss, own_metrics = own_functions(config, saved.loss, saved.metrics)
    trainer = Supervised(prediction.load(saved), config.train, loss, saved.schema, own_metrics)
    try:
        trainer.check_examples(examples)
    except SealfedError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The model and the loss do not fit these rows. {explain(error)}"
        ) from error
    sums = trainer.score(trainer.weights.read(), examples, len(examples), final=True)
    return dict(trainer.report(sums) or {}) | metrics.class_curves(sums)


def with_own_scores(
    found: dict[str, Any], saved: SavedModel, config: Config, table: pd.DataFrame, label: str
) -> dict[str, Any]:
    """Adds the user's own loss and metrics, if the model has any, to a table's scores."""
    if not (saved.loss or saved.metrics or config.train.loss or config.eval.metrics):
        return found
    schema, moments = saved.schema, saved.card["scaling"] or {}
    inputs = file_data.inputs_for(schema, table, config.data).encoded(schema)
    targets, _ = Targets(table[label], config.data).encoded(schema)
    examples = TableSubset(inputs, targets, torch.arange(len(table)))
    scale = {name: torch.tensor(values) for name, values in moments.items()}
    scores = of_examples(saved, config, scaling.applied(scale, examples))
    names = scores.get("own_metrics", [])
    kept = {key: value for key, value in found.items() if key.removesuffix("_ci") not in names}
    return kept | {name: scores[name] for name in ("loss", *names)}
