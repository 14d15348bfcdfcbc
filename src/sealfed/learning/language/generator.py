"""Training, scoring and running a causal model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from sealfed.config.settings import DataConfig
from sealfed.learning.language import forms, logits, passages
from sealfed.learning.language.chat_template import turn_ending
from sealfed.learning.language.passages import IGNORE_INDEX, Passages
from sealfed.learning.language.trainer import SCORING_ROWS, SCORING_TOKENS, LoraTrainer
from sealfed.learning.training import Scores, Sums

_LARGEST_LOSS = 700  # Beyond this, no float holds the perplexity.


class TextGenerator(LoraTrainer):
    def losses(self, examples: Passages, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Every token has the same weight, however the batch is divided."""
        count = _scored_tokens(examples, rows)
        for part in self.micro_batches(examples, rows):
            tokens, targets = (tensor.to(self.device) for tensor in examples.batch(part))
            wanted = targets != IGNORE_INDEX
            found = self.logits(tokens, wanted)
            yield nn.functional.cross_entropy(found, targets[wanted], reduction="sum") / count

    def logits(self, tokens: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        with self.precision():
            return logits.at(self.network, tokens, wanted, self.base.pad)

    @cached_property
    def stops(self) -> tuple[list[int], str]:
        """The tokens that end an answer, and the text that does if the template has no token."""
        tokenizer = self.base.tokenizer
        ends = [*np.ravel(self.network.generation_config.eos_token_id), tokenizer.eos_token_id]
        ending = turn_ending(tokenizer)
        tokens = tokenizer(ending, add_special_tokens=False).input_ids
        if tokens and tokens[0] in tokenizer.added_tokens_decoder:
            ends, ending = [*ends, tokens[0]], ""
        is_chat = forms.is_chat(DataConfig(**self.schema.reading))
        return sorted(
            {int(token) for token in ends if token is not None}
        ), ending if is_chat else ""

    @torch.no_grad()
    def generate(self, prompts: Sequence[Any]) -> list[str]:
        """Continue each prompt by greedy decoding."""
        self.model.eval()
        tokenizer, context = self.base.tokenizer, self.base.context
        new = min(self._eval.max_new_tokens, context // 2)
        rows = [np.array(passages.shortened(prompt, context - new), np.int32) for prompt in prompts]
        stops, ending = self.stops
        # Whatever a call leaves unset is taken from here, such as beams or a repetition penalty.
        self.network.generation_config = transformers.GenerationConfig(
            max_new_tokens=new,
            eos_token_id=stops or None,
            pad_token_id=self.base.pad,
            stop_strings=ending or None,
        )
        texts = [""] * len(rows)
        size = self._config.micro_batch_size or SCORING_ROWS
        for group in passages.groups(list(map(len, rows)), size, 2 * SCORING_TOKENS):
            tokens = passages.padded([rows[row] for row in group], "left").to(self.device)
            with self.precision():
                inputs = passages.model_inputs(tokens, self.base.pad)
                written = self.network.generate(**inputs, tokenizer=tokenizer)
            for row, answer in zip(group, written[:, tokens.shape[1] :].tolist(), strict=True):
                end = next((at for at, token in enumerate(answer) if token in stops), None)
                text = tokenizer.decode(answer[:end], skip_special_tokens=True)
                texts[row] = (text.partition(ending)[0] if ending else text).strip()
        return texts

    def _sums(self, examples: Passages, rows: torch.Tensor, final: bool) -> Sums:
        count = _scored_tokens(examples, rows)
        loss = count * sum(map(float, self.losses(examples, rows)))
        to_answer = self._eval.answers if final else 0
        asked = [row for row in examples.at(rows[:to_answer]) if row.answers]
        overlap = 0.0
        if asked:
            from sealfed.learning.language.rouge import rouge_l  # NLTK is slow to import.

            written = self.generate([row.tokens[: row.prompt] for row in asked])
            overlap = sum(map(rouge_l, (row.answers for row in asked), written))
        return {"count": count, "loss": loss, "answers": len(asked), "overlap": overlap}

    def _scores(self, sums: Mapping[str, float], loss: float | None) -> Scores:
        return {
            "perplexity": None if loss is None or loss > _LARGEST_LOSS else math.exp(loss),
            "rouge_l": sums["overlap"] / sums["answers"] if sums["answers"] else None,
        }


def _scored_tokens(examples: Passages, rows: torch.Tensor) -> int:
    return sum(int((row.targets != IGNORE_INDEX).sum()) for row in examples.at(rows))
