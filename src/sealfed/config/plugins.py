"""Users' own models and methods, named in a config as "file.py:function"."""

import importlib.util
import sys
from typing import Any

from sealfed.base.errors import ConfigError, explain
from sealfed.base.wording import suggestion
from sealfed.config.registry import plugin_parts


def load(reference: str) -> Any:
    """Run the file as Python would run a script, with its folder importable, and pick the name."""
    parts = plugin_parts(reference)
    if parts is None or not parts[0].is_file():
        raise ConfigError(f'"{reference}" names a file that does not exist.')
    path, name = parts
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
    if not hasattr(module, name):
        raise ConfigError(f'{path} has no "{name}".{suggestion(name, vars(module))}')
    return getattr(module, name)
