"""The loss and scores of an ordinary model, which maps a batch of inputs to outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sealfed import training
from sealfed.config import TrainConfig
from sealfed.data.examples import Examples
from sealfed.training import Scores, Sums, Trainer
from sealfed.weights import Weights

Loss = Callable[[Any, torch.Tensor], torch.Tensor]

_SCORING_BATCH = 128


class Supervised(Trainer):
    def __init__(self, model: nn.Module, config: TrainConfig, loss: Loss | None) -> None:
        super().__init__(Weights(model.to(training.device(config.device))), config)
        self._loss: Loss = loss or nn.functional.cross_entropy
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self._dtype = next(iter(self.weights.parameters.values())).dtype

    def losses(self, examples: Examples, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in self._split(rows, self._config.micro_batch_size or len(rows)):
            inputs, targets = self._place(examples, part)
            loss = self._loss(self.model(inputs), targets)
            yield loss if len(part) == len(rows) else loss * (len(part) / len(rows))

    def _sums(self, examples: Examples, rows: torch.Tensor, final: bool) -> Sums:
        sums = {"count": len(rows), "loss": 0.0, "classified": 0, "correct": 0}
        size = self._config.micro_batch_size or max(_SCORING_BATCH, self._config.batch_size)
        for part in filter(len, rows.split(size)):
            inputs, targets = self._place(examples, part)
            outputs = self.model(inputs)
            sums["loss"] += float(self._loss(outputs, targets)) * len(part)
            if _are_class_scores(outputs, targets):
                sums["classified"] += len(part)
                sums["correct"] += int((outputs.argmax(1) == targets).sum())
        return sums

    def _scores(self, sums: Mapping[str, float], loss: float | None) -> Scores:
        return {"accuracy": sums["correct"] / sums["classified"] if sums["classified"] else None}

    def _place(self, examples: Examples, rows: torch.Tensor) -> list[torch.Tensor]:
        return [
            tensor.to(self.device, self._dtype if tensor.is_floating_point() else tensor.dtype)
            for tensor in examples.batch(rows)
        ]


def _are_class_scores(outputs: Any, targets: torch.Tensor) -> bool:
    one_label_each = targets.ndim == 1 and not targets.is_floating_point()
    matrix = isinstance(outputs, torch.Tensor) and outputs.ndim == 2
    return one_label_each and matrix and outputs.shape[1] > 1
