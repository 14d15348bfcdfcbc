"""Exports a tuned pretrained model as a folder that transformers loads, with no adapter."""

import tempfile
from pathlib import Path
from typing import Any, cast

import torch

from sealfed.base.errors import ConfigError
from sealfed.base.files import writing
from sealfed.learning.language import forms
from sealfed.learning.pretrained.source import Base, quiet
from sealfed.learning.pretrained.task import PretrainedTask
from sealfed.learning.vision.backbone import Backbone, forward_options
from sealfed.tools.export import card_parts
from sealfed.tools.export.card_parts import code
from sealfed.tools.saved_model import OpenModel

_CARD = "README.md"
_LICENCE = "- The licence of the base model applies to this one too.\n"


def write(opened: OpenModel, out: Path) -> Path:
    """Returns the path of the model card."""
    if out.suffix.lower() == ".onnx":
        raise ConfigError(f'A pretrained model is exported as a folder, not as "{out.name}".')
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is in use. Name a new or empty folder.")
    with torch.random.fork_rng(devices=[]):
        model, base = cast(PretrainedTask, opened.task).merged(opened.saved, opened.config)
    lines = [card_parts.origin(opened), *_usage(opened, model, base), *card_parts.training(opened)]
    card = "\n".join(["# Model card", *lines, card_parts.LIMITS + _LICENCE])
    with writing(out), quiet():
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.resolve().parent) as temporary:
            draft = Path(temporary, "model")
            model.save_pretrained(draft)
            base.save_preprocessor(draft)
            (draft / _CARD).write_text(card, encoding="utf-8")
            out.mkdir(exist_ok=True)
            for file in list(draft.iterdir()):
                file.replace(out / file.name)
    return out / _CARD


def _usage(opened: OpenModel, model: Any, base: Base) -> list[str]:
    data, schema = opened.config.data, opened.saved.schema
    lines = [f"Load it with `transformers.{type(model).__name__}.from_pretrained`."]
    if isinstance(base, Backbone):
        lines.append("Prepare its images with this folder's `AutoImageProcessor`.")
        lines += [f"Call it with `{name}=True`." for name in forward_options(model, base)]
    elif forms.is_chat(data):
        lines.append("Ask it through the tokenizer's `apply_chat_template`.")
    elif data.response:
        lines.append(
            f"Its prompts were {code(data.prompt)}, with a line break after any that "
            "did not end in white space, and with no space at the end."
        )
    else:
        lines.append(f"Its input was {', '.join(map(code, data.text or [data.prompt or '']))}.")
    if schema.target:
        lines.append(f"Its one output is {code(schema.label)}, in that column's unit.")
    if offset := getattr(model.config, "label_offset", None):
        lines.append(f"Add {offset:.8g} to that output: it is `label_offset` in config.json.")
    return lines
