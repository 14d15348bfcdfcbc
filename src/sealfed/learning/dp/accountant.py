"""Opacus's Rényi accountant, and the one place where Opacus is imported."""

import logging
import math
import warnings
from collections import Counter
from functools import cache

from sealfed.base.errors import ConfigError
from sealfed.learning.dp.account import PrivacyEvent

# On import Opacus sets up the root logger, unless that has a handler. It is the program's to set.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus import GradSampleModule
    from opacus.accountants import RDPAccountant
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["GradSampleModule", "epsilon", "noise_for"]

# Any orders give a true bound. Opacus's own are slower, and end too early for an ε below 0.3.
_ORDERS = [1.01, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, *range(4, 21), 24, 28, 32, 48, 64, 128, 512]
_LOOSE_BOUND = "Optimal order is the"
_MOST_NOISE = 1e6


@cache
def epsilon(uses: tuple[PrivacyEvent, ...], delta: float) -> float:
    steps: Counter[tuple[float, float]] = Counter()
    for use in uses:
        steps[use.noise, use.rate] += use.steps
    if (delta := delta - sum(use.delta for use in uses)) <= 0:
        return math.inf
    accountant = RDPAccountant()
    accountant.history = [(noise, rate, count) for (noise, rate), count in steps.items()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _LOOSE_BOUND)
        return float(accountant.get_epsilon(delta, _ORDERS))


@cache
def noise_for(
    target: float, delta: float, rate: float, steps: int, spent: tuple[PrivacyEvent, ...] = ()
) -> float:
    """The noise multiplier for which `steps` and `spent` use 99% to 100% of the ε `target`."""

    def total(noise: float) -> float:
        return epsilon((*spent, PrivacyEvent(noise, rate, steps)), delta)

    low, high = 0.0, 10.0
    while total(high) > target:
        if (high := 2 * high) > _MOST_NOISE:
            raise ConfigError(f"No noise meets privacy.epsilon = {target}. Raise it.")
    while total(high) < 0.99 * target:
        middle = (low + high) / 2
        low, high = (low, middle) if total(middle) <= target else (middle, high)
    return high
