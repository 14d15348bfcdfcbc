"""SHE-LoRA (arXiv 2505.21051): each site encrypts the agreed columns that it can afford."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sealfed.base import lowrank
from sealfed.methods import columns, selective
from sealfed.methods.base import Arrays, Learner, Method, Round
from sealfed.methods.lora import Budgets, keep_own_cut
from sealfed.protection.requests import ClearRequest
from sealfed.protection.selective import budgets

_WHOLE = 10**6  # Shares of a site's score are sent in millionths.


class SheSettings(columns.ColumnSettings):
    budgets: Budgets | None = None
    """For `she-lora`, how many columns each site encrypts, in any of the forms of `ranks`. The
    default is `hidden_columns`."""


def she_lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    activations = columns.observe(site, trained)
    counts = dict.fromkeys(activations.block_of, site.budget or 0)
    proposals = columns.propose(site, trained, activations, counts)
    offers = {}
    for name, proposal in proposals.items():
        # The server weighs what each split leaves uncovered, which order alone cannot tell it.
        shares = np.rint(_WHOLE * proposal.scores / (proposal.scores.sum() or 1)).astype(np.int64)
        offers[name] = np.stack([*proposal.encoded(), shares])
    agreed = yield ClearRequest("budgets", offers)
    hidden = {}
    for name, proposal in proposals.items():
        least, chosen = int(agreed[name][0]), proposal.encoder.true_columns(agreed[name][1:])
        hidden[name] = columns.AgreedColumns(chosen, len(proposal.best), least)
    largest = max(len(each.columns) for each in hidden.values())
    yield from columns.aggregate(site, trained, hidden, largest)


def server_columns(settings: SheSettings, uploads: Sequence[Arrays], _: Sequence[float]) -> Arrays:
    """For each matrix: the smallest budget, then a list of which each site encrypts a prefix."""
    agreed = {}
    for name in uploads[0]:
        proposals = [upload[name] for upload in uploads]
        least = min(proposal.shape[1] for proposal in proposals)
        agreed[name] = np.array([least, *budgets.agree(proposals)], np.int64)
    return agreed


METHOD = Method(
    she_lora,
    finish=keep_own_cut,
    settings=SheSettings,
    trains="adapter",
    clear_steps={
        "budgets": server_columns,
        "svd": partial(selective.mean_adapter, svd=lowrank.truncated),
    },
    server_settings=selective.SERVER_SETTINGS,
)
