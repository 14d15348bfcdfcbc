"""Which columns of a table are the text, and the text that templates make of them."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from sealfed.base.errors import ConfigError, DataError
from sealfed.base.wording import at
from sealfed.config.settings import DataConfig

Chat = list[dict[str, Any]]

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
)
_FORMS = ({"prompt", "response"}, {"messages"}, {"text"}, {"text", "label"}, {"prompt", "label"})
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def resolved(config: DataConfig, columns: Collection[str]) -> DataConfig:
    """The config, with the keys of exactly one form."""
    given = config.model_dump(include=set(KEYS), exclude_none=True)
    fitting = (
        usual | given
        for usual in _USUAL
        if given.keys() <= usual.keys()
        and set(needed(DataConfig(**usual), without=given)) <= set(columns)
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
    return config.model_copy(update=form)


def expected(config: DataConfig) -> list[str]:
    """The columns that the config names, and those that a usual form might."""
    return [name for form in (config, *(DataConfig(**u) for u in _USUAL)) for name in needed(form)]


def needed(config: DataConfig, without: Collection[str] = ()) -> list[str]:
    """The columns that the form reads."""
    names = []
    for key, value in config.model_dump(include={*KEYS} - {*without}, exclude_none=True).items():
        for template in value if key == "text" else [value]:
            names += [name for name in _FIELD.findall(template) if name] or [template]
    return list(dict.fromkeys(names))


def inputs(config: DataConfig, table: pd.DataFrame) -> list[list[str]]:
    """Each row's prompt or text, and for a classifier of pairs its second text."""
    templates = config.text or [config.prompt or ""]
    texts = [list(_filled(template, table)) for template in templates]
    for place, *parts in zip(table.index, *texts, strict=True):
        if not "".join(parts).strip():
            raise DataError(f"{at(place)}: the text is empty. Fill it in, or remove the row.")
    return texts


def responses(template: str, table: pd.DataFrame) -> list[list[str]]:
    """Each row's right answers. The first is trained on."""
    cells = table[template] if template in table else _filled(template, table)
    found = []
    for place, cell in zip(table.index, cells, strict=True):
        found.append([text for text in map(_text, _listed(cell)) if text.strip()])
        if not found[-1]:
            raise DataError(f"{at(place)}: the response is empty. Fill it in, or remove the row.")
    return found


def chats(column: pd.Series) -> Iterator[Chat]:
    for place, cell in column.items():
        try:
            chat = [dict(turn) for turn in (json.loads(cell) if isinstance(cell, str) else cell)]
            # Parquet gives every message the keys of all of them.
            chat = [{k: v for k, v in turn.items() if v is not None} for turn in chat]
            if not chat or not all(isinstance(turn["role"], str) for turn in chat):
                raise ValueError
        except (KeyError, RecursionError, TypeError, ValueError):
            raise DataError(
                f'{at(place)}: column "{column.name}" must hold a list of messages, each with a '
                '"role" and its "content".'
            ) from None
        yield chat


def _filled(template: str, table: pd.DataFrame) -> Iterator[str]:
    """Only column names are looked up, and braces in a cell stay as they are."""
    if template in table:
        yield from map(_text, table[template])
        return
    for row in table.to_dict("records"):
        yield _FIELD.sub(lambda m: _text(row[m[1]]) if m[1] else m[0][0], template)  # noqa: B023


def _listed(cell: Any) -> list[Any]:
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else [cell]


def _text(cell: Any) -> str:
    lines = ("" if pd.isna(part) is True else str(part) for part in _listed(cell))
    return "\n".join(lines).replace("\r\n", "\n")
