"""CKA-LoRA (Han et al. 2026): a few columns of each A are encrypted, and all else goes in clear.

The server's steps are in `selective.steps`.
"""

from collections.abc import Generator
from typing import Any

import numpy as np

from sealfed.learning.language.calibration import Seen
from sealfed.methods import columns
from sealfed.methods.base import Learner, Method, Round
from sealfed.methods.lora import keep_own_cut
from sealfed.protection.requests import ClearRequest
from sealfed.protection.selective import scores


def cka_lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    seen = columns.observe(site, trained)
    quotas = yield from _quotas(site, seen)
    proposals = columns.propose(site, trained, seen, quotas)
    offers = {name: np.stack(proposal.disguised()) for name, proposal in proposals.items()}
    agreed = yield ClearRequest("negotiation", offers)
    hidden = {}
    for name, proposal in proposals.items():
        chosen = np.sort(proposal.disguise.true_columns(agreed[name]))
        hidden[name] = columns.Hidden(chosen, len(chosen), len(chosen))
    yield from columns.aggregate(site, trained, hidden, site.settings.hidden_columns)


def _quotas(site: Learner, seen: Seen) -> Generator[ClearRequest, Any, dict[str, int]]:
    """How many columns each matrix hides. Those of one block share its quota."""
    if not site.settings.quotas:
        return dict.fromkeys(seen.block_of, site.settings.hidden_columns)
    similarity = site.timer("calibrate", scores.cka, seen.outputs)
    importance = scores.importance(similarity, site.settings.beta)
    agreed = yield ClearRequest("quotas", {"importance": importance})
    site.figures |= {"cka": similarity.round(2).tolist(), "quotas": agreed["quotas"].tolist()}
    return {name: int(agreed["quotas"][block]) for name, block in seen.block_of.items()}


METHOD = Method(cka_lora, finish=keep_own_cut)
