"""The built-in models, and how a user's own is built."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sealfed.base.errors import ConfigError, explain
from sealfed.config import plugins
from sealfed.data.schema import Schema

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


def leaf_celeba(shape: Shape, classes: int) -> nn.Module:
    """LEAF's model: 31,202 parameters at 84×84 with two classes."""
    channels, height, width = _image(shape)
    body = nn.Sequential()
    for inputs in (channels, 32, 32, 32):
        pool = nn.MaxPool2d(2, ceil_mode=True)
        body.extend([nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), pool, nn.ReLU()])
    features = 32 * math.ceil(height / 16) * math.ceil(width / 16)
    return _classifier(body.append(nn.Flatten()), nn.Linear(features, classes))


def lstm(vocabulary: int, classes: int) -> nn.Module:
    return _classifier(_LstmEncoder(vocabulary, 32, layers=1, pooled=True), nn.Linear(32, classes))


def leaf_sent140(vocabulary: int, classes: int) -> nn.Module:
    """LEAF's model: 174,786 parameters and the embedding, which here is learnt and not GloVe's."""
    body = nn.Sequential(_LstmEncoder(vocabulary, 100, layers=2, pooled=False), nn.Linear(100, 128))
    return _classifier(body, nn.Linear(128, classes))


class _LstmEncoder(nn.Module):
    """From token ids, padded with 0, to an LSTM's last state or to the mean of its states."""

    def __init__(self, vocabulary: int, width: int, layers: int, pooled: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width, padding_idx=0)
        # Most words are rare, and at the usual size their random start outweighs what they learn.
        self.embedding.weight.data *= 0.1
        self.lstm, self.pooled = nn.LSTM(width, width, layers, batch_first=True), pooled

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        lengths = words.count_nonzero(1).clamp(min=1)[:, None]
        states: torch.Tensor = self.lstm(self.embedding(words[:, : lengths.max()]))[0]
        places = torch.arange(1, states.shape[1] + 1, device=words.device)
        shares = (places <= lengths) / lengths if self.pooled else places == lengths
        return (states * shares[..., None]).sum(1)


BUILT_IN: dict[str, Builder] = {
    "mlp": mlp,
    "cnn": cnn,
    "lstm": lstm,
    "leaf-femnist": leaf_femnist,
    "leaf-celeba": leaf_celeba,
    "leaf-sent140": leaf_sent140,
}


def resolve(source: str | Builder) -> Builder:
    found = BUILT_IN.get(source) or plugins.load(source) if isinstance(source, str) else source
    if not callable(found):
        raise ConfigError(f"A model is an nn.Module or a function that builds one, not {found!r}.")
    return (lambda: found) if isinstance(found, nn.Module) else found


def takes(builder: Builder, argument: str) -> bool:
    return argument in inspect.signature(builder).parameters


def build(builder: Builder, schema: Schema, options: Mapping[str, Any] | None = None) -> nn.Module:
    """The builder gets `shape`, `classes` and `vocabulary` if it takes them, and model.options."""
    options = copy.deepcopy(dict(options or {}))
    if builder in BUILT_IN.values() and not schema.shape:
        raise ConfigError("A built-in model takes one tensor as its input. Pass your own model.")
    if builder in BUILT_IN.values() and takes(builder, "vocabulary") != (schema.kind == "text"):
        raise ConfigError("Text needs the model lstm or leaf-sent140, and those take nothing else.")
    if schema.classes is None and takes(builder, "classes") and "classes" not in options:
        raise ConfigError(
            "The model is a classifier, but the targets are not class numbers. "
            "Give integer targets, or pass your own model and loss."
        )
    offered: dict[str, object] = {"shape": schema.shape, "classes": schema.classes}
    offered |= {"vocabulary": schema.vocabulary} if schema.vocabulary else {}
    arguments = {name: value for name, value in offered.items() if takes(builder, name)}
    arguments |= {"options": options} if takes(builder, "options") else options
    try:
        model = builder(**arguments)
        # The builder may hand out an object that its owner still uses.
        model = copy.deepcopy(model)
    except Exception as error:
        raise ConfigError(f"The model cannot be built. {explain(error)}") from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model's builder gave a {type(model).__name__}, not an nn.Module.")
    return model


def default_name(schema: Schema) -> str:
    return "lstm" if schema.kind == "text" else "cnn" if len(schema.shape) == 3 else "mlp"


def _classifier(body: nn.Module, head: nn.Module) -> nn.Module:
    model = nn.Sequential(OrderedDict(body=body, head=head))
    # On a CPU, convolution and pooling are faster in this order of memory.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def _image(shape: Shape) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise ConfigError(
            "A convolutional model needs images of shape (channels, height, width), 4×4 or larger, "
            f'but an example has shape {shape}. Use model.name = "mlp".'
        )
    return shape


def _convolutions(shape: Shape, first: int, second: int) -> tuple[nn.Sequential, int]:
    channels, height, width = _image(shape)
    layers = nn.Sequential()
    for inputs, outputs in ((channels, first), (first, second)):
        layers.extend([nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()])
    return layers.append(nn.Flatten()), second * (height // 4) * (width // 4)
