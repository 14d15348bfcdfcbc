"""A model's state as plain tensors, which is the form in which methods handle it."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically
from sealfed.learning import layers


class Snapshot:
    """A model's parameters, buffers and attributes as they are now.

    Values are copied, since a write through `.data` leaves no trace in a tensor's version counter.
    Tensors in `uncopied` are too large for that, so a change to one is refused.
    """

    def __init__(self, model: nn.Module, uncopied: Iterable[torch.Tensor] = ()) -> None:
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table))
            for module in model.modules()
            for table in (vars(module), module._parameters, module._buffers, module._modules)
        ]
        values = (value for _, saved in self._tables for value in saved.values())
        self._storage = {each: each.data for each in values if isinstance(each, torch.Tensor)}
        self._versions = {tensor: tensor._version for tensor in uncopied}
        self._copies = [
            (data, data.clone())
            for each, data in self._storage.items()
            if each not in self._versions
        ]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.clear()
            table.update(saved)
        for tensor, data in self._storage.items():
            tensor.data = data
        for data, values in self._copies:
            # An expanded tensor, such as a model's position ids, cannot be written to.
            if data.layout != torch.strided or 0 not in data.stride():
                data.copy_(values)
            elif data.numel():
                first = tuple(slice(None) if stride else slice(1) for stride in data.stride())
                data[first].copy_(values[first])
        if any(tensor._version != version for tensor, version in self._versions.items()):
            raise ConfigError(
                "The base model changes its own frozen weights as it runs, which no noise would "
                "cover. Use another model, or remove [privacy]."
            )


class Weights:
    """The parameters that train and the buffers that can change. Tied tensors appear once.

    They are read out on the CPU, in float32 or wider: bfloat16 would lose most of a small update.
    """

    file = "model.safetensors"
    is_private = False
    constants: Sequence[str] = ()  # The buffers of frozen layers, and after `make_private` all.
    new_head: Sequence[nn.Parameter] = ()  # Of a pretrained model that is tuned whole.
    frozen_layers: Sequence[nn.Module] = ()
    order_of_use: Sequence[str] = ()  # Of the parameters in a forward pass, once it is traced.

    def __init__(self, model: nn.Module, freeze_statistics: bool = True) -> None:
        self.model = model
        self.aliases: dict[str, list[str]] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.frozen_layers = layers.frozen(model) if freeze_statistics else []
        self.constants = []
        fixed = {id(each) for layer in self.frozen_layers for each in layer.buffers(recurse=False)}
        first_names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
                raise ConfigError(f'The model\'s "{name}" is not a tensor of real numbers.')
            # A buffer that starts with infinities is a mask, not a statistic.
            is_parameter = isinstance(tensor, nn.Parameter)
            if id(tensor) in fixed:
                self.constants.append(name)
            elif tensor.requires_grad if is_parameter else tensor.isfinite().all():
                first = first_names.setdefault(id(tensor), name)
                self.aliases.setdefault(first, []).append(name)
                if isinstance(tensor, nn.Parameter):
                    self.parameters[first] = tensor
        if not self.parameters:
            raise ConfigError("The model has no parameters to train.")
        self.buffers = [name for name in self.aliases if name not in self.parameters]

    def training_mode(self, frozen: Collection[str] = ()) -> None:
        """As `model.train()`, except for frozen layers and those whose tensors are in `frozen`."""
        self.model.train()
        for layer in self.frozen_layers:
            layer.training = False
        owners = {name.rpartition(".")[0] for name in frozen}
        for name, layer in self.model.named_modules() if owners else ():
            if name in owners and layers.tracks_statistics(layer):
                layer.training = False

    def make_private(self) -> None:
        """From now on only the optimiser changes the model, as differential privacy assumes.

        Buffers become constants, which are never sent, so no rounding or noise reaches them.
        """
        self.is_private, self.constants, self.buffers = True, [*self.constants, *self.buffers], []
        self.aliases = {name: self.aliases[name] for name in self.parameters}

    def unquantized(self) -> dict[torch.Tensor, torch.Tensor]:
        """For each quantized parameter, its first values as they were before."""
        return {}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Under differential privacy, undo whatever the block does to the model."""
        snapshot = self.snapshot() if self.is_private else None
        try:
            yield
        finally:
            if snapshot:
                snapshot.restore()

    def read(self, loaded: Tensors | None = None) -> Tensors:
        """A copy. Given what was `loaded`, it keeps the low bits that the model could not hold."""
        state = {}
        for name, live in self._live().items():
            narrow = live.is_floating_point() and live.element_size() < 4
            dtype = torch.float32 if narrow else live.dtype
            state[name] = live.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            if narrow and loaded:
                state[name] += loaded[name] - loaded[name].to(live.dtype)
        return state

    def load(self, state: Tensors) -> None:
        for name, live in self._live().items():
            live.copy_(state[name])

    def gradients(self) -> Tensors:
        return {
            name: torch.zeros(p.shape) if p.grad is None else p.grad.to_dense().float().cpu()
            for name, p in self.parameters.items()
        }

    def export(self, state: Tensors) -> Tensors:
        """A whole state dict, with frozen tensors and every name of a tied one."""
        known = {alias: state[name] for name, names in self.aliases.items() for alias in names}
        return {
            name: known.get(name, live).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, live in self.model.state_dict().items()
        }

    def module(self, state: Tensors) -> nn.Module:
        """A new model on the CPU."""
        model = copy.deepcopy(self.model).cpu()
        model.load_state_dict(self.export(state))
        model.zero_grad()
        return model

    def save(self, state: Tensors, place: Path) -> None:
        write_atomically(
            place / self.file, safetensors.torch.save(self.export(state), {"format": "pt"})
        )

    def _live(self) -> Tensors:
        if not self.buffers:
            return {name: parameter.detach() for name, parameter in self.parameters.items()}
        # Looked up afresh, since a module may replace a buffer instead of changing it.
        state = self.model.state_dict()
        return {name: state[name] for name in self.aliases}
