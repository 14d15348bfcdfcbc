"""A frozen base in 4-bit NormalFloat through bitsandbytes, as in QLoRA (arXiv 2305.14314)."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

from sealfed.base.errors import ConfigError

BYTES_A_WEIGHT = 0.516  # Four bits, a byte for each block of 64, and a float for 256 of those.

_SAMPLE = 4  # Values of each weight that are kept as they were.


def import_without_hub_kernels() -> None:
    """If it is installed. PEFT imports it for any adapter, and it would fetch and run a kernel."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels


def require(device: torch.device) -> None:
    if not find_spec("bitsandbytes"):
        raise ConfigError(
            "model.quantization needs bitsandbytes. In sealfed's source folder, run: "
            "pip install '.[quantization]'"
        )
    if device.type == "mps":
        raise ConfigError(
            "On Apple's GPUs bitsandbytes fetches code from the Hub. "
            'Remove model.quantization, or set train.device = "cpu".'
        )


def nf4(dtype: torch.dtype, skipped: list[str]) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, evaluation repacks a layer for a kernel that has no backward pass."""
    for layer in filter(_is_quantized, model.modules()):
        vars(layer)["support_avx512bf16_for_cpu"] = False


def note_originals(model: nn.Module, stored: nn.Module) -> None:
    """Keep each weight's first values, by which sites tell that they have the same model."""
    for name, layer in model.named_modules():
        if _is_quantized(layer):
            weight = stored.get_parameter(f"{name}.weight").detach()
            vars(layer)["original_start"] = weight.flatten()[:_SAMPLE].clone()


def originals(model: nn.Module) -> dict[Any, torch.Tensor]:
    """For each quantized weight, the values that `note_originals` kept."""
    layers = (layer for layer in model.modules() if "original_start" in vars(layer))
    return {layer.weight: vars(layer)["original_start"] for layer in layers}


def copy_rounded(quantized: nn.Module, model: Any) -> None:
    """Give the model, which may have an adapter, the values that its quantized twin holds."""
    dequantize = import_module("bitsandbytes.functional").dequantize_4bit
    for name, layer in quantized.named_modules():
        if _is_quantized(layer):
            weight, target = layer.get_parameter("weight"), model.get_submodule(name)
            target = getattr(target, "base_layer", target)
            values = dequantize(weight, vars(weight)["quant_state"])
            # GPT-2's layers hold their weights transposed.
            target.weight.data = (
                values if isinstance(target, nn.Linear) else values.T
            ).contiguous()


def _is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and hasattr(layer.weight, "quant_state")
