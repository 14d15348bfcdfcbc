"""NbAFL (Wei et al., arXiv 1911.00222): each site clips its model and adds noise before upload."""

import math

from pydantic import PositiveFloat, PositiveInt

from sealfed.base.arrays import Tensors
from sealfed.config.method_settings import MethodSettings
from sealfed.methods.base import Learner, Method, Round

_CLIP = "nbafl/clip"


class NbaflSettings(MethodSettings):
    nominal_epsilon: PositiveFloat = 50.0
    """For `nbafl`, the ε in its formula for the noise, whose δ is `privacy.delta`. It is not a
    privacy guarantee."""
    exposures: PositiveInt = 1
    """For `nbafl`, the number of uploads L that its formula assumes an attacker sees."""
    clip: PositiveFloat | None = None
    """For `nbafl`, the norm C to which a site clips its weights. The default is twice the initial
    model's norm."""


def nbafl(site: Learner) -> Round:
    import torch

    from sealfed.data.agreement import secure_sums
    from sealfed.learning.dp import noise

    settings = site.settings
    if _CLIP not in site.shared:
        site.shared[_CLIP] = torch.tensor(settings.clip or 2 * _norm(site.shared) or 1.0)
    clip = float(site.shared[_CLIP])
    smallest = min(size for size, _ in (yield from secure_sums.union([site.examples])))
    constant = math.sqrt(2 * math.log(1.25 / site.config.privacy.delta))
    sigma = constant * settings.exposures * (2 * clip / smallest) / settings.nominal_epsilon
    # The paper's 2C/m does not hold for SGD. Clipping does bound any change of the data by 2C.
    site.local.account.spend(sigma / (2 * clip), 1.0, 1)

    trained = site.train(site.shared)
    shrink = max(1.0, _norm(trained) / clip)
    noisy = {name: t / shrink + noise.gaussian(t, sigma) for name, t in trained.items()}
    site.shared = yield from site.average(noisy)
    site.figures = {"sigma": sigma, "clip": clip}


def _norm(model: Tensors) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in model.values()))


METHOD = Method(nbafl, adds_noise=True, settings=NbaflSettings, trains_first=False)
