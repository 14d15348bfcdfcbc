"""From a table's rows to passages that fit the length limit."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sealfed.base.errors import ConfigError, DataError, explain
from sealfed.base.wording import at
from sealfed.config.settings import DataConfig
from sealfed.learning.language import forms
from sealfed.learning.language.passages import IGNORE_INDEX, Passage, Passages, shortened

_AT_ONCE = 1024


class Encoder:
    """Prompts and responses are tokenised apart, so that a model trains on what it is later fed."""

    def __init__(self, tokenizer: Any, form: DataConfig, max_length: int) -> None:
        self._tokenizer, self._form, self._limit = tokenizer, form, max_length
        if form.messages and not tokenizer.chat_template:
            raise ConfigError(
                f"data.messages needs a chat template, and {tokenizer.name_or_path} has none. "
                "Use a chat model, or data.prompt and data.response."
            )
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [bos] if tokenizer("a").input_ids[0] == bos else []
        self._end = [] if eos is None else [eos]

    def passages(self, table: pd.DataFrame, labels: Any) -> Passages:
        rows: list[Passage] = []
        for start in range(0, len(table), _AT_ONCE):
            part = table.iloc[start : start + _AT_ONCE]
            if self._form.label:
                rows += self._labelled(part, labels[start : start + _AT_ONCE])
            elif self._form.messages:
                rows += self._chats(part[self._form.messages])
            else:
                rows += self._answered(part) if self._form.response else self._plain(part)
        return Passages(rows)

    def prompts(self, table: pd.DataFrame) -> list[list[int]]:
        """The prompts to generate from. A chat's last answer, if it has one, is left out."""
        if self._form.messages:
            chats = zip(table.index, forms.chats(table[self._form.messages]), strict=True)
            asked = ((at, c[:-1] if c[-1]["role"] == "assistant" else c) for at, c in chats)
            prompts = self.encode([self._rendered(chat, place, True) for place, chat in asked])
            return [shortened(prompt, self._limit) for prompt in prompts]
        [texts] = forms.inputs(self._form, table)
        if self._form.response:
            texts = [_split_prompt(text)[0] for text in texts]
        return [shortened(prompt, self._limit) for prompt in self.documents(texts)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self._tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids)

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._start + tokens for tokens in self.encode(texts)]

    def _labelled(self, table: pd.DataFrame, labels: Any) -> Iterator[Passage]:
        texts = forms.inputs(self._form, table)
        encoded = self._tokenizer(*texts, truncation=True, max_length=self._limit)
        segments = encoded.get("token_type_ids", [[]] * len(table))
        for tokens, types, label in zip(encoded.input_ids, segments, labels, strict=True):
            second = types.index(1) if 1 in types else len(tokens)
            full = len(tokens) == self._limit
            yield Passage(_array(tokens), _array([label]), second=second, cut=full)

    def _plain(self, table: pd.DataFrame) -> Iterator[Passage]:
        """A long text becomes several passages, so that all of it is learnt."""
        for document in self.documents(forms.inputs(self._form, table)[0]):
            tokens = _array(document + self._end)
            inputs, targets = tokens[:-1], tokens[1:]
            for start in range(0, len(inputs), self._limit):
                window = slice(start, start + self._limit)
                yield Passage(inputs[window], targets[window])

    def _answered(self, table: pd.DataFrame) -> Iterator[Passage]:
        cues, gaps = zip(*map(_split_prompt, forms.inputs(self._form, table)[0]), strict=True)
        answers = forms.responses(self._form.response or "", table)
        firsts = [gap + texts[0].lstrip(gap) for gap, texts in zip(gaps, answers, strict=True)]
        rows = zip(self.documents(cues), self.encode(firsts), answers, strict=True)
        for prompt, response, right in rows:
            yield self._passage(prompt, response + self._end, right)

    def _chats(self, column: pd.Series) -> Iterator[Passage]:
        """Each answer is learnt after the very text that the template would ask it with."""
        for place, chat in zip(column.index, forms.chats(column), strict=True):
            passages: list[Passage] = []
            for end, turn in enumerate(chat[1:], 1):
                if turn["role"] != "assistant":
                    continue
                asked = self._rendered(chat[:end], place, True)
                whole = self._rendered(chat[: end + 1], place, False)
                common = os.path.commonprefix([asked, whole])  # noqa: RUF071
                prompt, response = self.encode([common, whole[len(common) :]])
                new = self._passage(prompt, response, [str(turn.get("content", ""))])
                if passages and _continues(new, passages[-1]):
                    earlier = passages.pop().targets
                    new = replace(new, targets=np.append(earlier, new.targets[len(earlier) :]))
                passages.append(new)
            if not passages:
                raise DataError(f'{at(place)}: the chat has no answer with the role "assistant".')
            yield from passages

    def _rendered(self, chat: forms.Chat, place: tuple[str, int], asking: bool) -> str:
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(chat, tokenize=False, add_generation_prompt=asking))
        except Exception as error:
            raise DataError(f"{at(place)}: the chat template fails. {explain(error)}") from None

    def _passage(self, prompt: list[int], response: list[int], right: list[str]) -> Passage:
        """Where the two do not fit, the response still gets half of the room if it needs it."""
        cut = len(prompt) + len(response) > self._limit
        response = response[: max(self._limit - len(prompt), self._limit // 2)]
        prompt = shortened(prompt, self._limit - len(response))
        targets = _array([IGNORE_INDEX] * (len(prompt) - 1) + response)
        return Passage(_array(prompt + response[:-1]), targets, len(prompt), right, cut=cut)


def _split_prompt(prompt: str) -> tuple[str, str]:
    """The prompt and what starts the response. Tokenisers put a space with the word after it."""
    if prompt.endswith(" "):
        return prompt.rstrip(" "), " "
    return prompt if prompt[-1].isspace() else prompt + "\n", ""


def _continues(later: Passage, earlier: Passage) -> bool:
    """Whether one pass over the later passage can teach the earlier one's answers too."""
    size = len(earlier.tokens)
    return later.prompt > size and np.array_equal(later.tokens[:size], earlier.tokens)


def _array(tokens: Sequence[int]) -> Any:
    return np.array(tokens, np.int32)
