"""A model's files, by Hub id or folder. No code that came with them or from the Hub is run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import huggingface_hub.constants
import torch
import transformers

from sealfed.base.errors import ConfigError, SealfedError, explain
from sealfed.config.settings import Config
from sealfed.learning import training
from sealfed.learning.pretrained import quantization

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
# Otherwise transformers asks a service on the Hub to convert a model that has only .bin files,
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
# and fetches compiled kernels for some architectures.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
quantization.import_without_hub_kernels()

_NOT_ONLY_TENSORS = (
    "Its .bin file is damaged, or holds more than tensors. Such a file can run code, so it was "
    "not opened. Use another copy of the model."
)


@dataclass(frozen=True)
class ModelSource:
    """Which model to load, and in what precision."""

    name: str
    revision: str | None  # The commit, for a model on the Hub.
    dtype: torch.dtype
    quantization: str
    device: torch.device

    @classmethod
    def of(cls, config: Config) -> Self:
        model, device = config.model, training.device(config.train.device)
        name, commit = model.name or "", None
        if Path(name).is_dir():
            name = str(Path(name).resolve())
        else:
            # A branch can move while a run loads its files, or before its adapter is used.
            with loading("model.name", name):
                file = transformers.utils.cached_file(name, "config.json", revision=model.revision)
                commit = Path(file).parent.name
        narrow = model.dtype == "bfloat16" or (
            model.dtype == "auto"
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        dtype = torch.bfloat16 if narrow else torch.float32
        return cls(name, commit, dtype, model.quantization, device)

    def open(self, kind: Any, **options: Any) -> Any:
        """`kind.from_pretrained`, for a config, a tokenizer, an image processor or a model."""
        with loading("model.name", self.name):
            return kind.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )

    def settings(self, outputs: int | None = None) -> Any:
        """The model's config, or that of a classifier with so many outputs."""
        settings = self.open(transformers.AutoConfig)
        if outputs:
            settings.num_labels = outputs
        # Either may name a kernel on the Hub.
        settings._experts_implementation = None
        if settings._attn_implementation != "eager":
            settings._attn_implementation = None
        return settings

    def load(self, kind: Any, outputs: int | None = None) -> tuple[Any, list[str]]:
        """The model, and with `outputs` the modules that make its head."""
        if self.quantization == "none":
            model, head = self._load(kind, outputs, dtype=self.dtype)
        else:
            model, head = self._quantized(kind, outputs)
        quantization.keep_trainable(model)
        return model, head

    def as_settings(self, config: Config) -> dict[str, Any]:
        """The keys of [model] that load the same model again."""
        chosen = config.model.model_dump(include={"dtype", "quantization"})
        return chosen | {"name": self.name, "revision": self.revision}

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def _quantized(self, kind: Any, outputs: int | None) -> tuple[Any, list[str]]:
        quantization.require(self.device)
        # In their own dtype the weights are only mapped from their files, and take no memory.
        with torch.random.fork_rng(devices=[]):
            stored, head = self._load(kind, outputs, dtype="auto")
        settings = quantization.nf4(self.dtype, skipped=[*head_of(stored), *head])
        model, _ = self._load(
            kind,
            outputs,
            dtype=self.dtype,
            quantization_config=settings,
            device_map={"": self.device},
        )
        quantization.note_originals(model, stored)
        return model, head

    def _load(self, kind: Any, outputs: int | None, **options: Any) -> tuple[Any, list[str]]:
        model, report = self.open(
            kind,
            config=self.settings(outputs),
            weights_only=True,
            ignore_mismatched_sizes=bool(outputs),
            output_loading_info=True,
            **options,
        )
        fresh = {key.rpartition(".")[0] for key in report["missing_keys"]}
        head = head_of(model) if outputs else []
        inner = sorted(name for name in fresh if name.split(".")[0] not in head)
        # A classifier's pooler may be new. Anything else that is would be frozen noise.
        if missing := [name for name in inner if not (outputs and "pooler" in name)]:
            raise ConfigError(f'"{self.name}" has no weights for "{min(missing)}".')
        return model, head + inner


class Base(Protocol):
    """A pretrained model of text or of images, with what prepares its inputs."""

    @property
    def source(self) -> ModelSource: ...

    def load(self, outputs: int | None) -> tuple[Any, list[str]]:
        """The model, and with `outputs` the modules that make its head."""

    def save_preprocessor(self, place: Path) -> None:
        """Write what transformers needs to prepare the model's inputs."""


def head_of(model: Any) -> list[str]:
    """The modules with parameters that lie outside the base model."""
    children = model.named_children()
    return [
        name for name, each in children if each is not model.base_model and [*each.parameters()]
    ]


def enable_checkpointing(model: Any, config: Config) -> None:
    """If train.gradient_checkpointing asks for it."""
    if config.train.gradient_checkpointing:
        try:
            model.activation_checkpointing_enable({"use_reentrant": False})
        except ValueError as error:
            raise ConfigError(f"Remove train.gradient_checkpointing. {error}") from None


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Turns a failure into our error, and keeps transformers' reports off the terminal."""
    try:
        with quiet():
            yield
    except SealfedError:
        raise
    except Exception as error:
        # torch's own message for a pickle explains how to switch the check off.
        is_pickle = type(error).__name__ == "UnpicklingError"
        reason = _NOT_ONLY_TENSORS if is_pickle else explain(error)
        raise ConfigError(f'{key} is "{name}", which cannot be loaded. {reason}') from error


@contextmanager
def quiet() -> Iterator[None]:
    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
