"""The [method] table. Each method declares its own keys, and the table accepts those of all.

So a sweep can vary method.name while one config holds the settings of every method in it.
"""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from sealfed.base.wording import suggestion
from sealfed.config import registry
from sealfed.config.section import Section

if TYPE_CHECKING:
    from sealfed.methods.base import Method


def _known_method(name: str) -> str:
    if name in registry.METHODS or registry.plugin_parts(name):
        return name
    raise ValueError(
        f'There is no method "{name}". Use one of {", ".join(registry.METHODS)} or '
        f'"file.py:function".{suggestion(name, registry.METHODS)}'
    )


class MethodSettings(Section):
    """The keys of every method. A method subclasses this to add its own, each with a default."""

    model_config = pydantic.ConfigDict(defer_build=True)  # Only `method_table` is ever validated.

    name: Annotated[str, pydantic.AfterValidator(_known_method)] = "finetune-cv"
    options: dict[str, Any] = {}
    server_optimizer: Literal["none", "momentum", "adam", "yogi"] = "none"
    server_lr: pydantic.PositiveFloat | None = None
    server_momentum: float | None = pydantic.Field(default=None, ge=0, lt=1)
    server_beta2: float = pydantic.Field(default=0.99, ge=0, lt=1)
    server_tau: pydantic.PositiveFloat = 0.001

    @property
    def traits(self) -> "Method":
        """What the named method declares.

        A plug-in's file is not run to check a config. It gets the traits of `local`: either kind
        of model, and nothing in clear.
        """
        return registry.methods().get(self.name) or registry.methods()["local"]

    def __reduce__(self) -> tuple[Any, ...]:
        # Worker processes cannot import the composed class by its name.
        return parse_method_table, (self.model_dump(exclude_unset=True),)

    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...


@cache
def method_table() -> type[MethodSettings]:
    """One class that inherits the settings of every built-in method."""
    declared = dict.fromkeys(method.settings for method in registry.methods().values())
    inherited = {parent for settings in declared for parent in settings.__mro__[1:]}
    bases = tuple(settings for settings in declared if settings not in inherited)
    return pydantic.create_model("MethodTable", __base__=bases)


def parse_method_table(table: object) -> MethodSettings:
    return method_table().model_validate(table)
