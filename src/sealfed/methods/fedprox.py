"""FedProx (Li et al. 2020): FedAvg, with μ / 2 · ‖w - global‖² added to each site's loss."""

from pydantic import NonNegativeFloat

from sealfed.config.method_settings import MethodSettings
from sealfed.methods.base import Learner, Method, Round


class FedProxSettings(MethodSettings):
    mu: NonNegativeFloat = 0.01
    """For `fedprox`, the weight μ of the term that keeps local training near the global model."""


def fedprox(site: Learner) -> Round:
    trained = site.train(site.shared, anchor=site.shared, pull=site.settings.mu)
    site.shared = yield from site.average(trained)


METHOD = Method(fedprox, settings=FedProxSettings)
