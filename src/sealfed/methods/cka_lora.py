"""CKA-LoRA (Han et al. 2026): a few columns of each A are encrypted, and the rest is clear."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    model_validator,
)

from sealfed.base import lowrank
from sealfed.base.lowrank import Factors
from sealfed.methods import columns, selective
from sealfed.methods.base import Arrays, Learner, Method, Round
from sealfed.methods.lora import keep_own_cut
from sealfed.protection.requests import ClearRequest
from sealfed.protection.selective import negotiation, scores

if TYPE_CHECKING:
    from sealfed.learning.language.calibration import Activations

_POWER_ITERATIONS = 2


class CkaSettings(columns.ColumnSettings):
    beta: float = Field(default=1.0, ge=0, le=100)
    """For `cka-lora`, β in a block's importance, exp(-βC). A larger value encrypts fewer columns in
    the blocks that resemble others."""
    shares: list[NonNegativeFloat] = Field(default=[1.0, 1.0, 1.0], min_length=3, max_length=3)
    """For `cka-lora`, how a layer's quota is divided among columns that several sites propose, the
    highest scores, and each site's own best."""
    quotas: bool = True
    """For `cka-lora`, false gives every layer `hidden_columns` (the paper's ablation A1)."""
    negotiation: bool = True
    """For `cka-lora`, false encrypts every column that any site proposes (ablation A2)."""
    rsvd: bool = True
    """For `cka-lora`, false makes the server take a dense SVD (ablation A3)."""

    @model_validator(mode="after")
    def _some_share(self) -> Self:
        if not any(self.shares):
            raise ValueError("shares are all 0. At least one ranking must get places.")
        return self


def cka_lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    activations = columns.observe(site, trained)
    quotas = yield from _quotas(site, activations)
    proposals = columns.propose(site, trained, activations, quotas)
    offers = {name: np.stack(proposal.encoded()) for name, proposal in proposals.items()}
    agreed = yield ClearRequest("negotiation", offers)
    hidden = {}
    for name, proposal in proposals.items():
        chosen = np.sort(proposal.encoder.true_columns(agreed[name]))
        hidden[name] = columns.AgreedColumns(chosen, len(chosen), len(chosen))
    yield from columns.aggregate(site, trained, hidden, site.settings.hidden_columns)


def _quotas(
    site: Learner, activations: "Activations"
) -> Generator[ClearRequest, Any, dict[str, int]]:
    """How many columns of each matrix are encrypted. Those of one block share its quota."""
    if not site.settings.quotas:
        return dict.fromkeys(activations.block_of, site.settings.hidden_columns)
    similarity = site.timer("calibrate", scores.cka, activations.outputs)
    importance = scores.importance(similarity, site.settings.beta)
    agreed = yield ClearRequest("quotas", {"importance": importance})
    site.figures |= {"cka": similarity.round(2).tolist(), "quotas": agreed["quotas"].tolist()}
    return {name: int(agreed["quotas"][block]) for name, block in activations.block_of.items()}


def server_quotas(settings: CkaSettings, uploads: Sequence[Arrays], _: Sequence[float]) -> Arrays:
    importances = [upload["importance"] for upload in uploads]
    return {"quotas": negotiation.quotas(importances, settings.hidden_columns)}


def server_columns(settings: CkaSettings, uploads: Sequence[Arrays], _: Sequence[float]) -> Arrays:
    agree = partial(negotiation.negotiate, shares=settings.shares)
    choose = agree if settings.negotiation else negotiation.union
    return {
        name: np.array(choose([upload[name].T.tolist() for upload in uploads]), np.int64)
        for name in uploads[0]
    }


def server_svd(
    settings: CkaSettings, uploads: Sequence[Arrays], weights: Sequence[float]
) -> Arrays:
    iterations = settings.power_iterations
    iterations = _POWER_ITERATIONS if iterations is None else iterations

    def randomised(mean: Factors, rank: int, seed: int) -> Factors:
        return lowrank.randomised(mean, rank, iterations, seed)

    svd = randomised if settings.rsvd else lowrank.dense
    return selective.mean_adapter(settings, uploads, weights, svd)


METHOD = Method(
    cka_lora,
    finish=keep_own_cut,
    settings=CkaSettings,
    trains="adapter",
    clear_steps={"quotas": server_quotas, "negotiation": server_columns, "svd": server_svd},
    server_settings=selective.SERVER_SETTINGS,
)
