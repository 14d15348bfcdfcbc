"""Predicting with a tuned image model, or making it one that transformers loads alone."""

from typing import Any

import pandas as pd

from sealfed.config.settings import Config
from sealfed.learning import prediction
from sealfed.learning.pretrained import merging
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.pretrained.source import ModelSource
from sealfed.learning.task import SavedModel
from sealfed.learning.vision.backbone import Backbone, Logits


def predict(saved: SavedModel, config: Config, table: pd.DataFrame) -> pd.DataFrame:
    backbone = _backbone(saved, config)
    if config.model.adapter:
        network = Adapter.on(backbone, config, saved.schema.classes).network
    else:
        network = _whole(saved, backbone)
    return prediction.predict(saved, config, table, Logits(network, backbone).eval())


def merged(saved: SavedModel, config: Config) -> tuple[Any, Backbone]:
    backbone = _backbone(saved, config.updated("model", quantization="none"))
    if config.model.adapter:
        adapter = Adapter.on(backbone, config, saved.schema.classes)
        model = merging.merged(adapter, config, saved.schema.classes).to(backbone.source.dtype)
    else:
        model = _whole(saved, backbone)
    merging.name_outputs(model, saved.schema)
    return model, backbone


def _backbone(saved: SavedModel, config: Config) -> Backbone:
    scaling, size = saved.card["scaling"], list(saved.schema.shape[1:])
    return Backbone(ModelSource.of(config), size, scaling["mean"], scaling["std"])


def _whole(saved: SavedModel, backbone: Backbone) -> Any:
    return prediction.with_weights(backbone.unadapted(saved.schema.classes, "all"), saved.folder)
