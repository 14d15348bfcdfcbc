"""ROUGE-L from the rouge-score package, with words split so that any script counts."""

import re
from collections.abc import Sequence

from rouge_score import rouge_scorer, tokenizers

from sealfed.data.hashed_text import WORD


class _Words:
    """The package's own splitter drops every letter outside a to z. English is left to it."""

    _english = tokenizers.DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = re.findall(WORD, text.lower())
        return [part for w in words for part in (self._english.tokenize(w) if w.isascii() else [w])]


_SCORER = rouge_scorer.RougeScorer(["rougeL"], tokenizer=_Words())


def rouge_l(right: Sequence[str], written: str) -> float:
    """The F-measure against the closest right answer, from 0 to 1."""
    return float(_SCORER.score_multi(right, written)["rougeL"].fmeasure)
