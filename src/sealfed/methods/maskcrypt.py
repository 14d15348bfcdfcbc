"""MaskCrypt (Hu and Li 2025): the values that most help an attacker are encrypted, and no others.

It takes whole models, or LoRA factors padded with zeros.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from sealfed.base.arrays import Tensors
from sealfed.learning.pretrained import lora_state
from sealfed.methods import selective
from sealfed.methods.base import Arrays, Learner, Method, Round, clamp_variances
from sealfed.methods.lora import keep_own_cut
from sealfed.protection.requests import ClearRequest, share
from sealfed.protection.selective import negotiation

_EXPOSED = "maskcrypt/exposed"  # Each global value as the server last saw it.


class MaskSettings(selective.SelectiveSettings):
    hidden_share: float = Field(default=0.01, gt=0, le=1)
    """For `maskcrypt`, the share of the parameters that is encrypted. Buffers always are."""


def maskcrypt(site: Learner) -> Round:
    import torch

    def flat(tensors: Tensors) -> torch.Tensor:
        return torch.cat([tensors[name].reshape(-1) for name in shapes])

    old, settings, weights = site.shared, site.settings, site.trainer.weights
    trained = site.train(lora_state.cut(old, site.rank) if site.rank else old)
    rows = settings.calibration_rows
    gradients = site.timer("calibrate", site.trainer.gradient, trained, site.data, rows)
    shapes = {name: old[name] for name in sorted(weights.parameters)}
    now, gradient = (flat(lora_state.padded(each, old)) for each in (trained, gradients))
    before = flat(old)
    exposed = old.get(_EXPOSED, before).clone()

    count = math.ceil(settings.hidden_share * len(now))
    best = (gradient * (exposed - now)).argsort(descending=True, stable=True)[:count]
    agreed = yield ClearRequest("mask", {"places": best.numpy()})
    mask = torch.zeros(len(now), dtype=torch.bool)
    mask[torch.tensor(agreed["places"])] = True

    # Buffers have no gradient to rank them by, so they are always hidden.
    hidden = {"masked": now[mask]} | {name: trained[name] for name in weights.buffers}
    origin = {"masked": before[mask]}
    mean = yield share(hidden, site.examples, origin=origin, precise=weights.buffers)
    clear = yield ClearRequest("mean", {"values": now[~mask].numpy()}, site.examples)
    exposed[~mask] = torch.tensor(clear["values"])
    whole = exposed.masked_scatter(mask, mean.pop("masked"))
    runs = whole.split([tensor.numel() for tensor in shapes.values()])
    new = {name: run.view_as(old[name]) for name, run in zip(shapes, runs, strict=True)}
    site.shared = new | clamp_variances(mean) | {_EXPOSED: exposed}
    site.figures = {"nominal_ratio": settings.hidden_share, "actual_ratio": count / len(now)}
    _keep_own(site)


def _keep_own(site: Learner) -> None:
    if site.rank:
        keep_own_cut(site)
        site.personal.pop(_EXPOSED, None)


def server_mask(settings: MaskSettings, uploads: Sequence[Arrays], _: Sequence[float]) -> Arrays:
    return {"places": negotiation.interleaved([upload["places"] for upload in uploads])}


def server_mean(
    settings: MaskSettings, uploads: Sequence[Arrays], weights: Sequence[float]
) -> Arrays:
    terms = zip(selective.normalised(weights), uploads, strict=True)
    mean = sum(p * upload["values"] for p, upload in terms)
    return {"values": np.asarray(mean, uploads[0]["values"].dtype)}


METHOD = Method(
    maskcrypt,
    finish=_keep_own,
    settings=MaskSettings,
    trains="either",
    clear_steps={"mask": server_mask, "mean": server_mean},
    server_settings=selective.SERVER_SETTINGS,
)
