"""95% confidence intervals from sums, each as [low, high]. They take rows to be independent."""

import math
from statistics import NormalDist

import numpy as np

from sealfed.base.arrays import Floats

_Z = NormalDist().inv_cdf(0.975)


def wilson(share: float, rows: float) -> list[float]:
    """Wilson's score interval, for a share of so many rows."""
    pull = _Z**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(max(0, pull * share * (1 - share)) + pull**2 / 4) / (1 + pull)
    return [float(max(0, min(share, centre - reach))), float(min(1, max(share, centre + reach)))]


def mean_of_shares(hits: Floats, rows: Floats) -> list[float]:
    """For the mean of independent shares, by combining their Wilson intervals (MOVER)."""
    shares = hits / rows
    ends = np.array([wilson(*each) for each in zip(shares, rows, strict=True)])
    below, above = np.linalg.norm(ends - shares[:, None], axis=0) / len(rows)
    return [float(shares.mean() - below), float(shares.mean() + above)]


def on_logit_scale(estimate: float, std_error: float) -> list[float]:
    """For an estimate strictly between 0 and 1, so that the ends are too."""
    odds = estimate / (1 - estimate)
    factor = math.exp(_Z * std_error / (estimate * (1 - estimate)))
    return [end / (1 + end) for end in (odds / factor, odds * factor)]


def positive_mean(mean: float, mean_square: float, rows: float) -> list[float] | None:
    """For the mean of skewed positive values, such as squared errors, on the log scale."""
    if rows < 2 or mean <= 0:
        return None
    relative_variance = min(max(0.0, mean_square / mean**2 - 1), rows)
    factor = math.exp(_Z * math.sqrt(relative_variance / (rows - 1)))
    return [mean / factor, mean * factor]
