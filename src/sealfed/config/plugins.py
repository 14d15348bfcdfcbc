"""Users' own code, named in a config as "file.py:function"."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from sealfed.base.errors import ConfigError, explain
from sealfed.base.wording import suggestion
from sealfed.config.registry import plugin_parts

_loaded: ContextVar[dict[Path, ModuleType]] = ContextVar("loaded")


@contextmanager
def each_file_once() -> Iterator[None]:
    """Meanwhile, names from one file share its classes and its state. The next study's do not."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def load(reference: str) -> Any:
    """Run the file as Python would run a script, with its folder importable, and pick the name."""
    parts = plugin_parts(reference)
    if parts is None or not parts[0].is_file():
        raise ConfigError(f'"{reference}" names a file that does not exist.')
    (path, name), modules = parts, _loaded.get({})
    module = modules[path.resolve()] = modules.get(path.resolve()) or _run(path)
    if not hasattr(module, name):
        raise ConfigError(f'{path} has no "{name}".{suggestion(name, vars(module))}')
    return getattr(module, name)


def function(source: Any, key: str) -> Callable[..., Any]:
    """`source` is the value of the setting `key`, or the object that was given in its place."""
    found: object = load(source) if isinstance(source, str) else source
    if not callable(found):
        raise ConfigError(f"{key} must be a function, not a {type(found).__name__}.")
    return found


def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_sealfed_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    # In a kit, cached bytecode would count as more code for the site to approve.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"{path} cannot be run. {explain(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = before
    return module
