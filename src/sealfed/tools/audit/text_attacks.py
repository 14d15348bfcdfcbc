"""The attacks on a language model's update, and their scores."""

from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from sealfed.config.settings import Config
from sealfed.data.schema import Schema
from sealfed.learning.language import setup
from sealfed.learning.language.base_model import BaseModelInfo
from sealfed.learning.language.rouge import rouge_l
from sealfed.learning.pretrained import ranks
from sealfed.learning.task import seed_model
from sealfed.tools.audit import dager, leaks, sparse
from sealfed.tools.audit.dager import Guess
from sealfed.tools.audit.findings import BLIND, RECOVERED, SHOWN, Finding
from sealfed.tools.audit.ground_truth import GroundTruth
from sealfed.tools.audit.probe import Probe
from sealfed.tools.audit.transcript import Transcript

_MOST_CLASSES = 32
_MOST_COMPARED = 64  # Examples, each of which is compared with every guess.


def findings(
    config: Config, transcript: Transcript, number: int, site: str, truth: GroundTruth
) -> list[Finding]:
    return score(config, attack(config, transcript, number, site), truth)


def attack(config: Config, transcript: Transcript, number: int, site: str) -> dict[str, Guess]:
    """Run each attack. The arguments hold only what a server has."""
    base = BaseModelInfo.open(config)
    names = sorted({seen.site for seen in transcript.messages})
    wanted = ranks.of_sites(config, names, None)
    # The first adapter follows from the seed, and in a classifier from the number of classes too.
    for classes in [*range(2, _MOST_CLASSES + 1), 1] if config.data.label else [0]:
        seed_model(config)
        schema = Schema((), classes or None, labels=list(range(classes)) or None)
        trainer, own = setup.first_adapter(config, base, schema, wanted)
        probe = Probe(trainer)
        target = leaks.AttackTarget(
            config, transcript, number, site, own[site], probe.first + probe.second
        )
        if (view := leaks.view(target, trainer.adapter.read())).fits:
            break
    trainer.adapter.load(view.adapter)
    batch = config.train.batch_size * (config.train.steps or _MOST_COMPARED)
    return {
        "dager": dager.attack(probe, view, batch, adapted=False),
        "dager-adapted": dager.attack(probe, view, batch, adapted=True),
        "sparse": sparse.attack(probe, view),
    }


def score(config: Config, guesses: dict[str, Guess], truth: GroundTruth) -> list[Finding]:
    """The blind guess comes last. It is told how many tokens to name, which no attack is."""
    tokenizer = BaseModelInfo.open(config).tokenizer
    special, examples = set(tokenizer.all_special_ids), _sequences(truth.examples, truth.rows)
    true = {token for example in examples for token in example} - special
    others = [row for each in truth.others for row in _sequences(each, torch.arange(len(each)))]
    common = Counter(token for row in others for token in row if token not in special)
    blind = Guess({token for token, _ in common.most_common(len(true))}, others[: len(examples)])
    scored = []
    for name, guess in (guesses | {BLIND: blind}).items():
        guess = replace(guess, tokens=guess.tokens - special)
        exhibits = _exhibits(tokenizer, examples[:_MOST_COMPARED], guess)
        hits = len(guess.tokens & true)
        scores = {
            "token_recall": hits / max(1, len(true)),
            "token_precision": hits / max(1, len(guess.tokens)),
            "rouge_l": fmean(each["score"] for each in exhibits),
            "examples_recovered": fmean(each["score"] >= RECOVERED for each in exhibits),
            "tokens_named": len(guess.tokens),
            "tokens_true": len(true),
        }
        scored.append(Finding(name, scores, exhibits[:SHOWN]))
    return scored


def _sequences(examples: Any, rows: torch.Tensor) -> list[list[int]]:
    return [row.tokens.tolist() for row in examples.at(rows)]


def _exhibits(tokenizer: Any, examples: list[list[int]], guess: Guess) -> list[dict[str, Any]]:
    def text(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True))

    texts, exhibits = list(map(text, guess.sequences[:_MOST_COMPARED])), []
    for example in examples:
        overlaps = ((rouge_l([text(example)], each), each) for each in texts)
        overlap, closest = max(overlaps, default=(0.0, ""))
        pieces = [(text([token]), token in guess.tokens) for token in example]
        exhibits.append({"pieces": pieces, "text": closest, "score": overlap})
    return exhibits
