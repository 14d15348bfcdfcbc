"""A pretrained language model and its tokenizer."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.learning.pretrained.source import ModelSource

_MAX_LENGTH = 512


@dataclass(frozen=True)
class BaseModelInfo:
    """What is known of a model before its weights are loaded."""

    source: ModelSource
    tokenizer: Any
    context: int  # The most tokens that it takes,
    max_length: int  # and that an example may have.

    @classmethod
    def open(cls, config: Config) -> Self:
        source = ModelSource.of(config)
        tokenizer = source.open(transformers.AutoTokenizer)
        if set(tokenizer("a b c").input_ids) <= set(tokenizer.all_special_ids):
            raise ConfigError(
                f'"{source.name}" has no tokenizer files. Save the tokenizer beside the model.'
            )
        return cls.sized(source, tokenizer, config)

    @classmethod
    def sized(cls, source: ModelSource, tokenizer: Any, config: Config) -> Self:
        positions = getattr(source.settings().get_text_config(), "max_position_embeddings", None)
        most = getattr(tokenizer, "model_max_length", sys.maxsize)
        context = min(most, positions or most)
        return cls(source, tokenizer, context, min(config.model.max_length or _MAX_LENGTH, context))

    @property
    def pad(self) -> int:
        known = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return int(next(token for token in known if token is not None))

    def load(self, outputs: int | None) -> tuple[Any, list[str]]:
        """The causal model, or a classifier with `outputs`, and the modules that make its head."""
        if outputs:
            model, head = self.source.load(transformers.AutoModelForSequenceClassification, outputs)
            model.config.get_text_config().pad_token_id = self.pad
            return model, head
        if type(self.source.settings()) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise _not_causal(self.source.name)
        model, _ = self.source.load(transformers.AutoModelForCausalLM)
        _require_causal(model, self.source.name)
        return model, []

    def save_preprocessor(self, place: Path) -> None:
        """The tokenizer and its chat template."""
        # Several named templates would need a subfolder, so they go into the tokenizer's config.
        has_one_template = not isinstance(self.tokenizer.chat_template, dict)
        self.tokenizer.save_pretrained(place, save_jinja_files=has_one_template)


@torch.no_grad()
def _require_causal(model: Any, name: str) -> None:
    """transformers gives an encoder such as BERT a causal head, and it then sees its answers."""
    tokens = torch.tensor([[5, 6], [5, 7]], device=model.device)
    first, second = model(tokens).logits[:, 0].float()
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise _not_causal(name)


def _not_causal(name: str) -> ConfigError:
    return ConfigError(
        f'"{name}" is not a causal language model, so it cannot learn to write. '
        "To train it as a classifier, set data.text and data.label."
    )
