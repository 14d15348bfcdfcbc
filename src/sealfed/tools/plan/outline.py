"""Planning for a language model. Unless it is small and local, only its config.json is read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import numpy as np
import pandas as pd
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from sealfed.base.arrays import Tensors
from sealfed.config.settings import Config, DataConfig
from sealfed.data.examples import Examples
from sealfed.learning import training
from sealfed.learning.language import forms
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.calibration import Activations
from sealfed.learning.language.corpus import Corpus
from sealfed.learning.language.passages import Passage, Passages
from sealfed.learning.language.trainer import LoraTrainer
from sealfed.learning.pretrained import quantization
from sealfed.learning.pretrained.source import ModelSource, head_of, loading
from sealfed.runtime.study import Study, StudyDraft
from sealfed.tools.plan.dry_run import StandIn
from sealfed.tools.plan.estimator import Estimator

_LARGEST_TO_LOAD = 10**9  # Bytes of weights.
_LETTERS_TO_A_TOKEN = 4


class LanguageEstimator(Estimator):
    timed_rows = 8

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._from_config_alone = not is_small_and_local(
            config.model.name or "", config.model.revision
        )
        if self._from_config_alone:
            self.stand_in = ConfigOnlyStandIn

    def draft(self, dry_config: Config) -> StudyDraft:
        if not self._from_config_alone:
            return super().draft(dry_config)
        draft = super().draft(dry_config.updated("train", device="cpu"))
        use_config_only(cast(Corpus, draft.local_data), self.config)
        return draft

    def pace(self, study: Study, trainer: Any, data: Sequence[Examples]) -> tuple[float, float]:
        if not self._from_config_alone:
            return super().pace(study, trainer, data)
        token = seconds_for_a_token(trainer, training.device(self.config.train.device))
        row = token * float(np.mean(_lengths(study)))
        return 2 * self.config.train.batch_size * row, row

    def memory(self, study: Study, trainer: Any) -> dict[str, Any]:
        trainer.weights.load(study.start.shared | study.start.personal)
        longest = max(_lengths(study))
        found = size(trainer, self.config, longest)
        return found | {"tokens": longest, "from_config_alone": self._from_config_alone}


ESTIMATOR = LanguageEstimator


def _lengths(study: Study) -> list[int]:
    sites: Any = study.sites.values()
    return [len(row.tokens) for site in sites for row in site.train.rows]


def is_small_and_local(name: str, revision: str | None = None) -> bool:
    """Whether the model is small and already on this machine, so that it can be timed."""
    file = Path(name, "model.safetensors")
    if not Path(name).is_dir():
        with loading("model.name", name):
            cached = huggingface_hub.try_to_load_from_cache(name, file.name, None, revision)
            file = Path(str(cached))
    return file.is_file() and file.stat().st_size < _LARGEST_TO_LOAD


def use_config_only(corpus: Corpus, config: Config) -> None:
    source = replace(ModelSource.of(config), device=torch.device("cpu"))
    corpus.base = base = _ShapesOnly.sized(source, None, config)
    vars(corpus)["encoder"] = _LengthGuesser(corpus.form, base.max_length)


class ConfigOnlyStandIn(StandIn):
    """It cannot run the model, so every layer looks alike to it and gets the full quota."""

    def check_examples(self, examples: Examples) -> None:
        pass

    def observe(self, state: Tensors, examples: Examples, rows: int) -> Activations:
        layers = self.adapter.layers
        norms = {name: np.ones(layer.in_features) for name, layer in layers.items()}
        return Activations([np.eye(4)], dict.fromkeys(layers, 0), norms)


def size(trainer: LoraTrainer, config: Config, longest: int) -> dict[str, int]:
    """Parameters, and bytes of memory for training on a batch of the longest examples."""
    network, width = trainer.network, trainer.base.source.dtype.itemsize
    # A quantized weight holds two values in each of its elements.
    packed = sum(weight.numel() for weight in trainer.adapter.unquantized())
    parameters = packed + sum(parameter.numel() for parameter in network.parameters())
    trained = sum(parameter.numel() for parameter in trainer.adapter.parameters.values())
    in_linear = sum(inputs * outputs for inputs, outputs in _linear(trainer))
    quantized = in_linear if config.model.quantization == "nf4" else 0
    saved = round(quantized * (width - quantization.BYTES_A_WEIGHT))
    text = network.config.get_text_config()
    tokens = longest * min(config.train.batch_size, config.train.micro_batch_size or 2**20)
    # Backward keeps about one value for each output of a linear layer, and as many again as the
    # model is wide for each normalisation, rotation and adapter.
    kept = sum(outputs for _, outputs in _linear(trainer)) * 1.5
    kept += (6 * text.num_hidden_layers) * text.hidden_size
    if config.train.gradient_checkpointing:
        kept = kept / text.num_hidden_layers + text.hidden_size * text.num_hidden_layers
    logits = 0 if network.get_output_embeddings() is None else 3 * 4 * text.vocab_size
    memory = {
        "weights": (parameters - trained) * width - saved,
        "adapter": trained * 4 * (4 if config.train.optimizer == "adamw" else 3),
        "activations": round(tokens * (kept * width + logits)),
    }
    return {"parameters": parameters - trained, **memory, "memory": sum(memory.values())}


def seconds_for_a_token(trainer: LoraTrainer, device: torch.device) -> float:
    """Forward, from this machine's speed at multiplying matrices. Backward takes as long again."""
    square = torch.ones(1024, 1024, dtype=trainer.base.source.dtype, device=device)
    float((square @ square)[0, 0])
    started = time.perf_counter()
    float((square @ square @ square)[0, 0])
    products = sum(inputs * outputs for inputs, outputs in _linear(trainer))
    return (time.perf_counter() - started) / (2 * 1024**3) * products


