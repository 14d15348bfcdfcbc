"""Which columns of a table are the text, and the text that templates make of them."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import at
from sealfed.config.settings import DataConfig
from sealfed.data.readers import sources
from sealfed.learning.language import cell_text, chats, tool_calls
from sealfed.learning.language.chats import Chat

KEYS = ("prompt", "response", "messages", "text", "label")

# What the columns mean when the config does not say.
_USUAL: tuple[dict[str, Any], ...] = (
    {"prompt": "{definition}\n{input}", "response": "output"},
    {"prompt": "{definition}\n{inputs}", "response": "targets"},
    {"prompt": "{instruction}\n{input}", "response": "output"},
    {"prompt": "prompt", "response": "response"},
    {"prompt": "prompt", "response": "completion"},
    {"messages": "messages"},
    {"text": ["text"], "label": "label"},
    {"text": ["sentence"], "label": "label"},
    {"text": ["sentence1", "sentence2"], "label": "label"},
    {"text": ["premise", "hypothesis"], "label": "label"},
    {"text": ["text"]},
    {"prompt": "{instruction}\n{context}", "response": "response"},
    {"prompt": "{instruction}\n{input}", "response": "response"},
    {"prompt": "instruction", "response": "response"},
    {"prompt": "instruction", "response": "output"},
    {"prompt": "{context}\n{question}", "response": "answer"},
    {"prompt": "question", "response": "answer"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"text": ["sentence1", "sentence2"], "label": "score"},
)
_FORMS = ({"prompt", "response"}, {"messages"}, {"text"}, {"text", "label"}, {"prompt", "label"})
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def resolved(config: DataConfig, table: pd.DataFrame) -> DataConfig:
    """The config, with the keys of exactly one form, whose columns the table has."""
    given = config.model_dump(include=set(KEYS), exclude_none=True)
    fitting = (
        usual | given
        for usual in _USUAL
        if given.keys() <= usual.keys()
        and set(needed(DataConfig(**usual), without=given)) <= set(table)
    )
    form = given if set(given) in _FORMS else next(fitting, None)
    if form is None:
        raise ConfigError(
            "model.name is a Hub id or a folder, so it is tuned as a language model. "
            "Say which text to learn from: data.prompt with data.response, data.messages, "
            f"data.text, or data.text with data.label. Now set: {', '.join(given) or 'none'}."
        )
    if len(form.get("text", ())) > 1 and "label" not in form:
        raise ConfigError("data.text names a pair, which is for a classifier. Set data.label too.")
    config = config.model_copy(update=form)
    sources.require(table, needed(config))
    if config.chat and not (config.response or config.messages):
        raise ConfigError("data.chat is for data.prompt with data.response. Remove it.")
    if config.response and config.chat is None:
        first_cells = (table[name].dropna().head(1) for name in needed(config))
        if any(chats.holds_messages(cell) for cells in first_cells for cell in cells):
            return config.model_copy(update={"chat": True})
    return config


def is_chat(config: DataConfig) -> bool:
    """Whether rows go through the model's chat template."""
    return bool(config.messages or config.chat)


def expected(config: DataConfig) -> list[str]:
    """The columns that the config names, and those that a usual form might."""
    candidates = config, *(DataConfig(**usual) for usual in _USUAL)
    return [*(name for form in candidates for name in needed(form)), *chats.OPTIONAL_COLUMNS]


def needed(config: DataConfig, without: Collection[str] = ()) -> list[str]:
    """The columns that the form reads."""
    names = []
    for key, value in config.model_dump(include={*KEYS} - {*without}, exclude_none=True).items():
        for template in value if key == "text" else [value]:
            names += [name for name in _FIELD.findall(template) if name] or [template]
    return list(dict.fromkeys(names))


def optional(config: DataConfig, columns: Collection[str]) -> list[str]:
    """The columns that a chat reads if the table has them."""
    skipped = [*(config.ignore or ()), *needed(config), config.site, config.group]
    names = chats.OPTIONAL_COLUMNS if is_chat(config) else ()
    return [name for name in names if name in columns and name not in skipped]


