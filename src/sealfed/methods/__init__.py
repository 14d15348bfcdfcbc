"""Federated algorithms, one to a file. A method says what to sum, and never sees a ciphertext."""

from sealfed.base.errors import ConfigError
from sealfed.config import plugins, registry
from sealfed.methods.base import Method, RoundFunction

MethodSource = str | Method | RoundFunction


def resolve(source: MethodSource) -> Method:
    """From a built-in name, "file.py:name", a `Method` or a round's function."""
    built_in = registry.methods()
    found = built_in.get(source) or plugins.load(source) if isinstance(source, str) else source
    if isinstance(found, Method):
        return found
    if not callable(found):
        raise ConfigError(f"A method is a function or a Method, not a {type(found).__name__}.")
    return next((each for each in built_in.values() if each.round is found), Method(found))


def built_in_name(method: Method) -> str | None:
    """The name of the built-in method with the same round, if there is one."""
    built_in = registry.methods()
    alike = [name for name, each in built_in.items() if each.round is method.round]
    return max(alike, key=lambda name: built_in[name] == method, default=None)
