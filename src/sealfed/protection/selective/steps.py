"""What the server does in clear for the selective methods. For any other it does none of it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sealfed.base import arrays, lowrank, seeds
from sealfed.base.lowrank import Factors
from sealfed.config.settings import Config, MethodConfig
from sealfed.protection.requests import Adders
from sealfed.protection.selective import budgets, negotiation
from sealfed.protection.selective.in_clear import PREFIX, Arrays, ClearSum

_POWER_ITERATIONS = 2


def for_method(config: Config) -> Adders:
    by_method: dict[str, dict[str, Callable[..., Arrays]]] = {
        "cka-lora": {"quotas": _quotas, "negotiation": _negotiate, "svd": _svd},
        "she-lora": {"budgets": _budgets, "svd": _svd},
        "maskcrypt": {"mask": _mask, "mean": _mean},
    }
    steps = by_method.get(config.method.name, {})
    return {
        PREFIX + name: partial(ClearSum, name, partial(step, config.method))
        for name, step in steps.items()
    }


def svd_of_mean(
    settings: MethodConfig, terms: Sequence[Factors], weights: Sequence[float], rank: int, seed: int
) -> Factors:
    """Σ pᵢBᵢAᵢ, with the oversampled directions left in for the sites' last cut."""
    shares = _shares(weights)
    mean = lowrank.added(Factors(p * f.b, f.a) for p, f in zip(shares, terms, strict=True))
    rank = min(rank + settings.oversampling, mean.rank)
    if settings.name == "she-lora":
        return lowrank.truncated(mean, rank, seed)
    if not settings.rsvd:
        return lowrank.dense(mean, rank, seed)
    iterations = settings.power_iterations
    iterations = _POWER_ITERATIONS if iterations is None else iterations
    return lowrank.randomised(mean, rank, iterations, seed)


def _shares(weights: Sequence[float]) -> arrays.Floats:
    arrays.require_weight(sum(weights))
    return np.array(weights, np.float64) / sum(weights)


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


def _budgets(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """For each matrix the smallest budget, and then the list of which each site hides a prefix."""
    agreed = {}
    for name in sites[0]:
        proposals = [site[name] for site in sites]
        least = min(proposal.shape[1] for proposal in proposals)
        agreed[name] = np.array([least, *budgets.agree(proposals)], np.int64)
    return agreed


def _mask(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    return {"places": negotiation.interleaved([site["places"] for site in sites])}


def _mean(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    shares = _shares(weights)
    mean = sum(share * site["values"] for share, site in zip(shares, sites, strict=True))
    return {"values": np.asarray(mean, sites[0]["values"].dtype)}


def _svd(settings: MethodConfig, sites: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    adapters, rank = [lowrank.by_module(site) for site in sites], int(sites[0]["rank"])
    means = {}
    for name in adapters[0]:
        terms = [adapter[name] for adapter in adapters]
        means[name] = svd_of_mean(settings, terms, weights, rank, seeds.derive(0, name))
    return lowrank.as_arrays(means)
