"""Everything that a run needs: its data as read, and then the model that the sites agree on."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sealfed import methods
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError, DataError, explain
from sealfed.config import compatibility, plugins
from sealfed.config.settings import Config
from sealfed.data import examples, holdout, scaling
from sealfed.data.examples import Examples, SiteData
from sealfed.data.schema import Schema
from sealfed.learning import giveaways, layers, models
from sealfed.learning.own_metrics import Metrics
from sealfed.learning.supervised import Loss
from sealfed.learning.task import LocalData, Setup, SiteIdentity, TaskInputs, seed_model
from sealfed.learning.training import Trainer
from sealfed.learning.warm_start import WarmStart
from sealfed.methods.base import Method
from sealfed.protocol.state import State

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Study(Setup):
    sites: dict[str, SiteData]
    schema: Schema
    start: State
    folds: list[dict[str, SiteData]] = field(default_factory=list)  # Each is like `sites`.
    pooled_model: dict[int, Tensors] = field(default_factory=dict)
    warm_start: WarmStart | None = None

    def fingerprint(self) -> compatibility.Terms:
        """Digests that sites compare. Frozen tensors count by their first values, in bfloat16."""
        shapes = {name: t.shape for name, t in (self.start.shared | self.start.personal).items()}
        originals = self.trainer.weights.unquantized()
        frozen = [
            originals.get(parameter, parameter)
            .detach()
            .flatten()[:4]
            .to("cpu", torch.bfloat16)
            .tolist()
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
        } | ({"the model of model.warm_start": self.warm_start.digest} if self.warm_start else {})

    def account(self, left_out: Counter[str]) -> dict[str, Any]:
        """Which rows and columns were used, and which were left out."""
        schema = self.schema
        used = {feature.name: str(feature) for feature in schema.columns}
        whole = f"image of {'×'.join(map(str, schema.shape))}" if schema.kind == "image" else "text"
        parts = [site.train for site in self.sites.values()]
        return {
            "label": schema.label,
            "classes": None if schema.target else schema.classes,
            "used": used or dict.fromkeys(schema.features or (), whole),
            "unused": schema.unused,
            "train": sum(len(site.train) for site in self.sites.values()),
            "test": sum(len(site.test) for site in self.sites.values()),
            "validation": sum(len(site.validation or ()) for site in self.sites.values()),
            "left_out": dict(+left_out),
            "is_exact": self.config.task.is_exact,
            "giveaways": giveaways.find(parts, schema) if self.config.task.has_model else {},
        }


@dataclass
class StudyDraft:
    """A study until its sites have agreed on the labels and the inputs, which shape the model."""

    config: Config
    local_data: LocalData
    method: Method
    equip: Callable[[Schema], Setup]  # Builds the model and its trainer.
    from_python: list[str] = field(default_factory=list)  # What config.toml cannot describe.
    warm_start: WarmStart | None = None
    code_terms: compatibility.Terms = field(default_factory=dict)  # Of the objects that it got.
    study: Study | None = None
    _agreed: str = ""

    def settle(self, agreed: str) -> Study:
        """Build and check the study from the agreed schema's JSON, once for all local sites."""
        if self.study is None or agreed != self._agreed:
            schema, self._agreed = (
                self.local_data.described(Schema.parse(json.loads(agreed))),
                agreed,
            )
            self.study = None
            data = self.local_data.examples(schema)
            seed_model(self.config)
            setup = self.equip(schema)
            if self.warm_start:
                self.warm_start.load(setup.trainer.model)
            if setup.config.privacy.on or self.method.adds_noise:
                setup.config.eval.check_private()
                _make_private(setup.trainer)
            for name, site in data.items():
                _check_site(setup.trainer, name, site, schema)
            if self.method.private and setup.config.task.trains == "model":
                setup.trainer.trace(_neutrally_scaled(data[min(data)].train, schema))
            start = _first_state(self.method, setup)
            sites, *folds = holdout.divided(data, setup.config)
            if self.method.pools:
                sites, *folds = map(_with_pooled_rows, [sites, *folds])
            self.study = Study(
                **vars(setup),
                sites=sites,
                schema=schema,
                start=start,
                folds=folds,
                warm_start=self.warm_start,
            )
        return self.study


