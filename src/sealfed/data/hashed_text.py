"""A column of text as inputs. Words are hashed, so no list of them is made, sent or stored."""

import re
from array import array
from functools import cache
from itertools import islice

import numpy as np
import pandas as pd
import torch
import xxhash

from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.agreement.site_rows import SiteRows
from sealfed.data.examples import Inputs, InputSchema
from sealfed.data.schema import Schema

# Thai, kana and Chinese are written without spaces, so each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+"

_TOKEN = re.compile(rf"{WORD}|[^\w\s]")


class TextInputs:
    kind = "hashedtext"

    def __init__(self, column: pd.Series, length: int, vocabulary: int) -> None:
        self._column, self._length, self._vocabulary = column, length, vocabulary
        self.names = [str(column.name)]

    def agree(self, site: SiteRows, budget: Budget | None) -> Summing[InputSchema]:
        """The schema follows from the config alone, so no sum is needed."""
        yield from ()
        fields = {"kind": "text", "shape": (self._length,), "features": self.names}
        return {**fields, "vocabulary": self._vocabulary}, {}

    def encoded(self, schema: Schema, *, warn: bool = False) -> Inputs:
        """The token ids of each text's first words, counted from 1 and padded with 0."""
        length, size = self._length, self._vocabulary
        token_id = cache(lambda word: 1 + xxhash.xxh3_64_intdigest(word.encode()) % (size - 1))
        words, ends = array("i"), array("q", [0])
        for text in self._column.fillna("").astype(str).str.normalize("NFC").str.lower():
            words.extend(token_id(word[0]) for word in islice(_TOKEN.finditer(text), length))
            ends.append(len(words))
        words.append(0)
        flat, bounds = (torch.from_numpy(np.array(numbers)) for numbers in (words, ends))

        def inputs(rows: torch.Tensor) -> torch.Tensor:
            indices = bounds[rows, None] + torch.arange(length)
            return flat[indices.where(indices < bounds[rows + 1, None], -1)].long()

        return inputs
