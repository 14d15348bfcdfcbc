"""Newton's method with step halving, on derivatives that are summed over the sites."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sealfed.base.arrays import Floats
from sealfed.base.errors import DataError
from sealfed.base.wording import listed
from sealfed.data.agreement import secure_sums
from sealfed.data.agreement.secure_sums import Summing
from sealfed.statistics.likelihoods import Derivatives, Likelihood

INTERCEPT = "(intercept)"

_MOST_STEPS = 100
_CONVERGED = 1e-7  # A step this short leaves an error near its square.
_NO_GAIN = 1e-14  # In the log-likelihood. Nearly collinear terms never take a step that short.
_LARGEST = 1e50  # A larger derivative means a step too far, and would not fit in a sum.
_NO_INFORMATION, _COLLINEAR = 1e-9, 1e-11
# Under separation the steps stay long while their gain vanishes.
_LONG_STEP, _SMALL_GAIN, _PATIENCE = 1e-2, 1e-4, 3

_RIDGE = "or set model.ridge"


class Maximum(NamedTuple):
    coefficients: Floats
    inverse_information: Floats  # With the penalty.
    log_likelihood: float  # Without it.
    steps: int


def maximise(
    own: Likelihood, start: Floats, ridge: float, terms: Sequence[str]
) -> Summing[Maximum]:
    """Maximise the sum of all sites' log-likelihoods, less ridge / 2 · ‖coefficients‖².

    Args:
        own: This site's likelihood.
        start: The first coefficients, alike at every site.
        ridge: The penalty's weight. The intercept has none.
        terms: The coefficients' names, for messages.

    Raises:
        DataError: If the maximum is not unique or not finite. The message names the terms.
    """
    penalty = ridge * np.array([term != INTERCEPT for term in terms])
    beta, step, best, stalled = start, np.zeros_like(start), -np.inf, 0
    for number in range(1, _MOST_STEPS + 1):
        total = yield from _summed(own, beta + step)
        value = total.log_likelihood - penalty @ (beta + step) ** 2 / 2
        if not value >= best - 1e-10 * (1 + abs(best)):
            step = step / 2
            continue
        beta, best = beta + step, value
        information = total.information + np.diag(penalty)
        if number == 1:
            _require_independent(information, terms)
        try:
            inverse = linalg.cho_solve(linalg.cho_factor(information), np.eye(len(beta)))
        except linalg.LinAlgError:
            break
        gradient = total.gradient - penalty * beta
        step = inverse @ gradient
        gain, length = step @ gradient, abs(step).max()
        if length < _CONVERGED or (gain < _NO_GAIN and length < _LONG_STEP):
            return Maximum(beta + step, inverse, total.log_likelihood, number)
        stalled = stalled + 1 if gain < _SMALL_GAIN and length > _LONG_STEP else 0
        if stalled == _PATIENCE and not ridge:
            break
    raise _separation(step, terms)


def _summed(own: Likelihood, beta: Floats) -> Summing[Derivatives]:
    """The log-likelihood is NaN if any site's overflowed."""
    upper = np.triu_indices(len(beta))
    with np.errstate(all="ignore"):
        value, gradient, information = own(beta)
    numbers = np.concatenate([[0, value], gradient, information[upper]])
    if not (abs(numbers) < _LARGEST).all():
        numbers = np.eye(1, len(numbers))[0]
    totals = yield from secure_sums.total(numbers)
    [overflows, value], gradient, triangle = np.split(totals, [2, 2 + len(beta)])
    information = np.empty((len(beta), len(beta)))
    information[upper] = information.T[upper] = triangle
    return Derivatives(np.nan if overflows > 0.5 else value, gradient, information)


def _require_independent(information: Floats, terms: Sequence[str]) -> None:
    diagonal = information.diagonal()
    if (is_flat := diagonal < _NO_INFORMATION).any():
        raise DataError(
            f'"{terms[int(is_flat.argmax())]}" does not vary within any site, so its effect '
            "cannot be told from the sites' own. Add its column to data.ignore."
        )
    correlation = information / np.sqrt(np.outer(diagonal, diagonal))
    factor, failed_at = linalg.lapack.dpotrf(correlation)
    unexplained = factor.diagonal() ** 2  # The share of each term that those before it leave.
    if failed_at:
        unexplained[failed_at - 1] = 0
    if not (is_collinear := unexplained < _COLLINEAR).any():
        return
    index = int(is_collinear.argmax())
    weights = np.linalg.solve(correlation[:index, :index], correlation[:index, index])
    others = [terms[each] for each in np.flatnonzero(abs(weights) > 1e-4).tolist()]
    raise DataError(
        f'"{terms[index]}" is collinear with {listed(others)}, so their effects cannot be told '
        f"apart. Add one of these columns to data.ignore, {_RIDGE}."
    )


def _separation(step: Floats, terms: Sequence[str]) -> DataError:
    lengths = {term: abs(each) for term, each in zip(terms, step, strict=True) if term != INTERCEPT}
    longest = sorted(lengths, key=lambda term: -lengths[term])
    growing = [term for term in longest if lengths[term] >= lengths[longest[0]] / 4]
    return DataError(
        f"The fit does not converge: the estimate for {listed(growing, 6)} grows without limit. "
        "This is separation: there, the outcome is predicted perfectly. Add the column to "
        f"data.ignore, merge its levels, {_RIDGE}."
    )
