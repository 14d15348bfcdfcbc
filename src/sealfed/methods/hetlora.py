"""HetLoRA (Cho et al., arXiv 2401.06432): factors are padded with zeros and averaged.

Each site is weighted by the norm of its B·A, and prunes the ranks that a penalty has shrunk.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from sealfed.base import arrays
from sealfed.base.lowrank import A, B
from sealfed.config.method_settings import MethodSettings
from sealfed.learning.pretrained import lora_state
from sealfed.methods.base import Learner, Method, Round
from sealfed.protection.requests import share


class HetLoraSettings(MethodSettings):
    decay: float = Field(default=0.99, gt=0, le=1)
    """For `hetlora`, the share of its rank, rounded down, that a site keeps when it prunes."""
    penalty: NonNegativeFloat = 0.005
    """For `hetlora`, the weight in the loss of Σ ‖B's last columns‖ · ‖A's last rows‖."""


def hetlora(site: Learner) -> Round:
    _keep_own(site)
    received, settings = site.personal, site.settings
    kept = max(1, int(settings.decay * lora_state.rank(received)))
    tail = partial(_tail_norm, kept)
    trained = site.train(received, penalty=lambda live: settings.penalty * tail(live))
    site.personal = lora_state.cut(trained, kept) if tail(trained) < tail(received) else trained

    # ‖BA‖² is the sum of (BᵀB)∘(AAᵀ), which needs no dense product.
    matrices = lora_state.matrices(site.personal).values()
    squares = sum(np.sum((f.b.T @ f.b) * (f.a @ f.a.T), dtype=np.float64) for f in matrices)
    weight = max(float(squares), arrays.LIGHTEST**2 * 4) ** 0.5
    site.shared = yield share(
        lora_state.padded(site.personal, site.shared), weight, origin=site.shared
    )
    _keep_own(site)


def _keep_own(site: Learner) -> None:
    rank = lora_state.rank(site.personal) if site.personal else site.rank
    assert rank is not None
    site.personal = lora_state.cut(site.shared, rank)


def _tail_norm(kept: int, state: Mapping[str, Any]) -> Any:
    """Σ ‖B[:, kept:]‖·‖A[kept:]‖ over the layers."""
    import torch

    layers = [name.removesuffix(A) for name in state if name.endswith(A)]
    sizes = [state[name + B][:, kept:].norm() * state[name + A][kept:].norm() for name in layers]
    return torch.stack(sizes).sum()


METHOD = Method(hetlora, finish=_keep_own, settings=HetLoraSettings, trains="adapter")
