"""Reads chats in OpenAI's, TRL's and ShareGPT's layouts into the one that chat templates take."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from sealfed.base.errors import DataError
from sealfed.base.wording import at
from sealfed.learning.language import cell_text
from sealfed.learning.language.tool_calls import Message

OPTIONAL_COLUMNS = ("system", "tools")

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"], "assistant"),
    **dict.fromkeys(["function", "observation"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_MESSAGES = 'must hold a list of messages, each with a "role" and its "content"'


@dataclass(frozen=True)
class Chat:
    place: tuple[str, int]  # The file and the row.
    messages: list[Message]
    tools: list[Any] | None = None
    prompt: int = 1  # The messages before this one are not learnt.

    @property
    def answers(self) -> list[int]:
        """The positions of the messages to learn. OpenAI's files mark the others with weight 0."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.prompt
            and message["role"] == "assistant"
            and message.get("weight") != 0
            and (message["content"].strip() or "tool_calls" in message)
        ]


def holds_messages(cell: Any) -> bool:
    """Whether the cell is a list of messages, or the JSON text of one."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return False
    found = _parsed(cell)
    return isinstance(found, list) and bool(found) and all(map(_is_message, found))


def messages(column: pd.Series, role: str | None = None) -> Iterator[list[Message]]:
    """Each cell's messages. With `role`, any other cell is the content of one such message."""
    for place, cell in column.items():
        try:
            if holds_messages(cell):
                yield list(map(_message, _parsed(cell)))
            elif role:
                texts = [text for text in cell_text.texts(cell) if text.strip()]
                content = "\n".join(texts[:1] if role == "assistant" else texts)
                yield [{"role": role, "content": content}] if content else []
            elif _parsed(cell):
                raise ValueError(_NOT_MESSAGES)
            else:
                yield []
        except ValueError as error:
            raise DataError(f'{at(place)}: column "{column.name}" {error}.') from None


def tools(column: pd.Series) -> Iterator[list[Any] | None]:
    """Each cell's descriptions of the functions that the model may call."""
    for place, cell in column.items():
        found = _parsed(cell) or []
        if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
            raise DataError(
                f'{at(place)}: column "{column.name}" must hold a list of JSON schemas. If it '
                "means something else, list it in data.ignore."
            )
        yield list(map(_as_function, found)) or None


def _parsed(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell_text.plain(cell, drop_nulls=cell_text.is_from_arrow(cell))
    try:
        return json.loads(cell)
    except (RecursionError, ValueError):
        return cell.strip()


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str):
        return "content" in value or value["role"] in ("user", "assistant")
    return isinstance(value.get("from"), str) and "value" in value


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("from", None) or message["role"]).strip().lower()
    content = message.pop("value", None) if "content" not in message else message["content"]
    if role == "function_call":
        role, content, message["tool_calls"] = "assistant", None, content
    role = _ROLES.get(role, role)
    calls = _parsed(message.pop("tool_calls", None) or message.pop("function_call", None))
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": role, "content": _content(content, role)}


def _content(content: Any, role: str) -> str:
    are_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if not are_parts:
        return cell_text.written(content)
    others = [part["type"] for part in content if part["type"] not in _TEXT_PARTS]
    if not others:
        return "".join(cell_text.written(part.get("text")) for part in content)
    if role == "tool":  # A result may be any JSON.
        return cell_text.written(content)
    raise ValueError(f'has a part of the type "{others[0]}", and only text can be learnt')


def _call(given: Any) -> Message:
    call = _as_function(given) if isinstance(given, dict) else {}
    function = call.get("function")
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError('has a tool call that is not an object with a "name" and "arguments"')
    # OpenAI's arguments are JSON text, which a template would put in quotes a second time.
    return call | {"function": function | {"arguments": _parsed(function.get("arguments")) or {}}}


def _as_function(given: Message) -> Message:
    return given if "function" in given else {"type": "function", "function": given}
