"""FedPer (Arivazhagan et al. 2019): the sites share the base layers, and each keeps its head."""

from typing import TYPE_CHECKING

from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config.method_settings import MethodSettings
from sealfed.config.section import Names
from sealfed.methods.base import Learner, Method, Round, if_never_sampled

if TYPE_CHECKING:
    from sealfed.learning.weights import Weights


class FedPerSettings(MethodSettings):
    head: Names | None = None
    """For `fedper`, the names of the modules that stay local. The default is the module named
    `head` unless it runs first, and otherwise the layer that runs last."""


def fedper(site: Learner) -> Round:
    site.shared = yield from site.average(train_with_head(site))


def train_with_head(site: Learner) -> Tensors:
    trained = site.train(site.shared | site.personal)
    site.personal = {name: trained[name] for name in site.personal}
    return trained


def head(settings: FedPerSettings, weights: "Weights") -> set[str]:
    """The tensors under method.head: by default the module "head", or the last to run."""
    names = [alias for aliases in weights.aliases.values() for alias in aliases]
    chosen = set()
    for prefix in settings.head or [_default_head(weights)]:
        under = {name for name in names if f"{name}.".startswith(f"{prefix}.")}
        if not under:
            modules = dict(weights.model.named_modules())
            raise ConfigError(
                f'method.head names "{prefix}", under which the model has nothing to train.'
                + suggestion(prefix, modules)
            )
        chosen |= under

    for aliases in weights.aliases.values():
        kept, sent = chosen.intersection(aliases), set(aliases) - chosen
        if kept and sent:
            raise ConfigError(
                f'The personal "{min(kept)}" is tied to the shared "{min(sent)}". '
                "Untie them, or name both or neither in method.head."
            )
    if chosen >= weights.parameters.keys():
        raise ConfigError("The head is the whole model, so fedper would share nothing.")
    return chosen & weights.aliases.keys()


def _default_head(weights: "Weights") -> str:
    # A scripted model cannot be traced, so its layers count in the order of their definition.
    order = weights.order_of_use or list(weights.parameters)
    in_head = [any(each.startswith("head.") for each in weights.aliases[name]) for name in order]
    # Some models call their input layer "head".
    if in_head[-1] or (any(in_head) and not in_head[0]):
        return "head"
    last = weights.aliases[order[-1]][-1]
    return last.rpartition(".")[0] or last


METHOD = Method(
    fedper, private=head, finish=if_never_sampled(train_with_head), settings=FedPerSettings
)
