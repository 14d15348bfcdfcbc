"""A pretrained image model, and the size and normalisation that its inputs need."""

import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.learning.layers import tracks_statistics
from sealfed.learning.pretrained.source import ModelSource, head_of

_PROBE_SIDE = 512


def is_image_model(config: Config) -> bool:
    kind = type(ModelSource.of(config).settings())
    reads_text = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return kind in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and not reads_text


@dataclass(frozen=True)
class Backbone:
    source: ModelSource
    size: list[int]  # Height and width.
    mean: list[float]  # Of red, green and blue, on a scale from 0 to 255.
    std: list[float]

    @classmethod
    def open(cls, config: Config) -> Self:
        """Image processors state these in many ways, so they are read off plain images."""
        source = ModelSource.of(config)
        processor = source.open(transformers.AutoImageProcessor)
        if getattr(processor, "do_flip_channel_order", False):
            raise ConfigError(f'"{source.name}" takes BGR images. Use a model that takes RGB.')
        plain = [Image.new("RGB", (_PROBE_SIDE,) * 2, colour) for colour in ("black", "white")]
        pixels = np.asarray(processor(plain, return_tensors="np")["pixel_values"], np.float64)
        height, width = pixels.shape[2:]
        black, white = pixels[:, :, height // 2, width // 2]
        std = 255 / (white - black)
        size = (2 * config.data.image_size)[:2] if config.data.image_size else [height, width]
        return cls(source, size, (-black * std).round(3).tolist(), std.round(3).tolist())

    def load(self, outputs: int | None) -> tuple[Any, list[str]]:
        return self.source.load(transformers.AutoModelForImageClassification, outputs)

    def unadapted(self, outputs: int | None, tune: str) -> Any:
        """The model with "all" of it to train, or only its "head". Small steps need float32."""
        model, _ = replace(self, source=replace(self.source, dtype=torch.float32)).load(outputs)
        model.requires_grad_(tune == "all")
        for name in head_of(model):
            model.get_submodule(name).requires_grad_()
        # A site's few small batches would spoil the statistics that the weights were trained with.
        for layer in filter(tracks_statistics, model.train().modules()):
            layer.eval()
        return model

    def save_preprocessor(self, place: Path) -> None:
        """An image processor that prepares images as the run did: stretched, and never cropped."""
        settings = {
            "image_processor_type": "ViTImageProcessor",
            "do_convert_rgb": True,
            "size": {"height": self.size[0], "width": self.size[1]},
            "resample": int(Image.Resampling.BILINEAR),
            "image_mean": [value / 255 for value in self.mean],
            "image_std": [value / 255 for value in self.std],
        }
        (place / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))


class Logits(nn.Module):
    """Maps standardised images to the model's outputs, as the models of other tasks do."""

    def __init__(self, network: Any, backbone: Backbone) -> None:
        super().__init__()
        self.network, self._source = network, backbone.source
        self._options = forward_options(network, backbone)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with self._source.precision():
            logits: torch.Tensor = self.network(images, **self._options).logits
        return logits.float()


def forward_options(network: Any, backbone: Backbone) -> dict[str, bool]:
    """A vision transformer must be told to fit its position embeddings to another size."""
    side = getattr(network.config, "image_size", None)
    takes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    return {"interpolate_pos_encoding": True} if takes and backbone.size != [side] * 2 else {}
