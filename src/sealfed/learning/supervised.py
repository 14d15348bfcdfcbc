"""The loss and scores of an ordinary model, which maps a batch of inputs to outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sealfed.base.errors import ConfigError
from sealfed.config.settings import TrainConfig
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning import metrics, training
from sealfed.learning.training import Scores, Sums, Trainer
from sealfed.learning.weights import Weights

Loss = Callable[[Any, torch.Tensor], torch.Tensor]

_SCORING_BATCH = 128


class Supervised(Trainer):
    def __init__(
        self, model: nn.Module, config: TrainConfig, loss: Loss | None, schema: Schema
    ) -> None:
        super().__init__(Weights(model.to(training.device(config.device))), config, schema)
        if loss and config.class_weights:
            raise ConfigError(
                "train.class_weights is for the built-in loss. Weigh classes in yours."
            )
        self._target, self.loss_by_row = schema.target, loss is None
        self._loss: Loss = loss or (_huber if schema.target else nn.functional.cross_entropy)
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self._dtype = next(iter(self.weights.parameters.values())).dtype
        self._classes = 0  # Set by `check_examples`, so a site with no test rows knows it too.

    @torch.no_grad()
    def check_examples(self, examples: Examples) -> None:
        self.model.eval()
        inputs, targets = self._place(examples, examples.trial_rows())
        outputs = self.model(inputs)
        float(self._loss(outputs, targets))
        self._classes = outputs.shape[1] if _are_class_scores(outputs, targets) else 0

    def losses(self, examples: Examples, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in self._split(rows, self._config.micro_batch_size or len(rows)):
            inputs, targets = self._place(examples, part)
            outputs = self.model(inputs)
            if self.class_weights is not None:
                yield self.class_loss(outputs, targets) / len(rows)
            else:
                loss = self._loss(outputs, targets)
                yield loss if len(part) == len(rows) else loss * (len(part) / len(rows))

    def _sums(self, examples: Examples, rows: torch.Tensor, final: bool) -> Sums:
        loss, found, wanted = 0.0, [torch.empty(0, self._classes or 1)], []
        size = self._config.micro_batch_size or max(_SCORING_BATCH, self._config.batch_size)
        for part in filter(len, rows.split(size)):
            inputs, targets = self._place(examples, part)
            outputs = self.model(inputs)
            loss += float(self._loss(outputs, targets)) * len(part)
            if self._classes or self._target:
                found.append(outputs.reshape(len(part), -1).cpu())
                wanted.append(targets.cpu())
        sums: Sums = {"count": len(rows), "loss": loss}
        if self._target:
            return sums | metrics.error_sums(
                torch.cat(found), torch.cat([found[0], *wanted]), final
            )
        if self._classes:
            return sums | metrics.class_sums(
                torch.cat(found), torch.cat([rows[:0], *wanted]), final
            )
        return sums

    def _scores(self, sums: Mapping[str, Any], loss: float | None) -> Scores:
        if self._target:
            return metrics.error_scores(sums, self._target[1])
        return metrics.class_scores(sums)

    def _place(self, examples: Examples, rows: torch.Tensor) -> list[torch.Tensor]:
        return [
            tensor.to(self.device, self._dtype if tensor.is_floating_point() else tensor.dtype)
            for tensor in examples.batch(rows)
        ]


def _huber(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """With squared errors, plain SGD diverges on the outliers that real tables have."""
    return nn.functional.huber_loss(outputs.reshape(targets.shape), targets)


def _are_class_scores(outputs: Any, targets: torch.Tensor) -> bool:
    one_label_each = targets.ndim == 1 and not targets.is_floating_point()
    matrix = isinstance(outputs, torch.Tensor) and outputs.ndim == 2
    return one_label_each and matrix and outputs.shape[1] > 1
