"""Tokenised examples, here called passages, and their padding and grouping by length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sealfed.data.examples import Batch, Examples

IGNORE_INDEX = -100  # Padding, or a position with no loss.

Tokens = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Passage:
    tokens: Tokens
    targets: NDArray[Any]  # What should follow each token, or else the one class or quantity.
    prompt: int = 0  # The tokens before the last response,
    answers: Sequence[str] = ()  # and the responses that are right.
    second: int = 0  # Where the second text of a pair starts.
    cut: bool = False


@dataclass
class Passages(Examples):
    rows: Sequence[Passage]

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: torch.Tensor) -> Batch:
        chosen = self.at(rows)
        return padded([row.tokens for row in chosen]), padded([row.targets for row in chosen])

    def at(self, rows: torch.Tensor) -> list[Passage]:
        return [self.rows[row] for row in rows.tolist()]

    def trial_rows(self) -> torch.Tensor:
        return torch.arange(1)


def padded(rows: Sequence[Tokens], side: str = "right") -> torch.Tensor:
    tensors = list(map(torch.from_numpy, rows))
    batch = torch.nn.utils.rnn.pad_sequence(tensors, True, IGNORE_INDEX, side)
    return batch if batch.is_floating_point() else batch.long()


def model_inputs(tokens: torch.Tensor, pad: int) -> dict[str, torch.Tensor]:
    real = tokens != IGNORE_INDEX
    return {"input_ids": tokens.where(real, pad), "attention_mask": real.long()}


def shortened(tokens: Sequence[int] | Tokens, length: int) -> list[int]:
    """Cut in the middle, since an instruction comes first and the cue to answer last."""
    if len(tokens) <= length:
        return list(tokens)
    return [*tokens[: length // 2], *tokens[len(tokens) - (length - length // 2) :]]


def groups(
    lengths: Sequence[int], most_rows: int, most_tokens: float = np.inf, evenness: float = 0.0
) -> Iterator[list[int]]:
    """Group indices by length. No row is shorter than `evenness` times its group's longest."""
    group: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[group[0]] if group else 0
        full = len(group) == most_rows or (len(group) + 1) * longest > most_tokens
        if full or lengths[row] < evenness * longest:
            yield group
            group = []
        group.append(row)
    if group:
        yield group
