"""Training, scoring and running a sequence classifier, whose one output may be a quantity."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sealfed.learning import metrics
from sealfed.learning.language.passages import Passages, model_inputs
from sealfed.learning.language.trainer import LoraTrainer
from sealfed.learning.training import Scores, Sums


class Classifier(LoraTrainer):
    def losses(self, examples: Passages, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in self.micro_batches(examples, rows):
            loss = _huber if self.schema.target else self.class_loss
            yield loss(*self._forward(examples, part)) / len(rows)

    @torch.no_grad()
    def logits(self, examples: Passages, rows: torch.Tensor) -> torch.Tensor:
        self.model.eval()
        logits = torch.empty(len(examples), self.network.config.num_labels)
        for part in self.micro_batches(examples, rows):
            logits[part] = self._forward(examples, part)[0].cpu()
        return logits[rows]

    def _forward(self, examples: Passages, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, labels = examples.batch(rows)
        inputs = model_inputs(tokens, self.base.pad)
        if "token_type_ids" in self.base.tokenizer.model_input_names:
            seconds = torch.tensor([[row.second] for row in examples.at(rows)])
            inputs["token_type_ids"] = (torch.arange(tokens.shape[1]) >= seconds).long()
        with self.precision():
            outputs = self.network(**{name: t.to(self.device) for name, t in inputs.items()})
        return outputs.logits.float(), labels[:, 0].to(self.device)

    def _sums(self, examples: Passages, rows: torch.Tensor, final: bool) -> Sums:
        logits = self.logits(examples, rows)
        targets = [row.targets.item() for row in examples.at(rows)]
        if self.schema.target:
            values = torch.tensor(targets)
            sums = {"count": len(rows), "loss": float(_huber(logits, values))}
            return sums | metrics.error_sums(logits, values[:, None], final)
        labels = torch.tensor(targets, dtype=torch.int64)
        loss = float(nn.functional.cross_entropy(logits, labels, reduction="sum"))
        return {"count": len(rows), "loss": loss} | metrics.class_sums(logits, labels, final)

    def _scores(self, sums: Mapping[str, Any], loss: float | None) -> Scores:
        if self.schema.target:
            return metrics.error_scores(sums, self.schema.target[1])
        return metrics.class_scores(sums)


def _huber(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.huber_loss(outputs[:, 0], targets.float(), reduction="sum")
