"""A causal model's logits at chosen positions, with no work spent on the others."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from sealfed.learning.language.passages import model_inputs

_WORTHWHILE = 0.2  # The share of a batch's tokens that a second pass must save.


def at(network: Any, tokens: torch.Tensor, wanted: torch.Tensor, pad: int) -> torch.Tensor:
    """A row for each true in `wanted`. Tokens are padded on the right."""
    inputs: dict[str, Any] = model_inputs(tokens, pad) | {"use_cache": False}
    if (shared := _common_prefix(tokens, wanted)) and (cache := _plain_cache(network)) is not None:
        # Rows from one template share a prefix. It runs once, and gradients flow through it.
        network.base_model(input_ids=tokens[:1, :shared], cache=cache, use_cache=True)
        cache.batch_repeat_interleave(len(tokens))
        rest, wanted = inputs["input_ids"][:, shared:], wanted[:, shared:]
        inputs |= {"input_ids": rest, "cache": cache, "use_cache": True}
    # The output layer is the largest, and a prompt's logits would fill the memory.
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: states[0][wanted][None]):
        logits: torch.Tensor = network(**inputs).logits[0]
    return logits.float()


def _common_prefix(tokens: torch.Tensor, wanted: torch.Tensor) -> int:
    apart = (tokens != tokens[0]).any(0) | wanted.any(0)
    shared = int(apart.int().argmax())
    return shared if shared * (len(tokens) - 1) >= _WORTHWHILE * tokens.numel() else 0


def _plain_cache(network: Any) -> Any:
    """An empty cache, if the model's is one of keys and values that can be copied for each row."""
    takes = "cache" in inspect.signature(network.forward).parameters
    if not takes or (network.training and network.is_activation_checkpointing):
        return None
    cache = DynamicCache(config=network.config)
    return cache if all(type(layer) is DynamicLayer for layer in cache.layers) else None
