"""Digests that people compare: of a card, of code, and of a roster with its study."""

import base64
import hashlib
import json
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sealfed.config import loading
from sealfed.config.registry import PLUGINS, plugin_parts
from sealfed.runtime.deploy.identities import Card

# An organiser who wanted two rosters with one fingerprint would need 2**80 tries.
_BYTES = 20


def of_cards(cards: Iterable[Card]) -> str:
    return _readable([card.to_dict() for card in sorted(cards, key=lambda card: card.name)])


def of_federation(cards: Iterable[Card], study: str) -> str:
    return _readable([of_cards(cards), study])


def of_study(config_file: Path) -> str:
    """The SHA-256 of a config file, and of the Python files that it names."""
    code = code_files(loading.read(config_file)).values()
    digests = [of_file(file) for file in (config_file, *code) if file.is_file()]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def of_file(file: Path) -> str:
    """As `sha256sum` gives it for the file with Unix line endings."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def code_files(settings: Mapping[str, Any]) -> dict[str, Path]:
    """The Python file of each setting that has the form "file.py:function", by dotted key."""
    return {
        key: parts[0]
        for key, value in loading.flat(settings, depth=1).items()
        if key in PLUGINS and isinstance(value, str) and (parts := plugin_parts(value))
    }


def _readable(value: Any) -> str:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    return "-".join(textwrap.wrap(base64.b32encode(digest[:_BYTES]).decode(), 4))
