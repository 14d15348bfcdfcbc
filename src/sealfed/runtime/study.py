"""Everything that a run needs: its data as read, and then the model that the sites agree on."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from sealfed import methods
from sealfed.base import seeds
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError, explain
from sealfed.config import compatibility
from sealfed.config.registry import SELECTIVE_METHODS, TEXT_MODELS
from sealfed.config.settings import Config
from sealfed.data import examples, scaling
from sealfed.data.agreement.budget import Budget
from sealfed.data.agreement.secure_sums import Summing
from sealfed.data.examples import Examples, SiteData
from sealfed.data.schema import Schema
from sealfed.learning import models
from sealfed.learning.supervised import Loss, Supervised
from sealfed.learning.task import Setup, SiteIdentity
from sealfed.learning.training import Trainer
from sealfed.methods.base import Method
from sealfed.protocol.state import State

_TEXT_TRAINING = {"optimizer": "adamw", "lr": 0.003}  # An LSTM learns next to nothing by SGD.


class LocalData(Protocol):
    """The rows of the sites in this process."""

    names: list[str]
    left_out: Counter[str]
    terms: dict[str, Any]  # What other sites' data must have in common with it.

    def size(self, name: str) -> int:
        """A site's number of training rows."""

    def digest(self, name: str) -> str:
        """Changes with a site's rows and their order. It must never leave the site."""

    def agree(self, name: str, budget: Budget | None) -> Summing[tuple[Schema, Tensors]]:
        """One site's part in finding what all sites' models take and give, and the scaling."""

    def disclosed(self) -> dict[str, list[str]]:
        """By column, the values that have left these sites in the opening round."""

    def described(self, schema: Schema) -> Schema: ...

    def examples(self, schema: Schema) -> dict[str, SiteData]: ...


@dataclass(frozen=True, kw_only=True)
class Study(Setup):
    sites: dict[str, SiteData]
    schema: Schema
    start: State

    def fingerprint(self) -> compatibility.Terms:
        """Frozen weights are never sent, so a few of each stand in, as bfloat16 would hold them."""
        shapes = {name: t.shape for name, t in (self.start.shared | self.start.personal).items()}
        frozen = [
            parameter.detach().flatten()[:4].to("cpu", torch.bfloat16).tolist()
            for name, parameter in self.trainer.model.named_parameters()
            if not parameter.requires_grad and "original_module" not in name
        ]
        live = self.trainer.model.state_dict()
        frozen += [
            live[name].flatten()[:4].to("cpu", torch.bfloat16).tolist()
            for name in self.trainer.weights.constants
        ]
        return {
            "the model's shape": compatibility.digest(shapes),
            "the model's frozen weights": compatibility.digest(frozen),
        }

    def account(self, left_out: Counter[str]) -> dict[str, Any]:
        """What became of the rows and the columns."""
        schema = self.schema
        used = {feature.name: str(feature) for feature in schema.columns}
        whole = f"image of {'×'.join(map(str, schema.shape))}" if schema.kind == "image" else "text"
        return {
            "label": schema.label,
            "classes": None if schema.target else schema.classes,
            "used": used or dict.fromkeys(schema.features or (), whole),
            "unused": schema.unused,
            "train": sum(len(site.train) for site in self.sites.values()),
            "test": sum(len(site.test) for site in self.sites.values()),
            "left_out": dict(+left_out),
        }


@dataclass
class StudyDraft:
    """A study until its sites have agreed on the labels and the inputs, which shape the model."""

    config: Config
    local_data: LocalData
    method: Method
    equip: Callable[[Schema], Setup]
    from_python: list[str] = field(default_factory=list)  # What config.toml cannot describe.
    study: Study | None = None
    _agreed: str = ""

    def settle(self, agreed: str) -> Study:
        """From a schema's JSON. It is built and checked once, for all the sites in this process."""
        if self.study is None or agreed != self._agreed:
            schema, self._agreed = (
                self.local_data.described(Schema.parse(json.loads(agreed))),
                agreed,
            )
            self.study = None
            data = self.local_data.examples(schema)
            torch.manual_seed(seeds.derive(self.config.seed, "model"))
            setup = self.equip(schema)
            if setup.config.privacy.on or self.method.adds_noise:
                _guard(setup.trainer)
            for name, site in data.items():
                _rehearse(setup.trainer, name, site, schema)
            start = _first_state(self.method, setup)
            self.study = Study(**vars(setup), sites=data, schema=schema, start=start)
        return self.study


