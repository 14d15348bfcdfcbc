"""Opacus's Rényi accountant, and the one place where Opacus is imported."""

import logging
import warnings
from functools import cache

from sealfed.errors import ConfigError

# On import Opacus sets up the root logger, unless that has a handler. It is the program's to set.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus import GradSampleModule
    from opacus.accountants import RDPAccountant
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["DPOptimizer", "GradSampleModule", "epsilon", "noise_for"]

# Any orders give a true bound. Opacus's own are slower, and end too early for an ε below 0.3.
_ORDERS = [1.01, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, *range(4, 21), 24, 28, 32, 48, 64, 128, 512]
_LOOSE_BOUND = "Optimal order is the"


@cache
def epsilon(history: tuple[tuple[float, float, int], ...], delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _LOOSE_BOUND)
        return float(accountant.get_epsilon(delta, _ORDERS))


@cache
def noise_for(target: float, delta: float, rate: float, steps: int) -> float:
    """The noise multiplier at which `steps` spend between 99% and all of `target`."""
    aim = {"target_epsilon": target, "target_delta": delta, "epsilon_tolerance": target / 100}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _LOOSE_BOUND)
        try:
            return float(get_noise_multiplier(**aim, sample_rate=rate, steps=steps, alphas=_ORDERS))
        except ValueError:
            raise ConfigError(f"No noise meets privacy.epsilon = {target}. Raise it.") from None