def empty_rows(config: DataConfig, table: pd.DataFrame) -> dict[str, NDArray[np.bool_]]:
    """By reason, the rows that hold nothing to learn. No row has two reasons."""
    if is_chat(config):
        return {"no answer": np.array([not chat.answers for chat in as_chats(config, table)], bool)}
    no_text = _has_no_text(_inputs(config, table))
    if not config.response:
        return {"no text": no_text}
    no_answer = np.array([not answers for answers in responses(config.response, table)], bool)
    return {"no prompt": no_text, "no response": no_answer & ~no_text}


def doubtful_nulls(config: DataConfig, table: pd.DataFrame) -> Iterator[tuple[str, Any]]:
    """Each column, with its first such row, in which a null may stand for an absent key."""
    for name in needed(config, without=["messages"]):
        for place, cell in table[name].items():
            if not cell_text.is_from_arrow(cell) or chats.holds_messages(cell):
                continue
            if cell_text.plain(cell, drop_nulls=True) != cell_text.plain(cell):
                yield name, place
                break


def inputs(config: DataConfig, table: pd.DataFrame) -> list[list[str]]:
    """Each row's prompt or text, and for a classifier of pairs its second text."""
    texts = _inputs(config, table)
    if len(empty := table.index[_has_no_text(texts)]):
        raise DataError(f"{at(empty[0])}: the text is empty. Fill it in, or remove the row.")
    return texts


def responses(template: str, table: pd.DataFrame) -> list[list[str]]:
    """Each row's right answers. The first is trained on."""
    cells = _filled(template, table)
    return [[text for text in cell_text.texts(cell) if text.strip()] for cell in cells]


def as_chats(config: DataConfig, table: pd.DataFrame, *, answered: bool = True) -> Iterator[Chat]:
    """Each row as a chat. Without `answered`, the response's column is not read."""
    present, blank = optional(config, table.columns), pd.Series(None, table.index, object)
    system, tools = (table[name] if name in present else blank for name in chats.OPTIONAL_COLUMNS)
    prompts = _filled(config.messages or config.prompt or "", table)
    rows = zip(
        table.index,
        chats.messages(system, "system"),
        chats.messages(prompts, None if config.messages else "user"),
        chats.messages(
            _filled(config.response, table) if config.response and answered else blank, "assistant"
        ),
        chats.tools(tools),
        strict=True,
    )
    for place, instruction, prompt, response, functions in rows:
        if prompt and prompt[0]["role"] != "system":
            prompt = instruction + prompt
        messages = prompt + response if prompt else []
        if functions:
            messages = [tool_calls.with_integers(each, functions) for each in messages]
        yield Chat(place, messages, functions, 1 if config.messages else len(prompt))


def _inputs(config: DataConfig, table: pd.DataFrame) -> list[list[str]]:
    if config.chat is None and not config.label:
        _require_no_chats(table[[name for name in needed(config) if name in table]])
    templates = config.text or [config.prompt or ""]
    return [list(map(cell_text.text, _filled(template, table))) for template in templates]


def _require_no_chats(table: pd.DataFrame) -> None:
    for name, column in table.items():
        if len(found := column.index[[chats.holds_messages(cell) for cell in column]]):
            raise DataError(
                f'{at(found[0])}: column "{name}" holds a chat\'s messages among plain text. Name '
                "it in data.messages, or set data.chat: true for the chat template, or false to "
                "learn it as JSON."
            )


def _has_no_text(texts: list[list[str]]) -> NDArray[np.bool_]:
    return np.array([not "".join(parts).strip() for parts in zip(*texts, strict=True)], bool)


def _filled(template: str, table: pd.DataFrame) -> pd.Series:
    """A column, or a template's text for each row. Braces in a cell stay as they are."""
    if template in table:
        return table[template]

    def fill(row: dict[str, Any]) -> str:
        return _FIELD.sub(lambda m: cell_text.text(row[m[1]]) if m[1] else m[0][0], template)

    return pd.Series(list(map(fill, table.to_dict("records"))), table.index, object, template)
