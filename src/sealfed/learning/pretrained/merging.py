"""A tuned model as one that transformers loads alone."""

from typing import Any

import torch
from torch import nn

from sealfed.config.settings import Config
from sealfed.data.schema import Schema
from sealfed.learning.pretrained import quantization
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.pretrained.source import ModelSource, head_of


def merged(adapter: Adapter, config: Config, outputs: int | None) -> Any:
    """An unquantized base with the adapter added to its weights. The adapter is used up."""
    network = adapter.network
    if config.model.quantization != "none":
        # The adapter was trained, and scored, on the rounded weights.
        quantized, _ = ModelSource.of(config).load(type(network), outputs)
        quantization.copy_rounded(quantized, network)
    output = network.get_output_embeddings()
    if output in adapter.layers.values():
        # If this weight is tied to the input embeddings, they must not change with it.
        output.base_layer.weight = nn.Parameter(output.base_layer.weight.clone(), False)
        network.config.tie_word_embeddings = False
        network.config.get_text_config().tie_word_embeddings = False
    return adapter.model.merge_and_unload()


@torch.no_grad()
def name_outputs(model: Any, schema: Schema) -> None:
    """Give a classifier its labels, and make a regression's output be in the label's own unit."""
    names = list(map(str, schema.labels or [schema.label]))
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: index for index, name in enumerate(names)}
    model.config.problem_type = "regression" if schema.target else "single_label_classification"
    if not schema.target:
        return
    mean, std = schema.target
    inside = (each for name in head_of(model) for each in model.get_submodule(name).modules())
    for layer in inside:
        if isinstance(layer, nn.Linear) and layer.out_features == 1:
            layer.weight *= std
            if layer.bias is not None:
                layer.bias.mul_(std).add_(mean)
            else:  # A decoder's head has no bias, so its user adds the mean.
                model.config.label_offset = mean
