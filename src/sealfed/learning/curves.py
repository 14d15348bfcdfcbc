"""ROC, precision-recall and calibration, from counts of rows at each level of predicted risk."""

from typing import Any, NamedTuple

import numpy as np
import torch

from sealfed.base.arrays import Floats
from sealfed.learning import intervals

_BINS, _MOST_FOR_ONE = 2048, 1024  # Over all classes, and for any one.
_MAX_LOG_ODDS = 64.0
_STRETCH = 8  # Bins are finest near even odds, where an untrained model has all its rows.
_REACH = float(np.arcsinh(_STRETCH * _MAX_LOG_ODDS))

_ROC_POINTS = 51
_GROUPS, _FEWEST_IN_A_GROUP = 10, 10


class Ranking(NamedTuple):
    """One class against the rest: the rows at each level of its log-odds, in rising order."""

    log_odds: Floats
    others: Floats
    own: Floats


def histograms(logits: torch.Tensor, labels: torch.Tensor) -> Any:
    """For each class, histograms of its log-odds among the other rows and among its own."""
    by_class = _log_odds(logits)
    bins, found = min(_BINS // len(by_class), _MOST_FOR_ONE), []
    for index, log_odds in by_class.items():
        places = (torch.asinh(_STRETCH * log_odds) / _REACH + 1) / 2 * bins
        found.append(_two_counts(places.clamp(0, bins - 1).long(), labels == index, bins))
    return np.stack(found, dtype=np.int32)


def binned(totals: Any) -> list[Ranking]:
    """From the sum of some sites' `histograms`. Rows in one bin count as tied."""
    bins = totals.shape[-1]
    centres = np.sinh((2 * (np.arange(bins) + 0.5) / bins - 1) * _REACH) / _STRETCH
    return [Ranking(centres, *counts) for counts in np.rint(totals)]


def exact(logits: torch.Tensor, labels: torch.Tensor) -> list[Ranking]:
    """From the rows themselves, with a level for each distinct prediction."""
    rankings = []
    for index, log_odds in _log_odds(logits).items():
        levels, places = log_odds.unique(return_inverse=True)
        counts = _two_counts(places, labels == index, len(levels)).astype(float)
        rankings.append(Ranking(levels.numpy(), *counts))
    return rankings


def areas(rankings: list[Ranking]) -> dict[str, Any]:
    """`auc` with DeLong's interval, and `pr_auc` as average precision. Means over the classes."""
    if not (usable := _with_both_kinds(rankings)):
        return dict.fromkeys(["auc", "auc_ci", "pr_auc"])
    # The mean of the classes' standard errors is an upper bound on that of their mean.
    auc, std_error = map(float, np.mean([_delong(each) for each in usable], 0))
    fewest = min(min(each.own.sum(), each.others.sum()) for each in usable)
    # DeLong's variance is 0 if the classes do not overlap, and unknown from a single row.
    has_variance = std_error > 1e-12 and fewest > 1
    ends = (
        intervals.on_logit_scale(auc, std_error) if has_variance else intervals.wilson(auc, fewest)
    )
    precision = float(np.mean([_average_precision(each) for each in usable]))
    return {"auc": auc, "auc_ci": ends, "pr_auc": precision}


def roc(rankings: list[Ranking]) -> list[list[float]]:
    """Evenly spaced points of [1 - specificity, sensitivity], averaged over the classes."""
    lines, steps = [], np.linspace(0, 2, _ROC_POINTS)
    for _, *counts in _with_both_kinds(rankings):
        rates = [np.append(0, part[::-1].cumsum() / part.sum()) for part in counts]
        lines.append([np.interp(steps, rates[0] + rates[1], rate) for rate in rates])
    return list(np.mean(lines, 0).T.round(4).tolist()) if lines else []


def calibration(rankings: list[Ranking]) -> list[dict[str, Any]]:
    """The `predicted` and `observed` risk in up to ten groups, each of at least ten rows.

    Two classes are grouped by deciles of risk. With more, most probabilities are near 0, so all
    classes' probabilities are pooled, and grouped in steps of a tenth.
    """
    log_odds, others, own = map(np.concatenate, zip(*rankings, strict=True))
    risks, rows = (1 + np.tanh(log_odds / 2)) / 2, others + own
    places = (rows.cumsum() - rows / 2) / rows.sum() if len(rankings) == 1 else risks
    tenths = np.minimum(places * _GROUPS, _GROUPS - 1).astype(int)
    totals = np.stack([np.bincount(tenths, part, _GROUPS) for part in (rows, rows * risks, own)], 1)
    groups = [np.zeros(3)]
    for index, total in enumerate(totals):
        if min(groups[-1][0], totals[index:, 0].sum()) >= _FEWEST_IN_A_GROUP:
            groups.append(np.zeros(3))
        groups[-1] += total
    return [
        {
            "rows": int(count),
            "predicted": float(expected / count),
            "observed": float(events / count),
            "observed_ci": intervals.wilson(events / count, count),
        }
        for count, expected, events in groups
        if count >= _FEWEST_IN_A_GROUP
    ]


def _log_odds(logits: torch.Tensor) -> dict[int, torch.Tensor]:
    """By class. Of two classes, the first would only mirror the second."""
    classes = logits.shape[1]
    return {
        index: logits[:, index] - logits.index_fill(1, torch.tensor(index), -torch.inf).logsumexp(1)
        for index in (range(classes) if classes > 2 else [1])
    }


def _two_counts(places: torch.Tensor, is_own: torch.Tensor, levels: int) -> Any:
    return np.bincount((is_own * levels + places).numpy(), minlength=2 * levels).reshape(2, levels)


def _with_both_kinds(rankings: list[Ranking]) -> list[Ranking]:
    return [each for each in rankings if each.own.any() and each.others.any()]


def _delong(ranking: Ranking) -> tuple[float, float]:
    """The chance that a row of the class outranks another, ties as half, and its standard error."""
    _, others, own = ranking
    others_below = (others.cumsum() - others / 2) / others.sum()
    own_above = 1 - (own.cumsum() - own / 2) / own.sum()
    auc = own @ others_below / own.sum()
    variance = sum(
        counts @ (placements - auc) ** 2 / (counts.sum() * max(1, counts.sum() - 1))
        for counts, placements in ((own, others_below), (others, own_above))
    )
    return auc, variance**0.5


def _average_precision(ranking: Ranking) -> float:
    own, rows = ranking.own[::-1], (ranking.own + ranking.others)[::-1]
    return float(own @ (own.cumsum() / rows.cumsum().clip(min=1)) / own.sum())
