"""Putting a PEFT adapter on a base model: a new one, or one that was saved."""

import logging
from typing import Any

import peft
from torch import nn
from transformers.pytorch_utils import Conv1D

from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config.settings import ModelConfig
from sealfed.learning.pretrained.source import loading

log = logging.getLogger(__name__)

_QUERY_AND_VALUE = ("q_proj", "v_proj", "q_lin", "v_lin", "query", "value")
_FUSED_IN_MAMBA = ["out_proj", "dt_proj"]
# These leave the base model's weights as they were.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_PLAIN = (
    "use_dora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)


def new(model: Any, head: list[str], settings: ModelConfig) -> Any:
    """A PEFT model with a new adapter. By default it targets PEFT's usual layers for the model."""
    linear = _adaptable(model, head)
    endings = sorted({name.rpartition(".")[2] for name in linear})
    inside = set(model.base_model.modules())
    convolutions = {each for each in inside if isinstance(each, nn.Conv2d)}
    # Convolutions are adapted unasked only in a network that has nothing else.
    if not (inside - convolutions).isdisjoint(linear.values()):
        inside -= convolutions
    every = sorted({name.rpartition(".")[2] for name in linear if linear[name] in inside})
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(
        model.config.model_type, _QUERY_AND_VALUE
    )
    targets = [
        name for t in settings.targets or () for name in (every if t == "all-linear" else [t])
    ]
    targets = targets or [name for name in every if name in usual] or every
    for target in targets:
        if not any(_matches(name, [target]) for name in linear):
            raise ConfigError(
                f'model.targets names "{target}", which is no linear layer that LoRA can adapt.'
                f"{suggestion(target, endings)} The model has {', '.join(endings)}."
            )
    if any("expert" in name and each.ndim == 3 for name, each in model.named_parameters()):
        # PEFT takes a short name such as "up_proj" for the fused experts too.
        with_parents = {".".join(name.split(".")[-2:]) for name in linear}
        longer = [name for name in with_parents if _matches(name, targets)]
        targets = sorted({*longer, *(name for name in targets if "." in name)})
        if settings.targets:
            log.warning("The routed experts are no linear layers, and stay as they are.")
    elif any(linear[name] in convolutions for name in linear if _matches(name, targets)):
        # Grouped convolutions, which are left out, end in the same names.
        targets = [name for name in linear if _matches(name, targets)]
    config = peft.LoraConfig(
        task_type=_task_type(model, head),
        target_modules=targets,
        lora_dropout=settings.lora_dropout or 0.0,
        modules_to_save=head or None,
        fan_in_fan_out=any(isinstance(linear[n], Conv1D) for n in linear if _matches(n, targets)),
    )
    with loading("model.targets", ", ".join(targets)):
        return peft.get_peft_model(model, config)


def saved(model: Any, head: list[str], settings: ModelConfig) -> Any:
    """With a saved adapter. PEFT's own loader only warns of tensors that do not fit."""
    if settings.targets:
        raise ConfigError("model.adapter brings its own targets. Remove model.targets.")
    name = settings.adapter or ""
    with loading("model.adapter", name):
        stored = peft.load_peft_weights(name, "cpu")  # It opens a .bin file as weights only.
        config = peft.PeftConfig.from_pretrained(name)
        _require_plain(config, name)
        if (config.task_type == "SEQ_CLS") != (_task_type(model, head) == "SEQ_CLS"):
            raise ValueError(f"it is for the task {config.task_type}, and the data is for another.")
        config.inference_mode, config.base_model_name_or_path = False, None
        config.init_lora_weights = True
        if settings.lora_dropout is not None:
            config.lora_dropout = settings.lora_dropout
        adapted = peft.get_peft_model(model, config)
        expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        shapes = [{key: t.shape for key, t in state.items()} for state in (stored, expected)]
        if mismatched := shapes[0].items() ^ shapes[1].items():
            raise ValueError(
                f'its tensors do not fit the model, starting with "{min(mismatched)[0]}".'
            )
        peft.set_peft_model_state_dict(adapted, stored)
    return adapted


def is_adaptable(layer: nn.Module) -> bool:
    """Whether the layer multiplies by one matrix."""
    return isinstance(layer, nn.Linear | Conv1D) or (
        isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.padding_mode == "zeros"
    )


def _task_type(model: Any, head: list[str]) -> str | None:
    """PEFT has none for images."""
    if model.main_input_name == "pixel_values":
        return None
    return "SEQ_CLS" if head else "CAUSAL_LM"


def _adaptable(model: Any, head: list[str]) -> dict[str, nn.Module]:
    """The linear layers outside the head, less those whose weight a Mamba block reads directly."""
    mixers = {name for name, module in model.named_modules() if hasattr(module, "A_log")}
    return {
        name: module
        for name, module in model.named_modules()
        if is_adaptable(module)
        and not _matches(name, head)
        and not (_matches(name, _FUSED_IN_MAMBA) and name.rpartition(".")[0] in mixers)
    }


def _require_plain(config: Any, name: str) -> None:
    if config.peft_type != "LORA":
        unsupported = ["peft_type"]
    else:
        unsupported = [option for option in _NOT_PLAIN if getattr(config, option)]
        if config.bias != "none":
            unsupported.append("bias")
        if config.init_lora_weights not in _PLAIN_INITS:
            unsupported.append("init_lora_weights")
    if unsupported:
        raise ConfigError(
            f"The adapter {name} has {unsupported[0]} = {getattr(config, unsupported[0])}, so it "
            "is not plain LoRA and has no mean. Merge it into the model, and name the result in "
            "model.name."
        )


def _matches(name: str, endings: list[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)
