"""The loss and scores of an ordinary model, which maps a batch of inputs to outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sealfed.base.errors import ConfigError
from sealfed.config import plugins
from sealfed.config.settings import Config, TrainConfig
from sealfed.data import batches
from sealfed.data.examples import Examples, FromDataset
from sealfed.data.schema import Schema
from sealfed.learning import augmentation, losses, metrics, training
from sealfed.learning.own_metrics import Metrics, OwnMetrics
from sealfed.learning.training import Scores, Sums, Trainer
from sealfed.learning.weights import Weights

Loss = Callable[[Any, Any], torch.Tensor]

_SCORING_BATCH = 128


class Supervised(Trainer):
    def __init__(
        self,
        model: nn.Module | Weights,
        config: TrainConfig,
        loss: Loss | None,
        schema: Schema,
        own_metrics: Metrics | None = None,
        forward: Callable[[Any], Any] | None = None,
    ) -> None:
        """`forward` maps inputs to outputs, if calling the model does not."""
        if isinstance(model, nn.Module):
            model = Weights(model.to(training.device(config.device)), config.freeze_statistics)
        super().__init__(model, config, schema)
        self._forward = forward or self.model
        if config.augment and len(schema.shape) != 3:
            raise ConfigError("train.augment is for images, and these inputs are not. Remove it.")
        if loss and config.class_weights:
            raise ConfigError(
                "train.class_weights is for the built-in loss. Weigh classes in yours."
            )
        # Under DP-SGD, each example must draw its augmentation from a random stream of its own.
        self._target, self.loss_by_row = schema.target, loss is None and not config.augment
        self._loss: Loss = loss or (losses.huber if schema.target else losses.default)
        self._own_metrics = OwnMetrics(own_metrics) if own_metrics else None
        self._reads_logits = len(schema.labels or ()) == 2 or losses.reads_logits(self._loss)
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self._dtype = next(iter(self.weights.parameters.values())).dtype
        self._classes = 0  # Set by `check_examples`, so a site with no test rows knows it too.

    @torch.no_grad()
    def check_examples(self, examples: Examples) -> None:
        self.model.eval()
        rows = examples.trial_rows()
        inputs, targets = self._place(examples, rows)
        outputs = self._forward(inputs)
        float(self._loss(outputs, targets))
        classified = self._classified(outputs, targets)
        self._classes = classified[0].shape[1] if classified else 0
        self._own_sums(outputs, targets, len(rows))

    def losses(self, examples: Examples, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in self._split(rows, self._config.micro_batch_size or len(rows)):
            inputs, targets = self._place(examples, part)
            if self._config.augment and self.model.training:
                inputs = augmentation.applied(inputs, self._config.augment)
            outputs = self._forward(inputs)
            if self.class_weights is not None:
                yield self.class_loss(losses.two_classes(outputs), targets) / len(rows)
            else:
                loss = self._loss(outputs, targets)
                yield loss if len(part) == len(rows) else loss * (len(part) / len(rows))

    def _sums(self, examples: Examples, rows: torch.Tensor, final: bool) -> Sums:
        loss, count, found, wanted = 0.0, 0, [torch.empty(0, self._classes or 1)], []
        own = self._own_metrics.zeros() if self._own_metrics else 0
        # A data set's examples may be so large that only a training batch of them fits.
        size = max(
            self._config.batch_size, 0 if isinstance(examples, FromDataset) else _SCORING_BATCH
        )
        for part in filter(len, rows.split(self._config.micro_batch_size or size)):
            inputs, targets = self._place(examples, part)
            outputs, scored = self._forward(inputs), len(part)
            if self._classes and (classified := self._classified(outputs, targets)):
                found.append(classified[0].cpu())
                wanted.append(classified[1].cpu())
                scored = len(wanted[-1])
            elif self._target:
                found.append(outputs.reshape(len(part), -1).cpu())
                wanted.append(targets.cpu())
            if scored and not losses.are_all_ignored(targets):
                loss, count = loss + float(self._loss(outputs, targets)) * scored, count + scored
            own = own + self._own_sums(outputs, targets, len(part))
        sums: Sums = {"count": count, "loss": loss} | ({"own": own} if self._own_metrics else {})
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
            scores = metrics.error_scores(sums, self._target[1])
        else:
            scores = metrics.class_scores(sums)
        return self._own_metrics.added_to(scores, sums["own"]) if self._own_metrics else scores

    def _classified(self, outputs: Any, targets: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """A classifier's logits and labels, without the rows whose label a loss ignores."""
        are_tensors = isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)
        if self._target or not are_tensors:
            return None
        if self._reads_logits and outputs.numel() == targets.numel() == len(targets):
            losses.require_logit(self.model)
            outputs, targets = losses.two_classes(outputs), targets.flatten().round().long()
        if not (targets.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1):
            return None
        known = (targets >= 0) & (targets < outputs.shape[1])
        return None if targets.is_floating_point() else (outputs[known], targets[known])

    def _own_sums(self, outputs: Any, targets: Any, rows: int) -> Any:
        if not self._own_metrics:
            return 0
        if self._target:  # In the label's own unit, as the built-in scores are.
            mean, std = self._target
            outputs, targets = outputs.double() * std + mean, targets.double() * std + mean
        return self._own_metrics.sums(outputs, targets, rows)

    def _place(self, examples: Examples, rows: torch.Tensor) -> Any:
        return batches.placed(examples.batch(rows), self.device, self._dtype)


def own_functions(config: Config, loss: Any, metrics: Any) -> tuple[Loss | None, Metrics | None]:
    """The loss and the metrics that were given from Python, or else that the config names."""
    loss, metrics = loss or config.train.loss, metrics or config.eval.metrics
    return (
        plugins.function(loss, "train.loss") if loss else None,
        plugins.function(metrics, "eval.metrics") if metrics else None,
    )