def prepare(
    config: Config,
    model: models.Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    method: methods.MethodSource | None = None,
    identity: SiteIdentity | None = None,
) -> StudyDraft:
    given = {"model": model, "sites": sites, "loss": loss, "method": method}
    chosen = methods.resolve(method or config.method.name)
    if method is not None:
        config = _checked_for(config, chosen)
    local_data: LocalData
    equip: Callable[[Schema], Setup]
    if config.model.pretrained:
        if model is not None or loss is not None:
            raise ConfigError(
                f'model.name is "{config.model.name}", a language model, so it takes no model= or '
                "loss=. To tune your own, save it with its tokenizer and name that folder."
            )
        from sealfed.learning.language import setup  # transformers is slow to import.

        local_data, equip = setup.prepare(config, sites, identity)
    else:
        source = config.model.name if model is None else model
        builder = None if source is None else models.resolve(source)
        if model is not None:
            config = _with(config, "model", name=None)
        local_data = local_data_of(
            config, sites, identity, not builder or models.takes(builder, "classes")
        )
        equip = partial(_ordinary, config, builder, loss)
    examples.check_sites(identity.everyone if identity else local_data.names, config.min_sites)
    from_python = [part for part, value in given.items() if value is not None]
    return StudyDraft(config, local_data, chosen, equip, from_python)


def local_data_of(
    config: Config,
    sites: Mapping[str, Any] | None,
    identity: SiteIdentity | None = None,
    classes: bool = False,
) -> LocalData:
    """Each kind is imported when it is needed, since pandas and transformers are slow to."""
    if config.model.pretrained:
        from sealfed.learning.language.corpus import Corpus

        return Corpus(config, sites, identity.name if identity else None)
    if sites is not None:
        return examples.PythonData(sites, classes)
    from sealfed.data.file_data import FileData

    return FileData(config, identity.name if identity else None)


def _ordinary(
    config: Config, builder: models.Builder | None, loss: Loss | None, schema: Schema
) -> Setup:
    if builder is None:
        name = models.default_name(schema)
        config, builder = _with(config, "model", name=name), models.BUILT_IN[name]
    chosen = config.train.model_fields_set & _TEXT_TRAINING.keys() or config.train.momentum
    if config.model.name in TEXT_MODELS and not chosen:
        config = _with(config, "train", **_TEXT_TRAINING)
    return Setup(config, Supervised(models.build(builder, schema), config.train, loss, schema))


def _with(config: Config, section: str, **changes: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=changes)})


def _checked_for(config: Config, method: Method) -> Config:
    """A built-in method from Python must pass the checks that its name in the config would."""
    name = methods.built_in_name(method)
    if name is None:
        return config
    named = _with(config, "method", name=name)
    Config(**{key: getattr(named, key) for key in named.model_fields_set})
    # The server and the sites take steps in clear only for the method that the config names.
    return named if name in SELECTIVE_METHODS else config


def _guard(trainer: Trainer) -> None:
    for name, layer in trainer.model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._NormBase) and layer.track_running_stats:
            raise _statistic(f"{name}.running_mean".lstrip("."))
    trainer.weights.guard()


def _statistic(name: str) -> ConfigError:
    return ConfigError(
        f'The model\'s "{name}" is a statistic of the data, which noise on the parameters would '
        "not protect. Keep only constants in buffers. In place of batch normalisation, use "
        "nn.GroupNorm."
    )


def _first_state(method: Method, setup: Setup) -> State:
    weights = setup.trainer.weights
    private = method.private(setup.config.method, weights) if method.private else ()
    initial = weights.read()
    return State(
        shared={name: tensor for name, tensor in initial.items() if name not in private},
        personal={name: tensor for name, tensor in initial.items() if name in private},
    )


def _rehearse(trainer: Trainer, name: str, site: SiteData, schema: Schema) -> None:
    if not len(site.train):
        raise DataError(f'Site "{name}" has no training examples.')
    for part in filter(len, (site.train, site.test)):
        scaled = scaling.applied(scaling.NEUTRAL if schema.scaled else {}, part)
        try:
            with trainer.weights.restored():
                trainer.rehearse(scaled)
            with trainer.weights.restored():
                changed = _changed_constants(trainer, scaled)
        except DataError:
            raise
        except Exception as error:
            raise ConfigError(
                f'The model and the loss do not fit the data of site "{name}". {explain(error)}'
            ) from error
        if changed:
            raise _statistic(changed[0])


@torch.no_grad()
def _changed_constants(trainer: Trainer, examples: Examples) -> list[str]:
    """Training would undo every change to these, so the model could not work as it was meant to."""
    names, model = trainer.weights.constants, trainer.model
    if not names:
        return []
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in names}
    model.train()
    list(trainer.losses(examples, examples.trial_rows()))
    after = model.state_dict()
    return [name for name in names if not torch.equal(before[name], after[name])]
