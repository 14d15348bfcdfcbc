"""The built-in models and methods, and how other names are told from them."""

import os
import re
from pathlib import Path

TEXT_MODELS = ("lstm", "leaf-sent140")
MODELS = ("mlp", "cnn", "leaf-femnist", "leaf-celeba", *TEXT_MODELS)
WHOLE_MODEL_METHODS = ("fedavg", "finetune", "fedper", "ditto", "nbafl")
ADAPTER_METHODS = ("lora", "cka-lora", "she-lora", "hetlora", "ffa-lora")
METHODS = ("local", *WHOLE_MODEL_METHODS, *ADAPTER_METHODS, "maskcrypt")
SELECTIVE_METHODS = ("cka-lora", "she-lora", "maskcrypt")
DIGITS = "sklearn://digits"

_PLUGIN = re.compile(r"(.+\.py):(\w+)")
# The Hub gives every new model an owner. Only these early families have ids without one.
_OWNERLESS = re.compile(
    r"(albert|(distil|camem)?bert|(distil|xlm-)?roberta|xlnet)-(base|x*large)(-[\w-]+)?"
    r"|gpt2(-medium|-large|-xl)?|distilgpt2|openai-gpt|ctrl|transfo-xl-wt103"
    r"|t5-(small|base|large|3b|11b)|xlm-[cm]lm-[\w-]+",
    re.IGNORECASE,
)


def plugin_parts(name: str) -> tuple[Path, str] | None:
    """The file and the name in it, if `name` has the form "file.py:function"."""
    match = _PLUGIN.fullmatch(name)
    return (Path(match[1]), match[2]) if match else None


def is_pretrained(name: object) -> bool:
    """Whether this is a Hub id or a model's folder. Any other unknown word names no model."""
    if not isinstance(name, str) or name in MODELS or name.endswith(".py") or plugin_parts(name):
        return False
    if "/" in name or "\\" in name or _OWNERLESS.fullmatch(name):
        return True
    return os.path.isdir(name)  # noqa: PTH112
