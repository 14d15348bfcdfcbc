"""From a config to the data, the adapted model and the ranks of a language study."""

from collections.abc import Collection
from functools import partial
from itertools import cycle
from typing import Any

from sealfed.base import lowrank, seeds
from sealfed.base.arrays import Tensors
from sealfed.base.errors import ConfigError
from sealfed.base.wording import suggestion
from sealfed.config.compatibility import Terms, digest
from sealfed.config.settings import Config
from sealfed.data.schema import Schema
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.classifier import Classifier
from sealfed.learning.language.corpus import Corpus
from sealfed.learning.language.generator import TextGenerator
from sealfed.learning.language.mmlu import MmluBenchmark
from sealfed.learning.pretrained import lora_state
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.task import PreparedTask, Setup, SiteIdentity

DEFAULT_RANK = 8

# Tokenisers with one vocabulary can still differ in case, accents, spaces, digits and merges.
_PROBE = " The Patient's naïve  café bill:\t1234.56 €\r\n\nunremarkable ﬁndings, 病院 🙂 "


def prepare(config: Config, corpus: Corpus, identity: SiteIdentity | None) -> PreparedTask:
    settings = config.method
    ranks = by_site("rank", settings.ranks or [DEFAULT_RANK], corpus.names, identity)
    budgets = by_site(
        "budget", settings.budgets or [settings.hidden_columns], corpus.names, identity
    )
    if config.eval.mmlu and corpus.form.label:
        raise ConfigError("eval.mmlu is for models that write, and this one is a classifier.")
    mmlu = MmluBenchmark(config.eval.mmlu, config.eval.shots) if config.eval.mmlu else None
    if identity:
        corpus.terms |= _tokenizer_terms(corpus.base.tokenizer)
    return PreparedTask(config, corpus, partial(_build, corpus, ranks, budgets, mmlu))


def _tokenizer_terms(tokenizer: Any) -> Terms:
    """By what a tokeniser does, since its files differ between releases of transformers."""
    vocabulary, ends = tokenizer.get_vocab(), [tokenizer.bos_token_id, tokenizer.eos_token_id]
    probe = tokenizer(_PROBE, verbose=False).input_ids
    return {
        "tokenizer.vocabulary": f"{len(vocabulary)} tokens, of digest {digest(vocabulary)}",
        "tokenizer.bos_and_eos": ends,
        "tokenizer.splitting": f"a sample in {len(probe)} tokens, of digest {digest(probe)}",
        "tokenizer.chat_template": tokenizer.chat_template or "none",
    }


def _build(
    corpus: Corpus,
    ranks: dict[str, int],
    budgets: dict[str, int],
    mmlu: MmluBenchmark | None,
    config: Config,
    schema: Schema,
) -> Setup:
    trainer, ranks = first_adapter(config, corpus.base, schema, ranks)
    public_evaluation = (
        partial(mmlu.score, trainer, corpus.encoder)
        if mmlu and isinstance(trainer, TextGenerator)
        else None
    )
    return Setup(config, trainer, ranks, budgets, public_evaluation)


def first_adapter(
    config: Config, base: BaseModelInfo, schema: Schema, ranks: dict[str, int]
) -> tuple[TextGenerator | Classifier, dict[str, int]]:
    """A trainer that holds the global adapter which a run starts from, and each site's rank."""
    trainer = load_trainer(config, base, schema)
    start = trainer.adapter.read()
    # A saved adapter keeps its whole rank, even if no site trains at it.
    saved = lora_state.rank(start) if config.model.adapter else 0
    if saved and not config.method.ranks:
        ranks = dict.fromkeys(ranks, saved)
    trainer.adapter.load(_as_svd(start, max(saved, *ranks.values()), config.seed))
    return trainer, ranks


def load_trainer(config: Config, base: BaseModelInfo, schema: Schema) -> TextGenerator | Classifier:
    adapter = Adapter.on(base, config, schema.classes)
    return (Classifier if schema.classes else TextGenerator)(adapter, base, config, schema)


def by_site(
    noun: str,
    setting: list[int] | dict[str, int],
    names: Collection[str],
    identity: SiteIdentity | None,
) -> dict[str, int]:
    key = f"method.{noun}s"
    if identity:
        # A table may name sites that were added after this one's kit was made.
        names = [identity.name, *setting] if isinstance(setting, dict) else identity.everyone
    if isinstance(setting, list):
        if len(setting) > len(names):
            raise ConfigError(f"{key} has {len(setting)} {noun}s for {len(names)} sites.")
        return dict(zip(sorted(names), cycle(setting)))
    if unknown := setting.keys() - set(names):
        name = min(unknown)
        raise ConfigError(f'{key} names "{name}", which is no site.{suggestion(name, names)}')
    if missing := set(names) - setting.keys():
        raise ConfigError(f'{key} has no {noun} for the site "{min(missing)}".')
    return dict(sorted(setting.items()))


def _as_svd(state: Tensors, rank: int, seed: int) -> Tensors:
    return state | lora_state.tensors(
        {
            name: lowrank.truncated(factors, rank, seeds.derive(seed, "start", name))
            for name, factors in lora_state.matrices(state).items()
        }
    )
