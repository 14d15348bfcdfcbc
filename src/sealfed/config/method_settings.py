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
    """The federated algorithm, or your own as `"file.py:function"`. `describe` makes a cohort
    table, and `newton` fits the regressions. Under differential privacy, or if `lambda` is set,
    `ditto` takes the place of `finetune-cv` as the default."""
    options: dict[str, Any] = {}
    """Any settings for your own method, which reads them as `site.settings.options`."""
    server_optimizer: Literal["none", "momentum", "adam", "yogi"] = "none"
    """Treats each round's mean update as a gradient for this optimiser, as FedAvgM, FedAdam and
    FedYogi do."""
    server_lr: pydantic.PositiveFloat | None = None
    """The server optimiser's step size, which Flower calls `eta` or `server_learning_rate`. The
    default is 0.03 for `adam` and `yogi`, and otherwise 1."""
    server_momentum: float | None = pydantic.Field(default=None, ge=0, lt=1)
    """The decay of the server optimiser's first moment, β₁. The default is 0.7 for `momentum`, and
    otherwise 0.9."""
    server_beta2: float = pydantic.Field(default=0.99, ge=0, lt=1)
    """For the server optimisers `adam` and `yogi`, the decay of the second moment."""
    server_tau: pydantic.PositiveFloat = 0.001
    """For the server optimisers `adam` and `yogi`, the constant that is added to the square root of
    the second moment."""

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
