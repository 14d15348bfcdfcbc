"""`sealfed evaluate`: score a finished model on labelled rows."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import at, listed
from sealfed.data import partition
from sealfed.data.file_data import UNSEEN_LABEL
from sealfed.data.targets import Targets
from sealfed.learning.models import Builder
from sealfed.tools.saved_model import OpenModel, open_model

log = logging.getLogger(__name__)

_MOST_UNSEEN = 0.05  # A larger share of unknown labels is another coding, and not a rare class.


def evaluate(
    folder: str | Path,
    rows: Any,
    *,
    site: str | None = None,
    model: str | Builder | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Score a model that a run saved on labelled rows, such as those of a new hospital.

    Args:
        folder: A run's folder, or that of one of its models.
        rows: A path, as in data.path, or a table: a DataFrame, a Hugging Face Dataset or dicts.
        site: Score this site's personal model in place of the global one.
        model: Replaces the run's model.name, if that has moved or came from Python.
        overrides: "key=value" strings, for a file that is saved differently from the training data.

    Returns:
        The scores by name, such as `auc` or `rmse`. A name that ends in `_ci` is a 95% interval.
        `rows` counts the rows that were scored, and `left_out` the others, by reason.

    Raises:
        ConfigError: If the folder has no such model, or the model predicts no label.
        DataError: If the rows lack a column, cannot be read, or have other labels than the model.
    """
    opened = open_model(folder, site, model, overrides)
    schema = opened.saved.schema
    if not schema.label:
        raise ConfigError("This model predicts no label to score. Use it with sealfed predict.")
    label = opened.config.data.label or schema.label
    read = opened.read(rows, label)
    table = partition.labelled(read.rows, opened.config.data, label, read.left_out)
    table = _with_known_labels(table, label, opened, read.left_out)
    found = opened.evaluate(table, label)
    facts = {"site": opened.saved.card.get("site"), "label": label, "labels": schema.labels}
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
