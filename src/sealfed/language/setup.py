"""From a config to the data, the adapted model and the ranks of a language study."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch

from sealfed import lowrank, seeds, training
from sealfed.config import Config, DataConfig, suggestion
from sealfed.data.examples import Schema, SiteData
from sealfed.errors import ConfigError
from sealfed.language import attach, forms, parts, sites
from sealfed.language.adapter import Adapter
from sealfed.language.classifier import Classifier
from sealfed.language.mmlu import Mmlu
from sealfed.language.pretrained import Base
from sealfed.language.tokens import Encoder
from sealfed.language.writer import Writer
from sealfed.state import Tensors
from sealfed.training import Scores, Trainer

DEFAULT_RANK = 8

Exam = Callable[[Tensors], Scores]


def prepare(
    config: Config, given: Mapping[str, Any] | None
) -> tuple[dict[str, SiteData], Schema, Trainer, dict[str, int], Exam | None]:
    corpus = sites.read(config, given)
    form, labels = corpus.form, corpus.labels
    ranks = _ranks(config.method.ranks or [DEFAULT_RANK], corpus.sites)
    if config.eval.mmlu and labels:
        raise ConfigError("eval.mmlu is for models that write, and this one is a classifier.")
    mmlu = Mmlu(config.eval.mmlu, config.eval.shots) if config.eval.mmlu else None
    base, encoder = open_base(config, form)
    data = corpus.encoded(encoder)

    torch.manual_seed(seeds.derive(config.seed, "model"))
    tuner = load_tuner(config, base, labels)
    start = tuner.adapter.read()
    # A saved adapter keeps its whole rank, even if no site trains at it.
    saved = parts.rank(start) if config.model.adapter else 0
    if saved and not config.method.ranks:
        ranks = dict.fromkeys(ranks, saved)
    tuner.adapter.load(_as_svd(start, max(saved, *ranks.values()), config.seed))

    settings = {
        "data": form.model_dump(include={*forms.KEYS, "columns"}, exclude_none=True),
        "model": config.model.model_dump(include={"dtype", "max_length"}) | {"name": base.name},
        "eval": config.eval.model_dump(include={"max_new_tokens"}),
    }
    features = forms.needed(form, without=["response", "label"])
    schema = Schema((), len(labels) if labels else None, features, form.label, labels, settings)
    exam = partial(mmlu.score, tuner, encoder) if mmlu and isinstance(tuner, Writer) else None
    return data, schema, tuner, ranks, exam


def open_base(config: Config, form: DataConfig) -> tuple[Base, Encoder]:
    base = Base.open(config.model, training.device(config.train.device))
    return base, Encoder(base.tokenizer, form, min(config.model.max_length, base.context))


def load_tuner(config: Config, base: Base, labels: Sequence[Any] | None) -> Writer | Classifier:
    network, head = base.load(labels)
    if not config.model.adapter:
        model = attach.new(network, head, config.model.targets)
    elif config.model.targets:
        raise ConfigError("model.adapter brings its own targets. Remove model.targets.")
    else:
        model = attach.saved(network, head, config.model.adapter)
    model.to(training.device(config.train.device))
    adapter = Adapter(model, config.method, lambda: base.load(labels)[0])
    return (Classifier if labels else Writer)(adapter, base, config)


def _ranks(setting: list[int] | dict[str, int], names: Collection[str]) -> dict[str, int]:
    if isinstance(setting, list):
        if len(setting) > len(names):
            raise ConfigError(f"method.ranks has {len(setting)} ranks for {len(names)} sites.")
        return dict(zip(sorted(names), cycle(setting)))
    for name in sorted(setting.keys() - set(names)):
        raise ConfigError(
            f'method.ranks names "{name}", which is no site.{suggestion(name, names)}'
        )
    for name in sorted(set(names) - setting.keys()):
        raise ConfigError(f'method.ranks has no rank for the site "{name}".')
    return dict(sorted(setting.items()))


def _as_svd(state: Tensors, rank: int, seed: int) -> Tensors:
    return state | parts.tensors(
        {
            name: lowrank.truncated(factors, rank, seeds.derive(seed, "start", name))
            for name, factors in parts.matrices(state).items()
        }
    )
