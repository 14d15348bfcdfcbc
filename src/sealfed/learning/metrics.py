"""Metrics from counts that add up across sites, so that no prediction is shared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sealfed.learning import curves, intervals
from sealfed.learning.training import Scores, Sums

MOST_FOR_CURVES = 32  # Classes. AUC and Matthews correlation need tables that grow with them.
TABLES_OF_COUNTS = ("recalls", "confusion", "curves")


def of_classes(logits: ArrayLike, labels: ArrayLike) -> dict[str, Any]:
    """Every score of a classifier, on rows that are all at hand. Ranks are exact, not binned.

    Args:
        logits: A row for each example and a column for each class. Log-probabilities will do.
        labels: Each example's class, as the number of its column. There must be at least one.

    Returns:
        The `loss`, what `class_scores` gives, and what `class_curves` gives.
    """
    found = torch.as_tensor(np.array(logits, np.float64)).clamp(min=-1e30)
    wanted = torch.as_tensor(np.array(labels, np.int64))
    sums = class_sums(found, wanted, final=True)
    exact = curves.exact(found, wanted) if "curves" in sums else None
    loss = float(torch.nn.functional.cross_entropy(found, wanted))
    return {"loss": loss} | class_scores(sums, exact) | class_curves(sums, exact)


def of_quantities(predictions: ArrayLike, targets: ArrayLike) -> Scores:
    """Every score of a regression, on rows that are all at hand.

    Args:
        predictions: One number for each example.
        targets: The true values, in the same units. There must be at least one.

    Returns:
        What `error_scores` gives.
    """
    found, wanted = (np.array(part, np.float64).ravel() for part in (predictions, targets))
    mean, std = wanted.mean(), float(wanted.std()) or 1.0
    sums = error_sums(torch.tensor((found - mean) / std), torch.tensor((wanted - mean) / std), True)
    return error_scores(
        sums | {"count": len(wanted), "diverged": not np.isfinite(found).all()}, std
    )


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
    logits = logits.double().nan_to_num()
    sums["recalls"] = np.stack([_counted(part, classes) for part in (labels, labels[right])])
    misses = logits.softmax(1)
    misses[torch.arange(len(labels)), labels] -= 1
    sums["brier"] = float(misses.square().sum()) / (2 if classes == 2 else 1)
    if classes <= MOST_FOR_CURVES:
        sums["confusion"] = _counted(labels * classes + guesses, classes**2)
        sums["curves"] = curves.histograms(logits, labels)
    return sums


def class_scores(sums: Mapping[str, Any], exact: list[curves.Ranking] | None = None) -> Scores:
    """The accuracy, and from final sums the rest. A name that ends in _ci is a 95% interval.

    Of two classes, the second is the positive one. With more, `auc` and `pr_auc` are means of
    each class against the rest.
    """
    if not sums.get("classified"):
        return {"accuracy": None}
    scores: Scores = {"accuracy": sums["correct"] / sums["classified"]}
    if "recalls" not in sums:
        return scores
    scores |= dict.fromkeys(["balanced_accuracy", "auc", "matthews"])
    actual, found = np.rint(sums["recalls"])
    if not actual.any():
        return scores
    held = actual > 0
    scores |= {
        "rows": int(actual.sum()),
        "accuracy_ci": intervals.wilson(scores["accuracy"], sums["classified"]),
        "majority_accuracy": float(actual.max() / actual.sum()),
        "balanced_accuracy": float(np.mean(found[held] / actual[held])),
        "balanced_accuracy_ci": intervals.mean_of_shares(found[held], actual[held]),
        "majority_balanced_accuracy": float(1 / held.sum()),
        "brier": float(sums["brier"] / actual.sum()),
    }
    if len(actual) == 2:
        for name, right, rows in zip(("specificity", "sensitivity"), found, actual, strict=True):
            scores[name] = float(right / rows) if rows else None
            scores[f"{name}_ci"] = intervals.wilson(right / rows, rows) if rows else None
    if "confusion" in sums:
        scores["matthews"] = _matthews(_confusion(sums))
        scores |= curves.areas(exact or curves.binned(sums["curves"]))
    return scores


def class_curves(
    sums: Mapping[str, Any], exact: list[curves.Ranking] | None = None
) -> dict[str, Any]:
    """The `confusion` matrix, a row for each true class, and the `roc` and `calibration` curves.

    It is empty unless the sums are a classifier's final ones, of some rows and few classes.
    """
    if "confusion" not in sums or not _confusion(sums).any():
        return {}
    rankings = exact or curves.binned(sums["curves"])
    return {
        "confusion": _confusion(sums).astype(int).tolist(),
        "roc": curves.roc(rankings),
        "calibration": curves.calibration(rankings),
    }


def error_sums(outputs: torch.Tensor, targets: torch.Tensor, final: bool) -> Sums:
    errors, targets = (outputs - targets).double().nan_to_num(0, 0, 0), targets.double()
    sums: Sums = {"errors": _totals(errors.square(), errors.abs(), targets, targets.square())}
    if final:
        sums["covariance"] = _totals(errors, errors * targets)
        [sums["quartic"]] = _totals(errors**4)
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
    """In the label's own units. `mean_rmse` is what always guessing the mean would get."""
    if sums["diverged"]:
        return dict.fromkeys(["accuracy", "rmse", "mae", "r2"])
    count = sums["count"]
    squared, absolute, mean, square = map(float, sums["errors"] / count)
    variance = max(0.0, square - mean**2)
    r2 = 1 - squared / variance if variance > 1e-12 else None
    scores: Scores = {"accuracy": None, "rmse": std * squared**0.5, "mae": std * absolute, "r2": r2}
    if "quartic" in sums:
        ends = intervals.positive_mean(squared, sums["quartic"] / count, count)
        scores["rmse_ci"] = ends and [std * end**0.5 for end in ends]
        scores |= {"mean_rmse": std * variance**0.5, "rows": round(count)}
    return scores


def _totals(*parts: torch.Tensor) -> Any:
    return np.array([float(part.sum().clamp(-1e30, 1e30)) for part in parts])


def _counted(values: torch.Tensor, size: int) -> Any:
    return np.bincount(values.numpy(), minlength=size)


def _confusion(sums: Mapping[str, Any]) -> Any:
    return np.rint(sums["confusion"]).reshape(len(sums["recalls"][0]), -1)


# scikit-learn has this for rows, but given counts it takes longer than a site's training.
def _matthews(confusion: Any) -> float:
    count, actual, guessed = confusion.sum(), confusion.sum(1), confusion.sum(0)
    spread = (count**2 - actual @ actual) * (count**2 - guessed @ guessed)
    return float((confusion.trace() * count - actual @ guessed) / spread**0.5) if spread else 0.0
