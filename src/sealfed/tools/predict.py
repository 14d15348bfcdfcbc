"""Predicting with a model that a run saved."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sealfed.base.wording import at
from sealfed.data import predictions
from sealfed.data.schema import Schema
from sealfed.learning.models import Builder
from sealfed.tools.saved_model import open_model

log = logging.getLogger(__name__)


def predict(
    folder: str | Path,
    rows: Any,
    *,
    site: str | None = None,
    model: str | Builder | None = None,
    overrides: Iterable[str] = (),
) -> pd.DataFrame:
    """Apply a model that a run saved to new rows.

    Args:
        folder: A run's folder, or that of one of its models.
        rows: A path, as in data.path, or a table: a DataFrame, a Hugging Face Dataset or dicts.
        site: Use this site's personal model in place of the global one.
        model: Replaces the run's model.name, if that has moved or came from Python.
        overrides: "key=value" strings, for a file that is saved differently from the training data.

    Returns:
        The rows, each with a `prediction` and, from a classifier, a `probability_LABEL` for each
        label. Labels that spell whole numbers or truth values come back as such, unless `rows` is
        a table whose label column holds text. Others are numbers only if that column holds numbers.
        A table's model adds `out_of_range`: whether a number lies far from the training rows'.

    Raises:
        ConfigError: If the folder has no such model, or the model cannot be built.
        DataError: If the rows lack a column or cannot be read, or the model's files are damaged.
    """
    table, schema = predict_as_spelt(folder, rows, site=site, model=model, overrides=overrides)
    if not schema.labels:
        return table
    # An input column named "prediction" was renamed, to leave that name to the output.
    name = "input_prediction" if schema.label == "prediction" else schema.label
    given = table.get(name)
    holds_text = given is not None and any(isinstance(cell, str) for cell in given.dropna().head(1))
    if holds_text and not isinstance(rows, str | Path):
        typed = list(map(str, schema.labels))
    else:
        typed = predictions.typed(schema.labels, fractions=given is not None and not holds_text)
    table["prediction"] = table["prediction"].map(dict(zip(schema.labels, typed, strict=True)))
    if holds_text and not isinstance(typed[0], str):
        table[name] = predictions.typed_like(given, typed)
    return table


def predict_as_spelt(
    folder: str | Path,
    rows: Any,
    *,
    site: str | None,
    model: str | Builder | None,
    overrides: Iterable[str],
) -> tuple[pd.DataFrame, Schema]:
    """As `predict`, with each label as the training data spelt it, and the model's schema."""
    opened = open_model(folder, site, model, overrides)
    schema, table = opened.saved.schema, opened.read(rows).rows
    found = opened.predict(table)
    if schema.statistics and (is_empty := found["prediction"].isna()).any():
        log.warning(
            "%s: an input is missing, so there is no prediction (%d row(s) in all).",
            *(at(table.index[is_empty.argmax()]), is_empty.sum()),
        )
    if schema.kind == "table":
        found["out_of_range"] = opened.out_of_range(table)
    plain = [name for name in table if all(map(_is_plain, table[name].dropna().head(1)))]
    shown = table[plain].rename(columns=lambda name: f"input_{name}" if name in found else name)
    result = pd.concat([shown.reset_index(drop=True), found], axis=1)
    return (result.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else result), schema


def _is_plain(cell: object) -> bool:
    return pd.api.types.is_scalar(cell) and not isinstance(cell, bytes)
