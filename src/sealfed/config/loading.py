"""Settings as nested dicts, before they are checked: reading, overrides and absolute paths."""

import glob
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sealfed.base.errors import ConfigError
from sealfed.base.nesting import DEEPEST, TOO_DEEP, is_too_deep
from sealfed.config.registry import METHODS, PLUGINS, model_names, plugin_parts

# Overriding one key of a pair removes the other from its section.
_EXCLUSIVE = {
    "train": {"epochs", "steps"},
    "data": {"site", "split"},
    "privacy": {"epsilon", "noise"},
}

# The memory that tomllib takes grows with the square of a dotted key's length.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{DEEPEST}}}")

DATA_PATHS = ("data.path", "data.test", "data.images", "eval.mmlu")
_NAMES_OR_PATHS = (*PLUGINS, "model.adapter", "model.warm_start")
_MLFLOW = "log.mlflow"


def read(path: Path, kind: str = "config") -> dict[str, Any]:
    try:
        return anchored(_toml(path.read_text(encoding="utf-8-sig")), path.parent)
    except RecursionError:
        raise ConfigError(f"{path} {TOO_DEEP}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}") from None


def changed(settings: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """With "key=value" overrides, whose paths are relative to the working folder."""
    for override in overrides:
        key, text = split(override)
        settings = merged(settings, anchored(nested(key, parsed(key, text)), Path()))
    return dict(settings)


def split(override: str) -> tuple[str, str]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ConfigError(f'"{override}" is not KEY=VALUE, as in train.lr=0.05.')
    return key, text


def parsed(key: str, text: str) -> Any:
    """A TOML value, or else the text itself."""
    try:
        return _toml(f"value = {text}")["value"]
    except RecursionError:
        raise ConfigError(f"The value of {key[:60]} {TOO_DEEP}.") from None
    except ValueError:
        return text


def _toml(text: str) -> dict[str, Any]:
    """Raises RecursionError for any nesting past the limit, as tomllib does for some."""
    if _DEEP_KEY.search(text) or is_too_deep(found := tomllib.loads(text)):
        raise RecursionError
    return found


def nested(key: str, value: Any) -> dict[str, Any]:
    if key.count(".") >= DEEPEST:
        raise ConfigError(f"The key {key[:60]}... {TOO_DEEP}.")
    for name in reversed(key.split(".")):
        value = {name: value}
    return dict(value)


def flat(settings: Mapping[str, Any], depth: int = DEEPEST) -> dict[str, Any]:
    """By dotted key. Tables that lie more than `depth` levels down are left as values."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if depth and isinstance(value, dict):
            found |= {f"{key}.{inner}": each for inner, each in flat(value, depth - 1).items()}
        else:
            found[key] = value
    return found


def merged(
    base: Mapping[str, Any], changes: Mapping[str, Any], within: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Merge `changes` into `base`, table by table. `within` is the keys that lead to them."""
    # A sweep's cases and lists have sections too. Other inner tables hold the user's own keys.
    is_section = len(within) == 1 or (within[:1] == ("sweep",) and "method" not in within)
    exclusive = _EXCLUSIVE.get(within[-1], set()) if is_section else set()
    replaced = exclusive if exclusive & changes.keys() else set()
    result = {key: value for key, value in base.items() if key not in replaced}
    for key, value in changes.items():
        tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value, (*within, key)) if tables else value
    return result


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings with their paths made absolute."""
    for dotted in (*DATA_PATHS, *_NAMES_OR_PATHS, _MLFLOW):
        section, key = dotted.split(".")
        table = settings.get(section)
        value = table.get(key) if isinstance(table, dict) else None
        if isinstance(value, str) and _is_local(dotted, value, folder):
            base = folder.resolve()
            if key in ("path", "test") and glob.has_magic(value) and not (folder / value).exists():
                base = Path(glob.escape(str(base)))
            settings = merged(settings, {section: {key: str(base / Path(value).expanduser())}})
    return settings


def _is_local(key: str, value: str, folder: Path) -> bool:
    if key in (*DATA_PATHS, _MLFLOW):
        return "://" not in value
    if key == "model.warm_start" or plugin_parts(value) or value.startswith((".", "~")):
        return True
    # What is not a folder is taken for a Hub id.
    return value not in ("", *model_names(), *METHODS) and (folder / value).is_dir()