@plugins.each_file_once()
def prepare(
    config: Config,
    model: models.Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    method: methods.MethodSource | None = None,
    identity: SiteIdentity | None = None,
    metrics: Metrics | None = None,
) -> StudyDraft:
    """Read the data and choose the task and the method. Without `identity`, for a simulation."""
    given = {"model": model, "sites": sites, "loss": loss, "method": method, "metrics": metrics}
    if metrics is not None and not config.task.takes_own_code:
        raise ConfigError(f'metrics= does not apply to the model "{config.model.name}".')
    chosen = methods.resolve(method or config.method.name)
    if method is not None:
        config = _checked_for(config, chosen)
    if chosen.pools and identity:
        raise ConfigError("This method trains on all sites' rows, so it is for simulation.")
    if chosen.pools:
        config = config.updated("train", workers=1)  # Each worker would repeat the training.
    # In a simulation only the data tells how many sites there are, so min_sites is fitted after.
    inputs = TaskInputs(model=model, sites=sites, loss=loss, metrics=metrics, identity=identity)
    prepared, local_data, build = config.task.prepare(
        config if identity else config.resolved(sites=2), inputs
    )
    examples.check_sites(identity.everyone if identity else local_data.names, prepared.min_sites)
    if not identity:
        min_sites = config.resolved(len(local_data.names)).min_sites
        prepared = prepared.model_copy(update={"min_sites": min_sites})
    from_python = [part for part, value in given.items() if value is not None]
    equip = partial(build, prepared)
    return StudyDraft(prepared, local_data, chosen, equip, from_python, _warm_start(config))


def _with_pooled_rows(sites: dict[str, SiteData]) -> dict[str, SiteData]:
    pooled = examples.pooled([sites[name].train for name in sorted(sites)])
    return {name: replace(site, pooled=pooled) for name, site in sites.items()}


def _warm_start(config: Config) -> WarmStart | None:
    if not config.model.warm_start:
        return None
    if config.privacy.on:
        log.warning("This run's ε does not cover what the model of model.warm_start has learnt.")
    return WarmStart.read(Path(config.model.warm_start))


def _checked_for(config: Config, method: Method) -> Config:
    """A built-in method from Python must pass the checks that its name in the config would."""
    name = methods.built_in_name(method)
    if name is None:
        return config
    named = config.updated("method", name=name)
    checked = Config(**{key: getattr(named, key) for key in named.model_fields_set})
    if checked.task.is_exact:
        return checked
    if checked.task is not config.task:
        raise ConfigError(
            f'Set method.name = "{name}" in the config, since it decides what trains.'
        )
    # The server and the sites take steps in clear only for the method that the config names.
    return named if named.method.traits.clear_steps else config


def _make_private(trainer: Trainer) -> None:
    for name, layer in trainer.model.named_modules():
        if layers.tracks_statistics(layer) and layer not in trainer.weights.frozen_layers:
            raise _statistic_error(f"{name}.running_mean".lstrip("."))
    trainer.weights.make_private()


def _statistic_error(name: str) -> ConfigError:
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


def _check_site(trainer: Trainer, name: str, site: SiteData, schema: Schema) -> None:
    """Fail before training if the model or the loss does not fit this site's examples."""
    if not len(site.train):
        raise DataError(f'Site "{name}" has no training examples.')
    for part in filter(len, (site.train, site.test)):
        scaled = _neutrally_scaled(part, schema)
        try:
            with trainer.weights.restored():
                trainer.check_examples(scaled)
            with trainer.weights.restored():
                changed = _changed_constants(trainer, scaled)
        except DataError:
            raise
        except Exception as error:
            raise ConfigError(
                f'The model and the loss do not fit the data of site "{name}". {explain(error)}'
            ) from error
        if changed:
            raise _statistic_error(changed[0])


def _neutrally_scaled(part: Examples, schema: Schema) -> Examples:
    return scaling.applied(scaling.NEUTRAL if schema.scaled else {}, part)


@torch.no_grad()
def _changed_constants(trainer: Trainer, examples: Examples) -> list[str]:
    """The frozen buffers that a forward pass changes. Private training would undo the change."""
    names, model = trainer.weights.constants, trainer.model
    if not names:
        return []
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in names}
    trainer.weights.training_mode()
    list(trainer.losses(examples, examples.trial_rows()))
    after = model.state_dict()
    return [name for name in names if not torch.equal(before[name], after[name])]
