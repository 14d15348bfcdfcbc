"""A model's chat template, and checks that it leaves out nothing of a chat."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sealfed.base.errors import ConfigError, DataError, explain
from sealfed.base.wording import at
from sealfed.learning.language.chats import Chat
from sealfed.learning.language.tool_calls import FORMATS, CallFormat

_MARK = "Zq7"
_CUE = 4  # The last letters of a question, after which any white space belongs to the answer.


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                f"The data holds chats, and {tokenizer.name_or_path} has no chat template. "
                "Use a chat model, or plain text in data.prompt and data.response."
            )
        self._tokenizer = tokenizer
        self._shown: set[str] = set()
        self._formats: dict[
            bool, CallFormat
        ] = {}  # A tokenizer may have a template just for tools.

    def text(self, chat: Chat, end: int | None = None, *, asking: bool = False) -> str:
        """The messages before `end`. With `asking`, also what opens the assistant's next turn."""
        messages = chat.messages[:end]
        if any("tool_calls" in message for message in messages):
            if bool(chat.tools) not in self._formats:
                self._formats[bool(chat.tools)] = self._call_format(chat)
            messages = self._formats[bool(chat.tools)].applied(messages)
        return self._rendered(replace(chat, messages=messages), asking)

    def exchange(self, chat: Chat, index: int) -> tuple[str, str]:
        """The text that asks for the message at `index`, and the text that ends with it."""
        asked, whole = self.text(chat, index, asking=True), self.text(chat, index + 1)
        if whole.startswith(asked) or whole.startswith(self.text(chat, index)):
            return asked, whole
        # The template writes the earlier messages otherwise once there is an answer. Mistral's
        # drops the system's. The answer is learnt after the text that it will be asked with.
        other = [*chat.messages[:index], {"role": "assistant", "content": _MARK}]
        start = len(os.path.commonprefix([whole, self.text(replace(chat, messages=other))]))  # noqa: RUF071
        cue = asked[-_CUE:]
        if (found := whole.rfind(cue, 0, start)) >= 0 and not whole[found + _CUE : start].strip():
            start = found + _CUE
        return asked, asked + whole[start:]

    def check(self, chat: Chat) -> None:
        """A template passes over whatever it does not know, so each kind of thing is tried once."""
        for thing, end, changed, remedy in _variations(chat, self._shown):
            if self.text(changed, end) == self.text(chat, end):
                raise DataError(
                    f"{at(chat.place)}: the chat has {thing}, and the chat template of "
                    f"{self._tokenizer.name_or_path} has none, so they would be lost. Use a "
                    f"model whose template has them, or {remedy}."
                )
            self._shown.add(thing)

    def _rendered(self, chat: Chat, asking: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    chat.messages, chat.tools, tokenize=False, add_generation_prompt=asking
                )
            )
        except Exception as error:
            raise DataError(
                f"{at(chat.place)}: the chat template fails. {explain(error)}"
            ) from None

    def _call_format(self, chat: Chat) -> CallFormat:
        """The first in which the template writes a call's arguments, and not as Python would."""
        arguments = {"key": _MARK}
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        trial: list[Any] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        for each in FORMATS:
            with suppress(DataError):
                text = self._rendered(replace(chat, messages=each.applied(trial)))
                if _MARK in text and str(arguments) not in text:
                    return each
        return CallFormat()


def turn_ending(tokenizer: Any) -> str:
    """What the template writes after an answer. It is empty if there is no such template."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
    try:
        text = ChatTemplate(tokenizer).text(Chat(("", 0), turns))
    except (ConfigError, DataError):
        return ""
    return text.partition(_MARK)[2].strip()


def _variations(chat: Chat, shown: set[str]) -> Iterator[tuple[str, int | None, Chat, str]]:
    """For each kind of thing not yet `shown`: how far to render, a changed chat, and a remedy."""

    def with_change(index: int, **change: Any) -> Chat:
        messages = list(chat.messages)
        messages[index] = messages[index] | change
        return replace(chat, messages=messages)

    for index, message in enumerate(chat.messages):
        if "tool_calls" in message:
            thing = "tool calls beside text" if message["content"] else "tool calls"
            if thing not in shown:
                call = message["tool_calls"][0]
                renamed = call | {"function": call["function"] | {"name": _MARK}}
                changed = with_change(index, tool_calls=[renamed, *message["tool_calls"][1:]])
                yield thing, index + 1, changed, "remove such chats"
        elif (thing := f'messages of the role "{message["role"]}"') not in shown:
            # A template may write the system's message only with the next one.
            end = index + 1 + (message["role"] == "system")
            yield thing, end, with_change(index, content=_MARK), "give them another role"
    if chat.tools and "tools" not in shown:
        yield "tools", None, replace(chat, tools=None), 'set data.ignore = ["tools"]'
