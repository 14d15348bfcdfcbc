"""From a table's rows to passages that fit the length limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.config.settings import DataConfig
from sealfed.learning.language import forms
from sealfed.learning.language.chat_template import ChatTemplate, turn_ending
from sealfed.learning.language.chats import Chat
from sealfed.learning.language.passages import IGNORE_INDEX, Passage, Passages, shortened

_AT_ONCE = 1024


class Encoder:
    """A prompt has the same tokens in training as when the model is later asked with it."""

    def __init__(self, tokenizer: Any, form: DataConfig, max_length: int) -> None:
        self._tokenizer, self._form, self._limit = tokenizer, form, max_length
        self._template = ChatTemplate(tokenizer) if forms.is_chat(form) else None
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [bos] if tokenizer("a").input_ids[0] == bos else []
        self._end = [] if eos is None else [eos]
        # Under a template that marks no end of an answer, a model would never learn to stop.
        self._turn_end = self._end if self._template and not turn_ending(tokenizer) else []

    def passages(self, table: pd.DataFrame, labels: Any) -> Passages:
        rows: list[Passage] = []
        for start in range(0, len(table), _AT_ONCE):
            part = table.iloc[start : start + _AT_ONCE]
            if self._form.label:
                rows += self._labelled(part, labels[start : start + _AT_ONCE])
            elif self._template:
                for chat in forms.as_chats(self._form, part):
                    rows += self._chat(chat, self._template)
            else:
                rows += self._answered(part) if self._form.response else self._plain(part)
        return Passages(rows)

    def prompts(self, table: pd.DataFrame) -> list[list[int]]:
        """The prompts to generate from. A chat's last answer, if it has one, is left out."""
        if self._template:
            chats = forms.as_chats(self._form, table, answered=False)
            prompts = self.encode([_question(chat, self._template) for chat in chats])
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
            yield Passage(_array(tokens), np.array([label]), second=second, cut=full)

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
        for (prompt, response), right in zip(self._pairs(cues, firsts), answers, strict=True):
            yield self._passage(self._start + prompt, response + self._end, right)

    def _chat(self, chat: Chat, template: ChatTemplate) -> list[Passage]:
        """Each answer is learnt after the very text that the template would ask it with."""
        template.check(chat)
        passages: list[Passage] = []
        for index in chat.answers:
            prompt, response = self._exchange(*template.exchange(chat, index))
            answer = chat.messages[index]
            right = [] if "tool_calls" in answer else [answer["content"]]
            new = self._passage(prompt, response + self._turn_end, right)
            if passages and _continues(new, passages[-1]):
                earlier = passages.pop().targets
                new = replace(new, targets=np.append(earlier, new.targets[len(earlier) :]))
            passages.append(new)
        return passages

    def _exchange(self, asked: str, whole: str) -> tuple[list[int], list[int]]:
        if whole.startswith(asked):
            return next(self._pairs([asked], [whole[len(asked) :]]))
        # A reasoning model's question opens a thought, which an answer without one does not have.
        question, tokens = self.encode([asked, whole])
        alike = [a == b for a, b in zip(question, tokens[:-1], strict=False)]
        common = [*alike, False].index(False)
        return tokens[:common], tokens[common:]

    def _pairs(
        self, prompts: Sequence[str], responses: Sequence[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """A response has the tokens that it has in the whole text, unless one spans the boundary.

        On its own it may get others, since SentencePiece starts every text with a space.
        """
        wholes = self.encode([a + b for a, b in zip(prompts, responses, strict=True)])
        for prompt, whole, response in zip(self.encode(prompts), wholes, responses, strict=True):
            is_prefix = whole[: len(prompt)] == prompt
            yield prompt, whole[len(prompt) :] if is_prefix else self.encode([response])[0]

    def _passage(self, prompt: list[int], response: list[int], right: list[str]) -> Passage:
        """Where the two do not fit, the response still gets half of the room if it needs it."""
        cut = len(prompt) + len(response) > self._limit
        response = response[: max(self._limit - len(prompt), self._limit // 2)]
        prompt = shortened(prompt, self._limit - len(response))
        targets = _array([IGNORE_INDEX] * (len(prompt) - 1) + response)
        return Passage(_array(prompt + response[:-1]), targets, len(prompt), right, cut=cut)


def _question(chat: Chat, template: ChatTemplate) -> str:
    end = len(chat.messages)
    if end and chat.messages[-1]["role"] == "assistant":
        end -= 1
    if not end:
        raise DataError(f"{at(chat.place)}: the chat is empty. Fill it in, or remove the row.")
    template.check(chat)
    return template.text(chat, end, asking=True)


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
