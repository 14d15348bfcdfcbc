"""The built-in models, and how a user's own is built."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn

from sealfed import plugins
from sealfed.errors import ConfigError, explain

Builder = Callable[..., nn.Module]
Shape = tuple[int, ...]


def mlp(shape: Shape, classes: int) -> nn.Module:
    body = nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    )
    return _classifier(body, nn.Linear(200, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    """222,078 parameters on FEMNIST."""
    body, width = _convolutions(shape, 16, 32)
    return _classifier(body.extend([nn.Linear(width, 128), nn.ReLU()]), nn.Linear(128, classes))


def leaf_femnist(shape: Shape, classes: int) -> nn.Module:
    """LEAF's model (Caldas et al. 2018): 6,603,710 parameters, of which 52,096 are the body's."""
    body, width = _convolutions(shape, 32, 64)
    head = nn.Sequential(nn.Linear(width, 2048), nn.ReLU(), nn.Linear(2048, classes))
    return _classifier(body, head)


BUILT_IN: dict[str, Builder] = {"mlp": mlp, "cnn": cnn, "leaf-femnist": leaf_femnist}


def resolve(source: str | Builder) -> Builder:
    found = BUILT_IN.get(source) or plugins.load(source) if isinstance(source, str) else source
    if not callable(found):
        raise ConfigError(f"A model is an nn.Module or a function that builds one, not {found!r}.")
    return (lambda: found) if isinstance(found, nn.Module) else found


def takes(builder: Builder, argument: str) -> bool:
    return argument in inspect.signature(builder).parameters


def build(builder: Builder, shape: Shape, classes: int | None) -> nn.Module:
    """The builder is passed `shape` and `classes` if it has arguments of those names."""
    if classes is None and takes(builder, "classes"):
        raise ConfigError(
            "The model is a classifier, but the targets are not class numbers. "
            "Give integer targets, or pass your own model and loss."
        )
    offered = {"shape": shape, "classes": classes}
    try:
        model = builder(**{name: value for name, value in offered.items() if takes(builder, name)})
        # The builder may hand out an object that its owner still uses.
        model = copy.deepcopy(model)
    except Exception as error:
        raise ConfigError(f"The model cannot be built. {explain(error)}") from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model's builder gave a {type(model).__name__}, not an nn.Module.")
    return model


def default_name(shape: Shape) -> str:
    return "cnn" if len(shape) == 3 else "mlp"


def _classifier(body: nn.Module, head: nn.Module) -> nn.Module:
    model = nn.Sequential(OrderedDict(body=body, head=head))
    # On a CPU, convolution and pooling are faster in this order of memory.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def _convolutions(shape: Shape, first: int, second: int) -> tuple[nn.Sequential, int]:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise ConfigError(
            "A convolutional model needs images of shape (channels, height, width), 4×4 or larger, "
            f'but an example has shape {shape}. Use model.name = "mlp".'
        )
    channels, height, width = shape
    layers = nn.Sequential()
    for inputs, outputs in ((channels, first), (first, second)):
        layers.extend([nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()])
    return layers.append(nn.Flatten()), second * (height // 4) * (width // 4)
