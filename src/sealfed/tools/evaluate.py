"""`sealfed evaluate`: score a finished model on labelled rows."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import at, listed
from sealfed.config import plugins
from sealfed.data import loader, partition, python_tables
from sealfed.data.file_data import UNSEEN_LABEL
from sealfed.data.generators import seeded
from sealfed.data.targets import Targets
from sealfed.learning import evaluation
from sealfed.learning.models import Builder
from sealfed.learning.own_metrics import Metrics
from sealfed.learning.supervised import Loss
from sealfed.tools.saved_model import OpenModel, open_model

log = logging.getLogger(__name__)

_MOST_UNSEEN = 0.05  # A larger share of unknown labels is another coding, and not a rare class.


def evaluate(
    folder: str | Path,
    rows: Any,
    *,
    site: str | None = None,
    model: str | Builder | None = None,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Score a model that a run saved on labelled rows, such as those of a new hospital.

    Args:
        folder: A run's folder, or that of one of its models.
        rows: A path, as in data.path, or a table: a DataFrame, a Hugging Face Dataset or dicts.
            For a model of tensors: a path for data.loader, a Dataset, or (inputs, targets).
        site: Score this site's personal model in place of the global one.
        model: Replaces the run's model.name, if that has moved or came from Python.
        loss: Replaces the run's train.loss, as `model` does its model.name.
        metrics: Replaces its eval.metrics.
        overrides: "key=value" strings, for a file that is saved differently from the training data.

    Returns:
        The scores by name, such as `auc` or `rmse`. A name that ends in `_ci` is a 95% interval.
        `rows` counts the rows that were scored, and `left_out` the others, by reason.

    Raises:
        ConfigError: If the folder has no such model, or the model predicts no label.
        DataError: If the rows lack a column, cannot be read, or have other labels than the model.
    """
    with plugins.each_file_once():
        opened = open_model(folder, site, model, overrides, loss=loss, metrics=metrics)
        if metrics and not opened.task.takes_own_code:
            raise ConfigError("metrics= does not apply to this kind of model.")
        facts = {"site": opened.saved.card.get("site"), "labels": opened.saved.schema.labels}
        if opened.config.data.loader and isinstance(rows, str | Path):
            rows = _loaded(str(rows), opened)
        if opened.saved.schema.features:
            return facts | _of_table(opened, rows)
        return facts | _of_examples(opened, rows)


def _loaded(path: str, opened: OpenModel) -> Any:
    """Of a loader's (train, test), the test part."""
    [found] = loader.load(opened.config.updated("data", path=path), own=Path(path).name).values()
    if python_tables.is_table(found) or not loader.is_divided(found):
        return found
    return found[0] if found[1] is None else found[1]


def _of_examples(opened: OpenModel, rows: Any) -> dict[str, Any]:
    if isinstance(rows, str | Path):
        raise ConfigError(
            "This run's data came from Python, so a path needs a function that reads it. "
            "Name one with --set data.loader=file.py:function."
        )
    train, test = loader.parts("the rows", rows)
    if not len(examples := test or train):
        raise DataError("There are no examples to score.")
    with seeded(opened.config.seed):
        found = evaluation.of_examples(opened.saved, opened.config, examples)
    count = found.get("rows", len(examples))
    left_out = {"an ignored label": len(examples) - count} if count < len(examples) else {}
    return {"label": None, "rows": count, "left_out": left_out} | found


def _of_table(opened: OpenModel, rows: Any) -> dict[str, Any]:
    schema = opened.saved.schema
    if not schema.label:
        raise ConfigError("This model predicts no label to score. Use it with sealfed predict.")
    label = opened.config.data.label or schema.label
    if isinstance(rows, tuple) and python_tables.is_table(rows):
        rows = rows[0].assign(**{label: rows[1].tolist()})
    read = opened.read(rows, label)
    table = partition.labelled(read.rows, opened.config.data, label, read.left_out)
    table = _with_known_labels(table, label, opened, read.left_out)
    found = opened.evaluate(table, label)
    facts: dict[str, Any] = {"label": label}
    unscored = Counter[str](found.pop("left_out", {}))
    facts |= {"rows": len(table) - unscored.total(), "left_out": dict(read.left_out + unscored)}
    if schema.kind == "table":
        facts["out_of_range"] = int(opened.out_of_range(table).sum())
    return facts | found


def _with_known_labels(
    table: pd.DataFrame, label: str, opened: OpenModel, left_out: Counter[str]
) -> pd.DataFrame:
    if not (labels := opened.saved.schema.labels):
        return table
    is_unseen = Targets(table[label], opened.config.data).classes(labels) < 0
    if not is_unseen.any():
        return table
    unseen = table[label][is_unseen]
    problem = (
        f'{at(unseen.index[0])}: {len(unseen):,} of {len(table):,} rows have a "{label}" that the '
        f"model does not know: {listed(unseen.astype(str).unique())}. It knows {listed(labels)}."
    )
    if is_unseen.mean() > _MOST_UNSEEN:
        raise DataError(f"{problem} Map them to those in data.labels, or remove the rows.")
    log.warning("%s Those rows are left out.", problem)
    left_out[UNSEEN_LABEL] = len(unseen)
    return table[~is_unseen]
