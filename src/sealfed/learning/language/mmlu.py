"""MMLU (Hendrycks et al. 2021): few-shot accuracy, by which answer's letter is the most likely."""

import glob
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sealfed.base.arrays import Tensors
from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.config.settings import DataConfig
from sealfed.data.readers import sources
from sealfed.data.readers.sheets import ReadOptions
from sealfed.learning.language import passages
from sealfed.learning.language.generator import TextGenerator
from sealfed.learning.language.tokens import Encoder
from sealfed.learning.language.trainer import SCORING_ROWS, SCORING_TOKENS
from sealfed.learning.training import Scores

_LETTERS = ["A", "B", "C", "D"]


class MmluBenchmark:
    def __init__(self, path: str, shots: int) -> None:
        self._test = _read(path, "test")
        dev = _read(path, "dev") if shots else self._test[:0]
        self._shown = {
            subject: [f"{row.asked} {row.answer}\n\n" for row in rows.head(shots).itertuples()]
            for subject, rows in dev.groupby("subject")
        }
        if shots and (lacking := set(self._test["subject"]) - self._shown.keys()):
            raise DataError(f'{path} has no dev questions on "{min(lacking)}". Set eval.shots = 0.')

    @torch.no_grad()
    def score(self, generator: TextGenerator, encoder: Encoder, state: Tensors) -> Scores:
        generator.adapter.load(state)
        generator.model.eval()
        letters = [tokens[-1] for tokens in encoder.encode([f"Answer: {x}" for x in _LETTERS])]
        correct = 0
        for subject, rows in self._test.groupby("subject"):
            prompts = list(self._prompts(subject, rows["asked"], encoder, generator.base.context))
            right = np.array([_LETTERS.index(letter) for letter in rows["answer"]])
            for group in passages.groups(list(map(len, prompts)), SCORING_ROWS, 8 * SCORING_TOKENS):
                tokens = passages.padded([prompts[row] for row in group]).to(generator.device)
                ends = (tokens != passages.IGNORE_INDEX).sum(1, keepdim=True) - 1
                last = torch.arange(tokens.shape[1], device=generator.device) == ends
                guesses = generator.logits(tokens, last)[:, letters].argmax(1)
                correct += int((guesses.cpu().numpy() == right[group]).sum())
        return {"mmlu": correct / len(self._test)}

    def _prompts(
        self, subject: str, questions: pd.Series, encoder: Encoder, context: int
    ) -> Iterator[passages.Tokens]:
        """In the benchmark's own wording, with as many of the examples as fit."""
        topic, shown = subject.replace("_", " "), self._shown.get(subject, [])
        title = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
        for question in questions:
            for count in range(len(shown), -1, -1):
                [tokens] = encoder.documents([title + "".join(shown[:count]) + question])
                if len(tokens) <= context:
                    break
            yield np.array(passages.shortened(tokens, context), np.int32)


def _read(path: str, split: str) -> pd.DataFrame:
    if path.startswith("hf://"):
        subset = path if ":" in path.removeprefix("hf://") else f"{path}:all"
        table = sources.read(subset, ReadOptions(DataConfig(), []), split).rows
        sources.require(table, ["question", "subject", "choices", "answer"])
        choices = table["choices"]
        table["answer"] = table["answer"].map(dict(enumerate(_LETTERS)))
    else:
        if not any(Path(path, split).glob("*.csv")):
            raise DataError(f"eval.mmlu is {path}, which has no CSV files in a folder {split}/.")
        names = ["question", *_LETTERS, "answer"]
        reading = ReadOptions(DataConfig(columns=names), names, as_text=True)
        table = sources.read(f"{glob.escape(path)}/{split}/*.csv", reading).rows.fillna("")
        choices = table[_LETTERS].to_numpy()
        table["subject"] = [Path(file).stem.removesuffix(f"_{split}") for file, _ in table.index]
    table["answer"] = table["answer"].str.strip().str.upper()
    if len(bad := table.index[~table["answer"].isin(_LETTERS)]):
        raise DataError(f"{at(bad[0])}: a row must be a question, four choices and A, B, C or D.")
    table["asked"] = [
        "\n".join([question.strip(), *map("{}. {}".format, _LETTERS, four), "Answer:"])
        for question, four in zip(table["question"], choices, strict=True)
    ]
    return table
