"""The share of a privacy budget that a site spends on statistics of its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from sealfed.base.arrays import Floats


@dataclass
class Budget:
    """One Gaussian mechanism, which can be divided: the parts' 1/multiplier² add up to its own."""

    multiplier: float  # The noise's standard deviation, for a sensitivity of 1.
    delta: float  # The chance allowed for releasing a category that one row alone holds.
    normal: Callable[[int], Floats]  # Secret standard normal draws.

    def take(self, share: float) -> "Budget":
        """Split off this share of what is left."""
        part = replace(self, multiplier=self.multiplier / math.sqrt(share))
        self.multiplier = self.multiplier / math.sqrt(1 - share) if share < 1 else math.inf
        return part

    def noisy(self, values: ArrayLike, sensitivity: float) -> Floats:
        """Add noise, which spends this whole budget.

        `sensitivity` bounds the L2 norm of what one row adds to the values.
        """
        exact = np.asarray(values, np.float64)
        noise = self.normal(exact.size).reshape(exact.shape)
        return exact + self.multiplier * sensitivity * noise
