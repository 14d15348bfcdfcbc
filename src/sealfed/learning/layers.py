"""What a model's layers do: which of them are frozen, and the order in which they run."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def frozen(model: nn.Module) -> list[nn.Module]:
    """The layers that stay in evaluation mode while the model trains.

    These are normalisation layers with running statistics, if they have nothing to train or were
    put in evaluation mode one by one, and all of a frozen part that is in evaluation mode.
    """

    def search(layer: nn.Module, parent: nn.Module, is_frozen: bool) -> Iterator[nn.Module]:
        # A layer without parameters follows the part of the model that it belongs to.
        if parameters := list(layer.parameters()):
            is_frozen = not any(parameter.requires_grad for parameter in parameters)
        if tracks_statistics(layer):
            if is_frozen or (parent.training and not layer.training):
                yield layer
        elif is_frozen and model.training and not layer.training:
            yield layer
        for child in layer.children():
            yield from search(child, layer, is_frozen)

    return list(search(model, model, False))


def tracks_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._NormBase) and layer.track_running_stats


class ParameterUse(TorchFunctionMode):
    """As a context manager, lists each use of a parameter in `order`, by the parameter's name.

    Hooks on modules would miss a parameter that is used outside its module's `forward`.
    """

    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters}
        self.order: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # Reading a parameter's shape or type is no use of it.
        if any(isinstance(each, torch.Tensor) for each in _flattened([result])):
            given = map(id, _flattened([*args, *(kwargs or {}).values()]))
            self.order += [self._names[key] for key in given if key in self._names]
        return result


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]
