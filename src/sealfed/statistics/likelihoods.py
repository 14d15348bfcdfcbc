"""One site's terms of a generalised linear model's log-likelihood, and their derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from sealfed.base.arrays import Floats

_BLOCK = 2048


class Derivatives(NamedTuple):
    """Each part adds up over the sites."""

    log_likelihood: float
    gradient: Floats
    information: Floats  # The negative Hessian.

    @classmethod
    def zeros(cls, terms: int) -> "Derivatives":
        return cls(0.0, np.zeros(terms), np.zeros((terms, terms)))


Likelihood = Callable[[Floats], Derivatives]


@dataclass(frozen=True)
class Family:
    """A distribution with its canonical link."""

    link: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]  # Of the linear predictor.
    variance: Callable[[Floats], Floats]  # Of the mean.
    log_density: Callable[[Floats, Floats], Floats]  # Of the outcome and the linear predictor.


FAMILIES = {
    "logistic": Family(
        special.logit,
        special.expit,
        lambda mean: mean * (1 - mean),
        lambda y, linear: y * linear - np.logaddexp(0, linear),
    ),
    "linear": Family(
        np.positive, np.positive, np.ones_like, lambda y, linear: -((y - linear) ** 2) / 2
    ),
    "poisson": Family(
        np.log,
        np.exp,
        np.positive,
        lambda y, linear: y * linear - np.exp(linear) - special.gammaln(y + 1),
    ),
}


def with_intercept(family: Family, x: Floats, y: Floats, offset: Floats | float = 0) -> Likelihood:
    """The first coefficient is an intercept that all sites share."""
    design = np.column_stack([np.ones(len(y)), x])
    return lambda beta: _derivatives(family, design, y, design @ beta + offset)


def with_site_effect(family: Family, x: Floats, y: Floats) -> Likelihood:
    """The profile likelihood: the site's own intercept is at its maximum, and is never sent."""

    def at(beta: Floats) -> Derivatives:
        linear = x @ beta
        intercept = site_effect(family, y, linear)
        if intercept is None:
            return Derivatives.zeros(len(beta))
        linear += intercept
        # Centring by these weights gives the Schur complement of the intercept's row.
        weights = family.variance(family.mean(linear))
        return _derivatives(family, x - weights @ x / weights.sum(), y, linear)

    return at


def site_effect(family: Family, y: Floats, linear: Floats) -> float | None:
    """The intercept that fits these rows best. None if it is infinite, as with no events."""
    with np.errstate(divide="ignore", over="ignore"):
        null = float(family.link(y.mean())) if len(y) else np.inf
        if not np.isfinite(null):
            return None

        def score(intercept: float) -> float:
            return float(np.arcsinh((y - family.mean(linear + intercept)).sum().clip(-1e300)))

        low, high = null - linear.max() - 1, null - linear.min() + 1
        return float(optimize.brentq(score, low, high, xtol=1e-14, maxiter=1000))


def weighted_products(x: Floats, weights: Floats) -> Floats:
    """xᵀ diag(weights) x, in blocks of rows that stay in the processor's cache."""
    total, roots = np.zeros((x.shape[1], x.shape[1])), np.sqrt(weights)[:, None]
    for start in range(0, len(x), _BLOCK):
        block = x[start : start + _BLOCK] * roots[start : start + _BLOCK]
        total += block.T @ block
    return total


def _derivatives(family: Family, x: Floats, y: Floats, linear: Floats) -> Derivatives:
    mean = family.mean(linear)
    total = float(family.log_density(y, linear).sum())
    return Derivatives(total, (y - mean) @ x, weighted_products(x, family.variance(mean)))
