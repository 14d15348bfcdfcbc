"""Metrics from counts that add up across sites, so that no prediction is shared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sealfed.learning.training import Scores, Sums

MOST_FOR_CURVES = 32  # Classes. AUC and Matthews correlation need tables that grow with them.

_BINS = 2048  # Over all classes.
_MAX_LOG_ODDS = 64.0


def class_sums(logits: torch.Tensor, labels: torch.Tensor, final: bool) -> Sums:
    """The tables take several ciphertexts, so only the final evaluation has them."""
    guesses, classes = logits.argmax(1), logits.shape[1]
    right = guesses == labels
    sums: Sums = {"classified": len(labels), "correct": int(right.sum())}
    if not final:
        return sums
    # A loss may ignore some labels, such as -100.
    known = (labels >= 0) & (labels < classes)
    logits, labels, guesses, right = logits[known], labels[known], guesses[known], right[known]
    sums["recalls"] = np.stack([_counted(part, classes) for part in (labels, labels[right])])
    if classes <= MOST_FOR_CURVES:
        sums["confusion"] = _counted(labels * classes + guesses, classes**2)
        sums["curves"] = _curves(logits.double().nan_to_num(), labels)
    return sums


def class_scores(sums: Mapping[str, Any]) -> Scores:
    if not sums.get("classified"):
        return {"accuracy": None}
    scores: Scores = {"accuracy": sums["correct"] / sums["classified"]}
    if "recalls" in sums:
        actual, found = np.rint(sums["recalls"])
        balanced = np.mean(found[actual > 0] / actual[actual > 0]) if actual.any() else None
        scores |= {"balanced_accuracy": balanced and float(balanced), "auc": None, "matthews": None}
    if "confusion" in sums and actual.any():
        scores["matthews"] = _matthews(np.rint(sums["confusion"]).reshape(len(actual), -1))
        areas = [_area(*curve) for curve in np.rint(sums["curves"]) if curve.any(1).all()]
        scores["auc"] = float(np.mean(areas)) if areas else None
    return scores


def error_sums(outputs: torch.Tensor, targets: torch.Tensor, final: bool) -> Sums:
    errors, targets = (outputs - targets).double().nan_to_num(0, 0, 0), targets.double()
    sums: Sums = {"errors": _totals(errors.square(), errors.abs(), targets, targets.square())}
    if final:
        sums["covariance"] = _totals(errors, errors * targets)
    return sums


def correlation(sums: Mapping[str, Any]) -> float:
    """Pearson's, of predictions and labels, from final sums. It is 0 if either is constant."""
    squared, _, mean, square = sums["errors"] / sums["count"]
    bias, product = sums["covariance"] / sums["count"]
    variance, with_errors = square - mean**2, product - bias * mean
    of_predictions = variance + 2 * with_errors + squared - bias**2
    if min(variance, of_predictions) < 1e-9:
        return 0.0
    return float((variance + with_errors) / (variance * of_predictions) ** 0.5)


def error_scores(sums: Mapping[str, Any], std: float) -> Scores:
    """In the label's own units."""
    if sums["diverged"]:
        return dict.fromkeys(["accuracy", "rmse", "mae", "r2"])
    squared, absolute, mean, square = map(float, sums["errors"] / sums["count"])
    variance = square - mean**2
    r2 = 1 - squared / variance if variance > 1e-12 else None
    return {"accuracy": None, "rmse": std * squared**0.5, "mae": std * absolute, "r2": r2}


def _curves(logits: torch.Tensor, labels: torch.Tensor) -> Any:
    """For each class, histograms of its log-odds among the other rows and among its own."""
    classes = logits.shape[1]
    chosen = range(classes) if classes > 2 else [1]
    bins, curves = _BINS // len(chosen), []
    for index in chosen:
        others = logits.index_fill(1, torch.tensor(index), -torch.inf).logsumexp(1)
        # Bins are finest near even odds, where an untrained model has all its rows.
        odds = torch.asinh(8 * (logits[:, index] - others)) / np.arcsinh(8 * _MAX_LOG_ODDS)
        places = ((odds + 1) / 2 * bins).clamp(0, bins - 1).long()
        curves.append(_counted((labels == index) * bins + places, 2 * bins).reshape(2, bins))
    return np.stack(curves)


def _totals(*parts: torch.Tensor) -> Any:
    return np.array([float(part.sum().clamp(-1e30, 1e30)) for part in parts])


def _counted(values: torch.Tensor, size: int) -> Any:
    return np.bincount(values.numpy(), minlength=size)


# scikit-learn has these two for rows, but given counts it takes longer than a site's training.
def _area(others: Any, own: Any) -> float:
    """The chance that a row of the class outranks another, with ties counted as half."""
    return float(own @ (others.cumsum() - others / 2) / (own.sum() * others.sum()))


def _matthews(confusion: Any) -> float:
    count, actual, guessed = confusion.sum(), confusion.sum(1), confusion.sum(0)
    spread = (count**2 - actual @ actual) * (count**2 - guessed @ guessed)
    return float((confusion.trace() * count - actual @ guessed) / spread**0.5) if spread else 0.0
