"""The activations of an adapted model's layers on a few of a site's own rows."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sealfed.base.arrays import Tensors

_MOST_TOKENS = 512  # For CKA, whose work grows with their square.
_BLOCK = re.compile(r".*?\.\d+(?=\.)")


@dataclass(frozen=True)
class Activations:
    outputs: list[NDArray[Any]]  # Tokens × features, for each transformer block.
    block_of: dict[str, int]
    input_norms: dict[str, NDArray[Any]]  # Over tokens, for each feature of each adapted module.


@torch.no_grad()
def observe(trainer: Any, state: Tensors, examples: Any, rows: int) -> Activations:
    """Rows run one by one, so there is no padding. Each one's first token is an outlier."""
    trainer.adapter.load(state)
    network, layers = trainer.network.eval(), trainer.adapter.layers
    owners = {
        name: network.get_submodule(block) if (block := block_of(name)) else network.base_model
        for name in layers
    }
    outputs: dict[Any, list[torch.Tensor]] = {block: [] for block in owners.values()}
    squares = {layer: torch.zeros(layer.in_features).double() for layer in layers.values()}
    chosen = examples.at(torch.randperm(len(examples))[:rows])
    latest: dict[Any, torch.Tensor] = {}

    def note_input(layer: Any, inputs: Any) -> None:
        squares[layer] += _tokens(inputs[0]).square().sum(0).cpu()

    def note_output(block: Any, inputs: Any, output: Any) -> None:
        tokens = _tokens(output if isinstance(output, torch.Tensor) else output[0])
        stride = max(1, -(-len(tokens) * len(chosen) // _MOST_TOKENS))
        latest[block] = tokens[::stride].to("cpu", copy=True)

    with ExitStack() as hooks, trainer.precision():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(note_input))
        for block in outputs:
            hooks.enter_context(block.register_forward_hook(note_output))
        for row in chosen:
            network.base_model(torch.from_numpy(row.tokens).to(trainer.device, torch.int64)[None])
            for block, tokens in latest.items():
                outputs[block].append(tokens)
    return Activations(
        [np.concatenate([part.numpy() for part in parts]) for parts in outputs.values()],
        {name: list(outputs).index(block) for name, block in owners.items()},
        {name: squares[layer].sqrt().numpy() for name, layer in layers.items()},
    )


def block_of(layer: str) -> str:
    """The name of the transformer block that a layer is in, if any."""
    return block[0] if (block := _BLOCK.match(layer)) else ""


def _tokens(states: torch.Tensor) -> torch.Tensor:
    """Some models, and any pooler, pass a matrix with no axis for the batch."""
    return (states[0, 1:] if states.ndim == 3 else states[len(states) > 1 :]).float()
