"""Writing or classifying with a saved adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed.config import Config
from sealfed.data import sources
from sealfed.data.outputs import classes
from sealfed.language import setup
from sealfed.language.classifier import Classifier


def predict(place: Path, card: Mapping[str, Any], rows: Any) -> pd.DataFrame:
    settings = card["language"]
    model = settings["model"] | {"adapter": place.resolve()}
    config = Config(**settings | {"model": model})
    if isinstance(rows, str):
        table = sources.read(rows, card["features"], config.data.columns, as_text=True)
    else:
        table = sources.joined({"The table": sources.from_python(rows)}, card["features"])
    base, encoder = setup.open_base(config, config.data)
    with torch.random.fork_rng(devices=[]):
        tuner = setup.load_tuner(config, base, card["labels"])
    if isinstance(tuner, Classifier):
        passages = encoder.passages(table, np.zeros(len(table)))
        return classes(tuner.logits(passages, torch.arange(len(table))), card["labels"])
    return pd.DataFrame({"prediction": tuner.write(encoder.prompts(table))})
