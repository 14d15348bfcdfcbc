"""Trains a few of a layer's weights, while the weight itself stays frozen and shared."""

import math
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sealfed.learning.pretrained import sparse_state

_ATTRIBUTE = sparse_state.SPARSE.removeprefix(".")


class SparseChange:
    """Adds to a LoRA layer's output what a sparse change of its weight would."""

    def __init__(self, layer: Any, name: str, seed: int, count: int) -> None:
        self._layer, first = layer, next(iter(layer.lora_A.values())).weight
        self._shape = layer.out_features, *first.shape[1:]
        places = sparse_state.mask(seed, name, math.prod(self._shape), count)
        self._places = torch.from_numpy(places).to(first.device)
        self._hook = layer.register_forward_hook(self._added)

    def load(self, values: torch.Tensor) -> None:
        setattr(self._layer, _ATTRIBUTE, nn.Parameter(values.to(self._places.device, copy=True)))

    def remove(self) -> None:
        self._hook.remove()
        delattr(self._layer, _ATTRIBUTE)

    def _added(self, layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        # The dense form is built again for the backward pass, so only one layer's exists at a time.
        change: torch.Tensor = checkpoint(
            self._applied,
            inputs[0],
            getattr(layer, _ATTRIBUTE),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        return output + change.to(output.dtype)

    def _applied(self, inputs: torch.Tensor, values: torch.Tensor) -> Any:
        flat = inputs.new_zeros(math.prod(self._shape))
        weight = flat.scatter(0, self._places, values.to(flat)).view(self._shape)
        if isinstance(base := self._layer.get_base_layer(), nn.Conv2d):
            return base._conv_forward(inputs, weight, None)
        return nn.functional.linear(inputs, weight)
