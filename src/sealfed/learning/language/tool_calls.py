"""Tool calls, with the types that their tools declare and in the format that a template wants."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from sealfed.config.compatibility import digest

Message = dict[str, Any]

_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass(frozen=True)
class CallFormat:
    """How a template wants calls. The default is that of transformers' documentation."""

    text_arguments: bool = False  # JSON text in place of an object, as DeepSeek's templates take.
    short_ids: bool = False

    def applied(self, messages: list[Message]) -> list[Message]:
        """The messages with their calls in this format."""
        if self.text_arguments:
            messages = [_with_changed_arguments(each, _as_text) for each in messages]
        return _with_short_ids(messages) if self.short_ids else messages


FORMATS = [CallFormat(*options) for options in product((False, True), repeat=2)]


def with_integers(message: Message, tools: list[Any]) -> Message:
    """The message, with 4 for 4.0 in each argument that its tool declares an integer.

    A key's values become floats in Arrow if any is a fraction, and in pandas if any is missing.
    """
    functions = (tool["function"] for tool in tools if isinstance(tool["function"], dict))
    schemas = {str(each.get("name")): each.get("parameters") for each in functions}
    return _with_changed_arguments(
        message, lambda function: _typed(function["arguments"], schemas.get(str(function["name"])))
    )


def _with_changed_arguments(message: Message, change: Callable[[Message], Any]) -> Message:
    """`change` maps a call's function, which has its name and arguments, to new arguments."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _typed(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {key: _typed(each, properties.get(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, schema.get("items")) for each in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return (
        int(value) if is_whole and schema.get("type") in ("integer", ["integer", "null"]) else value
    )


def _as_text(function: Message) -> str:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the earliest that is still open."""
    found: list[Message] = []
    unanswered: list[str] = []
    for message in messages:
        change: Message = {}
        if "tool_calls" in message:
            # The model learns to write these, so they should vary as real ones do.
            calls = message["tool_calls"]
            unanswered = [
                _short(call.get("id") or [found, number]) for number, call in enumerate(calls)
            ]
            change["tool_calls"] = [
                call | {"id": short} for call, short in zip(calls, unanswered, strict=True)
            ]
        elif message["role"] == "tool" and (named := message.get("tool_call_id")):
            change["tool_call_id"] = _short(named)
            unanswered = [each for each in unanswered if each != change["tool_call_id"]]
        elif message["role"] == "tool" and unanswered:
            change["tool_call_id"] = unanswered.pop(0)
        found.append(message | change)
    return found


def _short(source: Any) -> str:
    if isinstance(source, str) and len(source) == _ID_LENGTH and source.isalnum():
        return source
    return digest(source)[:_ID_LENGTH]
