"""A regression: its terms, its fit from rows that are spread over the sites, and its results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sealfed.base.arrays import Floats
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.statistics import cox, likelihoods, newton
from sealfed.statistics.likelihoods import FAMILIES
from sealfed.statistics.newton import INTERCEPT, Maximum


@dataclass(frozen=True)
class Design:
    """What is fitted. It is stored in the schema, as a dict."""

    family: str
    terms: list[str]
    inputs: list[int]  # Each term's place among the encoded inputs. A reference level has no term.
    ridge: float
    site_effects: bool

    @property
    def has_intercept(self) -> bool:
        return self.family != "cox" and not self.site_effects

    @property
    def names(self) -> list[str]:
        return [INTERCEPT, *self.terms] if self.has_intercept else self.terms

    def fit(self, x: Floats, y: Floats, start: Floats) -> Summing[tuple[Maximum, Floats]]:
        """The maximum over all sites, and the weights to predict with.

        Args:
            x: This site's standardised terms.
            y: Its outcomes in a column, or for Cox its times and events in two.
            start: Weights to start from: the intercept, and then one for each term.
        """
        if self.family == "cox":
            own = cox.partial_likelihood(x, y[:, 0], y[:, 1])
        elif self.site_effects:
            own = likelihoods.with_site_effect(FAMILIES[self.family], x, y[:, 0])
        else:
            own = likelihoods.with_intercept(FAMILIES[self.family], x, y[:, 0])
        first = start if self.has_intercept else start[1:]
        found = yield from newton.maximise(own, first, self.ridge, self.names)
        weights = found.coefficients
        if self.family == "cox":
            weights = np.append(0, weights)
        elif self.site_effects:
            # A site outside the study has no effect of its own, and gets one that fits all sites.
            rest = likelihoods.with_intercept(FAMILIES[self.family], x[:, :0], y[:, 0], x @ weights)
            common = yield from newton.maximise(rest, start[:1], 0, [INTERCEPT])
            weights = np.append(common.coefficients, weights)
        return found, weights

    @staticmethod
    def linear_predictor(x: Floats, weights: Floats) -> Floats:
        """Equal rows get equal values, which a matrix product does not promise."""
        return np.asarray((x * weights[1:]).sum(1) + weights[0])

    def in_own_units(
        self, found: Maximum, centres: Floats, scales: Floats, target: tuple[float, float]
    ) -> Floats:
        """A row of estimates, and one of standard errors for a dispersion of 1."""
        undo = np.diag(np.append(1, 1 / scales))
        undo[0, 1:] = -centres / scales
        undo = target[1] * (undo if self.has_intercept else undo[1:, 1:])
        estimates = undo @ found.coefficients
        if self.has_intercept:
            estimates[0] += target[0]
        return np.stack([estimates, np.sqrt((undo @ found.inverse_information * undo).sum(1))])

    def degrees_of_freedom(self, found: Maximum) -> float:
        """The number of coefficients, less what the ridge penalty takes."""
        variances = found.inverse_information.diagonal()[self.has_intercept :]
        return float(len(self.names) - self.ridge * variances.sum())


def made_alike(values: ArrayLike) -> Summing[Floats]:
    """The mean of every site's copy. Machines differ in the last bits, and their states may not."""
    *totals, sites = yield from secure_sums.total(np.append(values, 1))
    return np.asarray(np.divide(totals, round(sites)))
