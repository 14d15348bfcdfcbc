"""Everything that a run needs, loaded and checked before any training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sealfed import methods, models, seeds
from sealfed.config import Config
from sealfed.data import examples, scaling
from sealfed.data.examples import Schema, SiteData
from sealfed.errors import ConfigError, explain
from sealfed.methods.base import Method
from sealfed.rounds import first_state
from sealfed.state import State, Tensors
from sealfed.supervised import Loss, Supervised
from sealfed.training import Scores, Trainer


@dataclass(frozen=True)
class Study:
    config: Config
    sites: dict[str, SiteData]
    schema: Schema
    trainer: Trainer
    method: Method
    start: State
    from_python: list[str]  # The parts that config.toml cannot describe.
    ranks: dict[str, int] = field(default_factory=dict)  # Of each site's adapter.
    exam: Callable[[Tensors], Scores] | None = None  # Scores a model on public data.


def prepare(
    config: Config,
    model: models.Builder | None = None,
    sites: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    method: methods.MethodSource | None = None,
) -> Study:
    given = {"model": model, "sites": sites, "loss": loss, "method": method}
    from_python = [part for part, value in given.items() if value is not None]
    chosen = methods.resolve(method or config.method.name)
    ranks: dict[str, int] = {}
    exam = None
    if not config.model.pretrained:
        config, data, schema, trainer = _ordinary(config, model, sites, loss)
    elif model is None and loss is None:
        from sealfed.language import setup  # transformers is slow to import.

        data, schema, trainer, ranks, exam = setup.prepare(config, sites)
    else:
        raise ConfigError(
            f'model.name is "{config.model.name}", a language model, so it takes no model= or '
            "loss=. To tune your own, save it with its tokenizer and name that folder."
        )
    for site in data.items():
        _rehearse(trainer, *site)
    start = first_state(chosen, config, trainer.weights)
    return Study(config, data, schema, trainer, chosen, start, from_python, ranks, exam)


def _ordinary(
    config: Config, model: models.Builder | None, sites: Mapping[str, Any] | None, loss: Loss | None
) -> tuple[Config, dict[str, SiteData], Schema, Trainer]:
    source = config.model.name if model is None else model
    builder = None if source is None else models.resolve(source)

    if sites is None:
        from sealfed.data import files  # pandas is slow to import, and only files need it.

        data, schema = files.load(config.data, config.seed)
    else:
        data, schema = examples.from_python(sites, not builder or models.takes(builder, "classes"))
    examples.check_sites(data, config.min_sites)

    name = config.model.name if model is None else None
    if builder is None:
        name = models.default_name(schema.shape)
        builder = models.BUILT_IN[name]
    config = config.model_copy(update={"model": config.model.model_copy(update={"name": name})})
    torch.manual_seed(seeds.derive(config.seed, "model"))
    built = models.build(builder, schema.shape, schema.classes)
    return config, data, schema, Supervised(built, config.train, loss)


def _rehearse(trainer: Trainer, name: str, site: SiteData) -> None:
    for part in filter(len, (site.train, site.test)):
        try:
            trainer.rehearse(scaling.applied(scaling.NEUTRAL if site.raw else {}, part))
        except Exception as error:
            raise ConfigError(
                f'The model and the loss do not fit the data of site "{name}". {explain(error)}'
            ) from error
