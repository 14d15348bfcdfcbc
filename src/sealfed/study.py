"""Everything that a run needs, loaded and checked before any training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sealfed import methods, models, seeds
from sealfed.ckks.lanes import MOST_SITES
from sealfed.config import Config, ModelConfig
from sealfed.data import examples, scaling
from sealfed.data.examples import Schema, SiteData
from sealfed.errors import ConfigError, DataError, explain
from sealfed.methods.base import Method
from sealfed.rounds import first_state
from sealfed.state import State
from sealfed.training import Loss, Trainer


@dataclass(frozen=True)
class Study:
    config: Config
    sites: dict[str, SiteData]
    schema: Schema
    trainer: Trainer
    method: Method
    start: State
    from_python: list[str]  # The parts that config.toml cannot describe.


def prepare(
    config: Config,
    model: models.Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    method: methods.MethodSource | None = None,
) -> Study:
    given = {"model": model, "sites": sites, "loss": loss, "method": method}
    chosen = methods.resolve(method or config.method.name)
    source = config.model.name if model is None else model
    builder = None if source is None else models.resolve(source)

    if sites is None:
        from sealfed.data import files  # pandas is slow to import, and only files need it.

        data, schema = files.load(config.data, config.seed)
    else:
        data, schema = examples.from_python(sites, not builder or models.takes(builder, "classes"))
    _check_sites(data, config)

    name = config.model.name if model is None else None
    if builder is None:
        name = models.default_name(schema.shape)
        builder = models.BUILT_IN[name]
    config = config.model_copy(update={"model": ModelConfig(name=name)})
    torch.manual_seed(seeds.derive(config.seed, "model"))
    built = models.build(builder, schema.shape, schema.classes)
    trainer = Trainer(built, config.train, loss)
    for site in data.items():
        _rehearse(trainer, *site)

    start = first_state(chosen, config, trainer.weights)
    from_python = [part for part, value in given.items() if value is not None]
    return Study(config, data, schema, trainer, chosen, start, from_python)


def _check_sites(sites: Mapping[str, SiteData], config: Config) -> None:
    if len(sites) < config.min_sites:
        raise ConfigError(f"There are {len(sites)} site(s), and min_sites is {config.min_sites}.")
    if len(sites) > MOST_SITES:
        raise DataError(
            f"There are {len(sites):,} sites, and the limit is {MOST_SITES:,}. "
            "Keep the largest ones with data.sites."
        )
    for name in sites:
        if not isinstance(name, str) or not name:
            raise DataError(f"A site's name must be text, not {name!r}.")


def _rehearse(trainer: Trainer, name: str, site: SiteData) -> None:
    for part in filter(len, (site.train, site.test)):
        try:
            trainer.rehearse(scaling.applied(scaling.NEUTRAL if site.raw else {}, part))
        except Exception as error:
            raise ConfigError(
                f'The model and the loss do not fit the data of site "{name}". {explain(error)}'
            ) from error
