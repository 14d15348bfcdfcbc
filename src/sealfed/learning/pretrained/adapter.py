"""One live PEFT adapter that takes on any rank, so that all sites share one frozen base model."""

import copy
from pathlib import Path
from typing import Any, Self

import peft
import torch
from peft.tuners import lora
from torch import nn

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.lowrank import A, B
from sealfed.config.settings import Config
from sealfed.learning.layers import tracks_statistics
from sealfed.learning.pretrained import attach, lora_state, quantization, sparse_state
from sealfed.learning.pretrained.source import Base
from sealfed.learning.pretrained.sparse_change import SparseChange
from sealfed.learning.pretrained.sparse_state import SPARSE
from sealfed.learning.weights import Snapshot, Weights

_PREFIX, _ACTIVE = "base_model.model.", "default"
_MOST_COPIED = 2**26  # Frozen values, in a snapshot.


class Adapter(Weights):
    """Reads and loads the form that `lora_state` describes. It trains in float32 on any base.

    A convolution counts as a matrix with a column for each input channel and place in its kernel.
    """

    file = "adapter_model.safetensors"

    def __init__(self, model: Any, config: Config, base: Base, outputs: int | None) -> None:
        self.model: Any = model
        self._settings, self._seed = config.method, config.seed
        self._sparse: dict[str, SparseChange] = {}
        self._base, self._outputs = base, outputs
        self._peft_config = model.peft_config[_ACTIVE]
        self.network = model.get_base_model()
        modules = self.network.named_modules()
        self.layers = {name: each for name, each in modules if isinstance(each, lora.LoraLayer)}
        for name, layer in self.layers.items():
            if not attach.is_adaptable(layer.get_base_layer()) or layer.lora_variant:
                raise ConfigError(f'The adapter on "{name}" is not plain LoRA on a linear layer.')
        self.parameters = self._trainable()
        self.frozen_layers = list(filter(tracks_statistics, self.network.modules()))
        for parameter in self.parameters.values():
            parameter.data = parameter.data.float()
        self.aliases, self.buffers = {name: [name] for name in self.parameters}, []

    @classmethod
    def on(cls, base: Base, config: Config, outputs: int | None) -> Self:
        """Load the base model, with model.adapter or else a new adapter."""
        network, head = base.load(outputs)
        model = (attach.saved if config.model.adapter else attach.new)(network, head, config.model)
        return cls(model.to(base.source.device), config, base, outputs)

    def read(self, loaded: Tensors | None = None) -> Tensors:
        state = {name: live.detach().to("cpu", copy=True) for name, live in self.parameters.items()}
        for name, layer in self.layers.items():
            state[name + A] = state[name + A].flatten(1)
            state[name + B] = state[name + B].flatten(1) * layer.scaling[_ACTIVE]
        return state

    def load(self, state: Tensors) -> None:
        scale, _ = self._scale(lora_state.rank(state))
        for name, layer in self.layers.items():
            layer.scaling[_ACTIVE] = scale
            for module, values in (
                (layer.lora_A, state[name + A]),
                (layer.lora_B, state[name + B]),
            ):
                factor = module[_ACTIVE]
                factor.weight = nn.Parameter(
                    _shaped(values, factor.weight).to(factor.weight, copy=True)
                )
            layer.lora_B[_ACTIVE].weight.data /= scale
            self._load_sparse(name, state.get(name + SPARSE))
        self.parameters = self._trainable()
        for name, live in lora_state.head(dict(self.parameters)).items():
            live.detach().copy_(state[name])

    def snapshot(self) -> Snapshot:
        """A second copy of a large base may not fit, and it runs only transformers' own code."""
        frozen = [each for each in self.model.parameters() if not each.requires_grad]
        is_large = sum(each.numel() for each in frozen) > _MOST_COPIED
        return Snapshot(self.model, uncopied=frozen if is_large else ())

    def unquantized(self) -> dict[torch.Tensor, torch.Tensor]:
        return quantization.originals(self.model)

    def gradients(self) -> Tensors:
        found = super().gradients()
        for name, layer in self.layers.items():
            found[name + A] = found[name + A].flatten(1)
            found[name + B] = found[name + B].flatten(1) / layer.scaling[_ACTIVE]
        return found

    def export(self, state: Tensors) -> Tensors:
        """PEFT's state dict. A layer too narrow for the rank is filled up with zeros."""
        state = sparse_state.folded(state, self._seed)
        rank, stored = lora_state.rank(state), dict(state)
        for name in self.layers:
            a, b = state[name + A], state[name + B] / self._scale(rank)[0]
            stored[name + A] = nn.functional.pad(a, (0, 0, 0, rank - len(a)))
            stored[name + B] = nn.functional.pad(b, (0, rank - len(a)))
            for key in (name + A, name + B):
                stored[key] = _shaped(stored[key], self.parameters[key])
        return {_PREFIX + name: stored[name].clone().contiguous() for name in self.aliases}

    def module(self, state: Tensors) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            base, _ = self._base.load(self._outputs)
            model: nn.Module = peft.get_peft_model(base.cpu(), self._config_of(state))
        peft.set_peft_model_state_dict(model, self.export(state))
        return model

    def save(self, state: Tensors, place: Path) -> None:
        super().save(state, place)
        config = self._config_of(state)
        config.inference_mode, config.revision = True, self._base.source.revision
        config.save_pretrained(place)
        self._base.save_preprocessor(place)

    def _load_sparse(self, name: str, values: torch.Tensor | None) -> None:
        if values is None:
            if name in self._sparse:
                self._sparse.pop(name).remove()
            return
        if name not in self._sparse:
            self._sparse[name] = SparseChange(self.layers[name], name, self._seed, len(values))
        self._sparse[name].load(values)

    def _scale(self, rank: int) -> tuple[float, float]:
        """The scale, and the alpha that gives it."""
        divisor = rank**0.5 if self._settings.rslora else rank
        alpha = self._settings.alpha or 2 * divisor
        return alpha / divisor, int(alpha) if alpha % 1 == 0 else alpha

    def _config_of(self, state: Tensors) -> Any:
        config = copy.deepcopy(self._peft_config)
        config.r = lora_state.rank(state)
        config.lora_alpha, config.use_rslora = self._scale(config.r)[1], self._settings.rslora
        config.rank_pattern, config.alpha_pattern = {}, {}
        return config

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {
            name.replace(".modules_to_save", "").replace(f".{_ACTIVE}.", "."): parameter
            for name, parameter in self.network.named_parameters()
            if parameter.requires_grad
        }


def _shaped(matrix: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With the axes of the weight's kernel, if it has one."""
    return matrix.reshape(len(matrix), -1, *weight.shape[2:])
