"""A base model and its tokeniser, by Hub id or folder. None of their code or pickles is run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers

from sealfed.base.errors import ConfigError, SealfedError, explain
from sealfed.config.settings import ModelConfig

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
# Otherwise transformers asks a service on the Hub to convert a model that has only pickles.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")

_MAX_LENGTH = 512


@dataclass(frozen=True)
class BaseModelInfo:
    """What is known of a model before its weights are loaded."""

    name: str
    tokenizer: Any
    context: int  # The most tokens that it takes,
    max_length: int  # and that an example may have.
    dtype: torch.dtype

    @classmethod
    def open(cls, config: ModelConfig, device: torch.device) -> "BaseModelInfo":
        name = config.name or ""
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        with loading("model.name", name):
            settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if set(tokenizer("a b c").input_ids) <= set(tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files. Save the tokenizer beside the model.")
        return cls.sized(name, tokenizer, settings, config, device)

    @classmethod
    def sized(
        cls, name: str, tokenizer: Any, settings: Any, config: ModelConfig, device: torch.device
    ) -> "BaseModelInfo":
        positions = getattr(settings.get_text_config(), "max_position_embeddings", None)
        most = getattr(tokenizer, "model_max_length", sys.maxsize)
        context = min(most, positions or most)
        narrow = config.dtype == "bfloat16" or (
            config.dtype == "auto"
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        length = min(config.max_length or _MAX_LENGTH, context)
        return cls(name, tokenizer, context, length, torch.bfloat16 if narrow else torch.float32)

    @property
    def pad(self) -> int:
        known = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return int(next(token for token in known if token is not None))

    def load(self, outputs: int | None) -> tuple[Any, list[str]]:
        """The causal model, or a classifier with `outputs`, and the modules that make its head."""
        kind, options = transformers.AutoModelForCausalLM, {}
        if outputs:
            kind = transformers.AutoModelForSequenceClassification
            options = {"num_labels": outputs, "ignore_mismatched_sizes": True}
        with loading("model.name", self.name):
            settings = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            if not outputs and type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise _not_causal(self.name)
            model, report = kind.from_pretrained(
                self.name,
                dtype=self.dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
        fresh = {key.rpartition(".")[0] for key in report["missing_keys"]}
        head = head_of(model)
        inner = sorted(name for name in fresh if name.split(".")[0] not in head)
        # A classifier's pooler may be new. Anything else that is would be frozen noise.
        if missing := [name for name in inner if "pooler" not in name] if outputs else fresh:
            raise ConfigError(f'"{self.name}" has no weights for "{min(missing)}".')
        if not outputs:
            _require_causal(model, self.name)
            return model, []
        model.config.get_text_config().pad_token_id = self.pad
        return model, head + inner


def head_of(model: Any) -> list[str]:
    children = model.named_children()
    return [
        name for name, each in children if each is not model.base_model and [*each.parameters()]
    ]


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Turns a failure into our error, and keeps transformers' reports off the terminal."""
    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except SealfedError:
        raise
    except Exception as error:
        raise ConfigError(f'{key} is "{name}", which cannot be loaded. {explain(error)}') from error
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


@torch.no_grad()
def _require_causal(model: Any, name: str) -> None:
    """transformers gives an encoder such as BERT a causal head, and it then sees its answers."""
    first, second = model(torch.tensor([[5, 6], [5, 7]])).logits[:, 0].float()
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise _not_causal(name)


def _not_causal(name: str) -> ConfigError:
    return ConfigError(
        f'"{name}" is not a causal language model, so it cannot learn to write. '
        "To train it as a classifier, set data.text and data.label."
    )
