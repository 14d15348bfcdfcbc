"""LoRA training: what a causal language model and a sequence classifier have in common."""

from collections.abc import Iterator

import torch

from sealfed.base.arrays import Tensors
from sealfed.config.settings import Config
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning.language import calibration, passages
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.passages import Passages
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.pretrained.source import enable_checkpointing
from sealfed.learning.training import Trainer

SCORING_ROWS, SCORING_TOKENS = 32, 2048


class LoraTrainer(Trainer):
    def __init__(
        self, adapter: Adapter, base: BaseModelInfo, config: Config, schema: Schema
    ) -> None:
        super().__init__(adapter, config.train, schema)
        self.adapter, self.base, self._eval = adapter, base, config.eval
        self.network, self.schema = adapter.network, schema
        enable_checkpointing(self.network, config)

    def observe(self, state: Tensors, examples: Examples, rows: int) -> calibration.Activations:
        return calibration.observe(self, state, examples, rows)

    def precision(self) -> torch.autocast:
        return self.base.source.precision()

    def micro_batches(self, examples: Passages, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        lengths = [len(row.tokens) for row in examples.at(rows)]
        # A CPU gains little from a larger batch, and pays in full for its padding.
        evenness = 0.7 if self.device.type == "cpu" else 0.0
        size, training = self._config.micro_batch_size, self.model.training
        limits = (len(rows), torch.inf) if training else (SCORING_ROWS, SCORING_TOKENS)
        for group in passages.groups(lengths, size or limits[0], limits[1], evenness):
            yield rows[group]
