"""Opens a model that a run saved, and reads new rows for it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import torch

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import suggestion
from sealfed.config import registry
from sealfed.config.settings import Config
from sealfed.data import out_of_range
from sealfed.data.cells import RowMask
from sealfed.data.readers import sources
from sealfed.data.readers.sheets import ReadOptions
from sealfed.data.readers.sources import LoadedTable
from sealfed.data.schema import Schema
from sealfed.learning.models import Builder
from sealfed.learning.task import SavedModel, Task
from sealfed.output.run_folder import CARD, FORMAT


@dataclass(frozen=True)
class OpenModel:
    """A saved model, its kind of task, and the settings that new rows are read with."""

    saved: SavedModel
    task: Task
    config: Config

    @property
    def run_folder(self) -> Path | None:
        """None if the model's folder was moved out of its run's."""
        place = self.saved.folder.resolve()
        if place.parent.name == "sites":
            return place.parent.parent
        return place.parent if place.name == "global" else None

    def require_columns(self) -> None:
        if not self.saved.schema.features:
            raise ConfigError(
                "This run's data came from Python, so it has no columns to read. "
                "Load its model.safetensors into your model, and call that."
            )

    def read(self, rows: Any, *more_columns: str) -> LoadedTable:
        """A path or a table from Python. It must hold the model's inputs and `more_columns`."""
        self.require_columns()
        schema = self.saved.schema
        names = [*(schema.features or []), *more_columns]
        if isinstance(rows, str | Path):
            reading = ReadOptions(self.config.data, names, self.task.reads_text)
            table = sources.read(str(rows), reading, "test")
        else:
            given = sources.from_python(rows, as_text=self.task.reads_text)
            table = LoadedTable(sources.joined({"The table": given}, names))
        if schema.kind == "image" and names[0] not in table.rows:
            table.rows = table.rows.rename(columns={"image": names[0]})
        sources.require(table.rows, names)
        return table

    def predict(self, table: pd.DataFrame) -> pd.DataFrame:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return self.task.predict(self.saved, self.config, table)

    def evaluate(self, table: pd.DataFrame, label: str) -> dict[str, Any]:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return self.task.evaluate(self.saved, self.config, table, label)

    def out_of_range(self, table: pd.DataFrame) -> RowMask:
        scaling = self.saved.card.get("scaling")
        return out_of_range.rows(table, self.saved.schema, scaling, self.config.data)


def open_model(
    folder: str | Path,
    site: str | None,
    model: str | Builder | None,
    overrides: Iterable[str] = (),
    **functions: Any,
) -> OpenModel:
    """The arguments are those of `sealfed.predict`, and the loss and metrics of `evaluate`."""
    place = _model_folder(Path(folder), site)
    card, schema = _card(place / CARD)
    saved = SavedModel(place, card, schema, model, **functions)
    tasks = registry.tasks()
    task = next((task for task in tasks[1:] if task.saved(saved)), tasks[0])
    return OpenModel(saved, task, Config.changed(task.prediction_settings(saved), overrides))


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
