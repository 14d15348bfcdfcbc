"""Training, scoring and running a sequence classifier."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from sklearn.metrics import matthews_corrcoef
from torch import nn

from sealfed.language.passages import Passages, model_inputs
from sealfed.language.tuner import Tuner
from sealfed.training import Scores, Sums

MOST_FOR_MATTHEWS = 32  # Classes. The sites add up their confusion matrices.


class Classifier(Tuner):
    def losses(self, examples: Passages, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in self.micro_batches(examples, rows):
            logits, labels = self._forward(examples, part)
            yield nn.functional.cross_entropy(logits, labels, reduction="sum") / len(rows)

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
        logits, classes = self.logits(examples, rows), self.network.config.num_labels
        labels = torch.tensor([row.targets[0] for row in examples.at(rows)], dtype=torch.int64)
        guesses = logits.argmax(1)
        sums = {
            "count": len(rows),
            "loss": float(nn.functional.cross_entropy(logits, labels, reduction="sum")),
            "correct": int((guesses == labels).sum()),
        }
        if classes <= MOST_FOR_MATTHEWS:
            cells = (labels * classes + guesses).bincount(minlength=classes**2).tolist()
            sums |= {f"cell {index}": count for index, count in enumerate(cells)}
        return sums

    def _scores(self, sums: Mapping[str, float], loss: float | None) -> Scores:
        matthews = None
        if cells := [count for name, count in sums.items() if name.startswith("cell")]:
            labels, guesses = np.divmod(np.arange(len(cells)), self.network.config.num_labels)
            matthews = float(matthews_corrcoef(labels, guesses, sample_weight=cells))
        return {"accuracy": sums["correct"] / sums["count"], "matthews": matthews}