def _linear(trainer: LoraTrainer) -> list[tuple[int, int]]:
    """The inputs and outputs of each frozen linear layer."""
    modules = trainer.network.base_model.modules()
    layers = [e for e in modules if not any(each.requires_grad for each in e.parameters())]
    usual = [(e.in_features, e.out_features) for e in layers if isinstance(e, nn.Linear)]
    return usual + [(each.nx, each.nf) for each in layers if isinstance(each, Conv1D)]


class _ShapesOnly(BaseModelInfo):
    def load(self, outputs: int | None) -> tuple[Any, list[str]]:
        """Each frozen weight is one zero, seen through a stride of 0."""
        kind = transformers.AutoModelForCausalLM
        if outputs:
            kind = transformers.AutoModelForSequenceClassification
        with loading("model.name", self.source.name), torch.device("meta"):
            model = kind.from_config(self.source.settings(outputs), trust_remote_code=False)
        head = head_of(model) if outputs else []
        zeros: dict[torch.Tensor, nn.Parameter] = {}
        for path, module in model.named_modules():
            for name, old in [*module.named_parameters(recurse=False)]:
                zero = torch.zeros((), dtype=self.source.dtype).expand(old.shape)
                zero = zero.contiguous() if path.split(".")[0] in head else zero
                setattr(module, name, zeros.setdefault(old, nn.Parameter(zero)))
            for name, old in [*module.named_buffers(recurse=False)]:
                setattr(module, name, torch.zeros((), dtype=old.dtype).expand(old.shape))
        return model, head


@dataclass
class _LengthGuesser:
    """Passages of about the right length."""

    form: DataConfig
    limit: int

    def passages(self, table: pd.DataFrame, labels: Any) -> Passages:
        columns = table[forms.needed(self.form)].astype(str)
        letters = sum(columns[name].str.len().fillna(0).to_numpy(int) for name in columns)
        blank = np.zeros(self.limit, np.int32)
        lengths = np.clip(np.asarray(letters) // _LETTERS_TO_A_TOKEN, 1, self.limit)
        return Passages([Passage(blank[:length], blank[:length]) for length in lengths])
