"""Predicting with a saved supervised model."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from sealfed.base.errors import ConfigError, DataError
from sealfed.config.settings import Config
from sealfed.data import file_data, predictions, scaling
from sealfed.learning import losses, models, training
from sealfed.learning.task import SavedModel

_VALUES_AT_ONCE, _FEWEST_ROWS = 2**17, 4


def load(saved: SavedModel) -> nn.Module:
    place, schema = saved.folder, saved.schema
    source = saved.replacement or saved.card["model"]
    if source is None:
        raise ConfigError(
            "This run's model came from Python. Give it again, with --model or model=."
        )
    options = saved.card.get("own_code", {}).get("model", {}).get("options")
    return with_weights(models.build(models.resolve(source), schema, options), place)


def with_weights(network: nn.Module, place: Path) -> nn.Module:
    try:
        network.load_state_dict(safetensors.torch.load_file(place / "model.safetensors"))
    except (RuntimeError, SafetensorError) as error:
        raise DataError(
            f"The weights in {place} cannot be loaded into the model. {error}"
        ) from None
    return network.eval()


class Pipeline(nn.Module):
    """The scaling, the network and its outputs' conversion as one module, for export."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.network, self._schema = load(saved), saved.schema
        # The exporter traces tensors, but the tails have to be read as plain numbers.
        self._scale: dict[str, Any] = {
            name: np.array(values) if name == "tails" else torch.tensor(values)
            for name, values in (saved.card["scaling"] or {}).items()
        }

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        batch = scaling.standardise(self._scale, inputs) if self._scale else inputs
        outputs: torch.Tensor = self.network(batch.to(next(self.network.parameters()).dtype))
        if self._schema.target:
            moments = torch.tensor(self._schema.target, dtype=torch.float64)
            return outputs.double().reshape(-1, 1) * moments[1] + moments[0]
        return losses.two_classes(outputs).float().softmax(1)[:, : len(self._schema.labels or [])]


def predict(
    saved: SavedModel, config: Config, table: pd.DataFrame, network: nn.Module | None = None
) -> pd.DataFrame:
    schema, moments = saved.schema, saved.card["scaling"]
    network = (load(saved) if network is None else network).to(training.device(config.train.device))
    inputs = file_data.inputs_for(schema, table, config.data).encoded(schema, warn=True)
    scale = {name: torch.tensor(values) for name, values in (moments or {}).items()}
    weight, parts = next(network.parameters()), []
    at_once = max(_FEWEST_ROWS, _VALUES_AT_ONCE // math.prod(schema.shape))
    for rows in torch.arange(len(table)).split(at_once):
        batch = scaling.standardise(scale, inputs(rows)) if scale else inputs(rows)
        parts.append(
            network(batch.to(weight if batch.is_floating_point() else weight.device)).cpu()
        )
    if schema.target:
        return predictions.quantities(torch.cat(parts), *schema.target)
    return predictions.classes(losses.two_classes(torch.cat(parts)), schema.labels or [])
