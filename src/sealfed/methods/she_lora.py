"""SHE-LoRA (arXiv 2505.21051): each site hides as many columns of one agreed list as it can afford.

The server's steps are in `selective.steps`.
"""

import numpy as np

from sealfed.methods import columns
from sealfed.methods.base import Learner, Method, Round
from sealfed.methods.lora import keep_own_cut
from sealfed.protection.requests import ClearRequest

_WHOLE = 10**6


def she_lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    seen = columns.observe(site, trained)
    budgets = dict.fromkeys(seen.block_of, site.budget or 0)
    proposals = columns.propose(site, trained, seen, budgets)
    offers = {}
    for name, proposal in proposals.items():
        # The server weighs what each split leaves uncovered, which order alone cannot tell it.
        shares = np.rint(_WHOLE * proposal.scores / (proposal.scores.sum() or 1)).astype(np.int64)
        offers[name] = np.stack([*proposal.disguised(), shares])
    agreed = yield ClearRequest("budgets", offers)
    hidden = {}
    for name, proposal in proposals.items():
        least, chosen = int(agreed[name][0]), proposal.disguise.true_columns(agreed[name][1:])
        hidden[name] = columns.Hidden(chosen, len(proposal.best), least)
    largest = max(len(each.columns) for each in hidden.values())
    yield from columns.aggregate(site, trained, hidden, largest)


METHOD = Method(she_lora, finish=keep_own_cut)
