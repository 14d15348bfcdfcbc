"""Local training and scoring. One trainer, and so one live model, serves all simulated sites."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch
from torch import nn

from sealfed.config import TrainConfig
from sealfed.data.examples import Examples
from sealfed.errors import ConfigError
from sealfed.state import Tensors
from sealfed.weights import Weights

Loss = Callable[[Any, torch.Tensor], torch.Tensor]

_SCORING_BATCH = 128


@dataclass(frozen=True)
class Score:
    """Sums over test examples, so that scores add up across sites."""

    examples: float = 0.0
    loss: float = 0.0
    classified: float = 0.0
    correct: float = 0.0
    diverged: float = 0.0

    def report(self) -> dict[str, float | None] | None:
        if not self.examples:
            return None
        return {
            "loss": None if self.diverged else self.loss / self.examples,
            "accuracy": self.correct / self.classified if self.classified else None,
        }


class Trainer:
    def __init__(self, model: nn.Module, config: TrainConfig, loss: Loss | None) -> None:
        self.device = _device(config.device)
        self.model = model.to(self.device)
        self.weights = Weights(self.model)
        self._config = config
        self._loss: Loss = loss or nn.functional.cross_entropy
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self._dtype = next(iter(self.weights.parameters.values())).dtype
        self._normalises = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()
        )

    def seed(self, seed: int) -> None:
        # torch.manual_seed also prepares each kind of accelerator, which takes milliseconds.
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def train(
        self,
        start: Tensors,
        examples: Examples,
        epochs: int | None = None,
        lr: float | None = None,
        anchor: Tensors | None = None,
        pull: float = 0.0,
    ) -> Tensors:
        """Train from `start` with a new optimiser, on loss + pull / 2 * |weights - anchor|²."""
        self.weights.load(start)
        self.model.train()
        optimizer = self._optimizer(self._config.lr if lr is None else lr)
        tethers = [
            (parameter, anchor[name].to(parameter))
            for name, parameter in self.weights.parameters.items()
            if anchor and pull and name in anchor
        ]
        for rows in self._batches(len(examples), epochs):
            optimizer.zero_grad()
            inputs, targets = self._place(examples, rows)
            self._loss(self.model(inputs), targets).backward()
            for parameter, target in tethers:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad.add_(parameter.detach() - target, alpha=pull)
            optimizer.step()
        return self.weights.read(start)

    @torch.no_grad()
    def score(self, state: Tensors, examples: Examples) -> Score:
        self.weights.load(state)
        self.model.eval()
        loss = classified = correct = 0.0
        size = max(_SCORING_BATCH, self._config.batch_size)
        for start in range(0, len(examples), size):
            rows = torch.arange(start, min(start + size, len(examples)))
            inputs, targets = self._place(examples, rows)
            outputs = self.model(inputs)
            loss += float(self._loss(outputs, targets)) * len(rows)
            if _are_class_scores(outputs, targets):
                classified += len(rows)
                correct += float((outputs.argmax(1) == targets).sum())
        finite = abs(loss) < torch.finfo(torch.float32).max
        return Score(len(examples), loss if finite else 0.0, classified, correct, not finite)

    @torch.no_grad()
    def rehearse(self, examples: Examples) -> None:
        """Raise now whatever the model and the loss would raise on these examples."""
        self.model.eval()
        inputs, targets = self._place(examples, examples.trial_rows())
        float(self._loss(self.model(inputs), targets))

    def _optimizer(self, lr: float) -> torch.optim.Optimizer:
        config, parameters = self._config, list(self.weights.parameters.values())
        if config.optimizer == "adamw":
            return torch.optim.AdamW(parameters, lr, weight_decay=config.weight_decay)
        return torch.optim.SGD(
            parameters, lr, momentum=config.momentum, weight_decay=config.weight_decay
        )

    def _batches(self, size: int, epochs: int | None) -> Iterator[torch.Tensor]:
        steps = None if epochs else self._config.steps
        passes = count() if steps else range(epochs or self._config.epochs or 1)
        return islice(chain.from_iterable(self._epoch(size) for _ in passes), steps)

    def _epoch(self, size: int) -> list[torch.Tensor]:
        batches = list(torch.randperm(size).split(self._config.batch_size))
        # Batch normalisation cannot train on a last batch of one.
        if self._normalises and len(batches[-1]) == 1:
            batches[-2:] = [torch.cat(batches[-2:])]
        return batches

    def _place(self, examples: Examples, rows: torch.Tensor) -> list[torch.Tensor]:
        return [
            tensor.to(self.device, self._dtype if tensor.is_floating_point() else tensor.dtype)
            for tensor in examples.batch(rows)
        ]


def _are_class_scores(outputs: Any, targets: torch.Tensor) -> bool:
    one_label_each = targets.ndim == 1 and not targets.is_floating_point()
    matrix = isinstance(outputs, torch.Tensor) and outputs.ndim == 2
    return one_label_each and matrix and outputs.shape[1] > 1


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f'train.device is "{name}", which cannot be used: {reason}') from None
