"""The server's steps in clear: those that the config's method declares, and no others."""

from functools import partial

from sealfed.config.settings import Config
from sealfed.protection.description import Adders
from sealfed.protection.selective.in_clear import PREFIX, ClearSum


def for_method(config: Config) -> Adders:
    return {
        PREFIX + name: partial(ClearSum, name, partial(step, config.method))
        for name, step in config.method.traits.clear_steps.items()
    }
