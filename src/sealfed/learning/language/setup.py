"""From a config to the data, the adapted model and the ranks of a language study."""

from functools import partial
from typing import Any

from sealfed.base.errors import ConfigError
from sealfed.config.compatibility import Terms, digest
from sealfed.config.settings import Config
from sealfed.data.schema import Schema
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.classifier import Classifier
from sealfed.learning.language.corpus import Corpus
from sealfed.learning.language.generator import TextGenerator
from sealfed.learning.language.mmlu import MmluBenchmark
from sealfed.learning.pretrained import ranks
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.task import PreparedTask, Setup, SiteIdentity

# Tokenisers with one vocabulary can still differ in case, accents, spaces, digits and merges.
_PROBE = " The Patient's naïve  café bill:\t1234.56 €\r\n\nunremarkable ﬁndings, 病院 🙂 "


def prepare(config: Config, corpus: Corpus, identity: SiteIdentity | None) -> PreparedTask:
    settings = config.method
    wanted = ranks.of_sites(config, corpus.names, identity)
    budgets = ranks.by_site(
        "budget", settings.budgets or [settings.hidden_columns], corpus.names, identity
    )
    if config.eval.mmlu and corpus.form.label:
        raise ConfigError("eval.mmlu is for models that write, and this one is a classifier.")
    mmlu = MmluBenchmark(config.eval.mmlu, config.eval.shots) if config.eval.mmlu else None
    if identity:
        corpus.terms |= _tokenizer_terms(corpus.base.tokenizer)
    return PreparedTask(config, corpus, partial(_build, corpus, wanted, budgets, mmlu))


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
    wanted: dict[str, int],
    budgets: dict[str, int],
    mmlu: MmluBenchmark | None,
    config: Config,
    schema: Schema,
) -> Setup:
    trainer, site_ranks = first_adapter(config, corpus.base, schema, wanted)
    public_evaluation = (
        partial(mmlu.score, trainer, corpus.encoder)
        if mmlu and isinstance(trainer, TextGenerator)
        else None
    )
    return Setup(config, trainer, site_ranks, budgets, public_evaluation)


def first_adapter(
    config: Config, base: BaseModelInfo, schema: Schema, wanted: dict[str, int]
) -> tuple[TextGenerator | Classifier, dict[str, int]]:
    """A trainer that holds the global adapter which a run starts from, and each site's rank."""
    trainer = load_trainer(config, base, schema)
    return trainer, ranks.start(trainer.adapter, config, wanted)


def load_trainer(config: Config, base: BaseModelInfo, schema: Schema) -> TextGenerator | Classifier:
    adapter = Adapter.on(base, config, schema.classes)
    return (Classifier if schema.classes else TextGenerator)(adapter, base, config, schema)
