"""Methods say what to sum. None of them sees a ciphertext."""

from sealfed.base.errors import ConfigError
from sealfed.config import plugins
from sealfed.methods import (
    cka_lora,
    ditto,
    fedavg,
    fedper,
    ffa_lora,
    finetune,
    hetlora,
    local,
    lora,
    maskcrypt,
    nbafl,
    she_lora,
)
from sealfed.methods.base import Method, Steps

MethodSource = str | Method | Steps

BUILT_IN = {
    "local": local.METHOD,
    "fedavg": fedavg.METHOD,
    "finetune": finetune.METHOD,
    "fedper": fedper.METHOD,
    "ditto": ditto.METHOD,
    "nbafl": nbafl.METHOD,
    "lora": lora.METHOD,
    "cka-lora": cka_lora.METHOD,
    "she-lora": she_lora.METHOD,
    "hetlora": hetlora.METHOD,
    "ffa-lora": ffa_lora.METHOD,
    "maskcrypt": maskcrypt.METHOD,
}


def resolve(source: MethodSource) -> Method:
    found = BUILT_IN.get(source) or plugins.load(source) if isinstance(source, str) else source
    if isinstance(found, Method):
        return found
    if not callable(found):
        raise ConfigError(f"A method is a function or a Method, not a {type(found).__name__}.")
    return next((each for each in BUILT_IN.values() if each.round is found), Method(found))


def built_in_name(method: Method) -> str | None:
    """Of the built-in method whose round this one plays."""
    alike = [name for name, each in BUILT_IN.items() if each.round is method.round]
    return max(alike, key=lambda name: BUILT_IN[name] == method, default=None)
