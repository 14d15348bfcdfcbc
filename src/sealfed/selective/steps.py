"""What the server does in clear for `cka-lora`. For any other method it does none of it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sealfed import arrays, lowrank, seeds
from sealfed.config import Config, MethodConfig
from sealfed.lowrank import Factors
from sealfed.protection.base import Adders
from sealfed.protection.clear import PREFIX, Arrays, ClearSum
from sealfed.selective import negotiation

_POWER_ITERATIONS = 2


def for_method(config: Config) -> Adders:
    if config.method.name != "cka-lora":
        return {}
    steps = {"quotas": _quotas, "negotiation": _negotiate, "svd": _svd}
    return {
        PREFIX + name: partial(ClearSum, name, partial(step, config.method))
        for name, step in steps.items()
    }


def svd_of_mean(
    settings: MethodConfig, terms: Sequence[Factors], weights: Sequence[float], rank: int, seed: int
) -> Factors:
    """Σ pᵢBᵢAᵢ, with the oversampled directions left in for the sites' last cut."""
    arrays.require_weight(sum(weights))
    shares = np.array(weights, np.float64) / sum(weights)
    mean = lowrank.added(Factors(p * f.b, f.a) for p, f in zip(shares, terms, strict=True))
    rank = min(rank + settings.oversampling, mean.rank)
    if not settings.rsvd:
        u, s, vt = np.linalg.svd(mean.b @ mean.a, full_matrices=False)
        return Factors(u * s, vt).cut(rank)
    iterations = settings.power_iterations
    iterations = _POWER_ITERATIONS if iterations is None else iterations
    return lowrank.randomised(mean, rank, iterations, seed)


def _quotas(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    importances = [site["importance"] for site in sites]
    return {"quotas": negotiation.quotas(importances, settings.hidden_columns)}


def _negotiate(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    agree = partial(negotiation.negotiate, shares=settings.shares)
    choose = agree if settings.negotiation else negotiation.union
    return {
        name: np.array(choose([site[name].T.tolist() for site in sites]), np.int64)
        for name in sites[0]
    }


def _svd(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    adapters, rank = [lowrank.by_module(site) for site in sites], int(sites[0]["rank"])
    means = {}
    for name in adapters[0]:
        terms = [adapter[name] for adapter in adapters]
        means[name] = svd_of_mean(settings, terms, weights, rank, seeds.derive(0, name))
    return lowrank.as_arrays(means)
