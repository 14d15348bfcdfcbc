"""Using a model that a run saved."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import torch

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import suggestion
from sealfed.config import registry
from sealfed.config.settings import Config
from sealfed.data import predictions
from sealfed.data.readers import sources
from sealfed.data.readers.sheets import ReadOptions
from sealfed.data.schema import Schema
from sealfed.learning.models import Builder
from sealfed.learning.task import SavedModel
from sealfed.output.run_folder import CARD, FORMAT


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
    place = _model_folder(Path(folder), site)
    card, schema = _card(place / CARD)
    if not schema.features:
        raise ConfigError(
            "This run's data came from Python, so it has no columns to read. "
            "Load its model.safetensors into your model, and call that."
        )
    saved = SavedModel(place, card, schema, model)
    tasks = registry.tasks()
    task = next((task for task in tasks[1:] if task.saved(saved)), tasks[0])
    config = Config.changed(task.prediction_settings(saved), overrides)
    table = _table(rows, schema, ReadOptions(config.data, schema.features, task.reads_text))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        found = task.predict(saved, config, table)
    plain = [name for name in table if all(map(_is_plain, table[name].dropna().head(1)))]
    shown = table[plain].rename(columns=lambda name: f"input_{name}" if name in found else name)
    result = pd.concat([shown.reset_index(drop=True), found], axis=1)
    return (result.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else result), schema


def _is_plain(cell: object) -> bool:
    return pd.api.types.is_scalar(cell) and not isinstance(cell, bytes)


def _table(rows: Any, schema: Schema, reading: ReadOptions) -> pd.DataFrame:
    features = schema.features or []
    if isinstance(rows, str | Path):
        table = sources.read(str(rows), reading, "test").rows
    else:
        table = sources.joined({"The table": sources.from_python(rows)}, features)
    if schema.kind == "image" and features[0] not in table:
        table = table.rename(columns={"image": features[0]})
    sources.require(table, features)
    return table


def _model_folder(folder: Path, site: str | None) -> Path:
    if (folder / CARD).is_file() and site is None:
        return folder
    sites = {unquote(card.parent.name): card.parent for card in folder.glob(f"sites/*/{CARD}")}
    if site is None and (folder / "global" / CARD).is_file():
        return folder / "global"
    if site in sites:
        return sites[site]
    if not sites:
        raise ConfigError(f"{folder} is not the folder of a run that saved its models.")
    if site is None:
        raise ConfigError(
            f'This run has no global model. Name a site, as in --site "{min(sites)}".'
        )
    raise ConfigError(f'The run has no site "{site}".{suggestion(site, sites)}')


def _card(file: Path) -> tuple[dict[str, Any], Schema]:
    try:
        card = dict(json.loads(file.read_text(encoding="utf-8")))
        if card["format"] in range(1, FORMAT + 1):
            return card, Schema.parse(card)
    except (KeyError, RecursionError, TypeError, ValueError):
        raise DataError(f"{file} is damaged.") from None
    raise DataError(f"{file} is in format {card['format']}, which needs a later sealfed.")
