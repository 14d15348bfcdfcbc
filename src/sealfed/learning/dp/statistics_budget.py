"""What a site may spend on the statistics of the opening round: scaling, counts and categories."""

import math
from functools import cache

import torch

from sealfed.base.arrays import Floats
from sealfed.config.settings import Config
from sealfed.data.agreement.budget import Budget
from sealfed.learning.dp import noise
from sealfed.learning.dp.account import PrivacyEvent, Spending

_SHARE_OF_DELTA = 0.1


def budget(config: Config, spending: Spending, site: str, examples: int) -> Budget | None:
    """None without differential privacy. It is charged when its first noise is drawn."""
    privacy = config.privacy
    if not privacy.on:
        return None
    multiplier = _equivalent_multiplier(config, examples) / math.sqrt(privacy.statistics_share)
    delta = _SHARE_OF_DELTA * privacy.delta
    charge_once = cache(lambda: spending.add(site, PrivacyEvent(multiplier, 1.0, 1, delta)))

    def normal(count: int) -> Floats:
        charge_once()
        return noise.gaussian(torch.empty(count, dtype=torch.float64), 1.0).numpy()

    return Budget(multiplier, delta, normal)


def _equivalent_multiplier(config: Config, examples: int) -> float:
    """The noise multiplier of one Gaussian release that costs about what the whole run does."""
    from sealfed.learning.dp import accountant  # Opacus is slow to import.

    privacy, train = config.privacy, config.train
    if privacy.epsilon:
        return accountant.noise_for(privacy.epsilon, privacy.delta, 1.0, 1)
    rate = min(1, train.batch_size / examples)
    steps = config.rounds * (train.steps or (train.epochs or 1) / rate)
    return (privacy.noise or 0.0) / (rate * math.sqrt(steps))
