"""What `sealfed evaluate` found, in words."""

from collections.abc import Mapping
from typing import Any

from sealfed.output.summary_text import Rows

_SHARE, _AREA, _PLAIN = ".1%", ".3f", ".4g"
_SCORES = {
    "auc": ("AUC", _AREA),
    "concordance": ("Concordance", _AREA),
    "pr_auc": ("PR-AUC", _AREA),
    "accuracy": ("Accuracy", _SHARE),
    "majority_accuracy": ("Guessing the majority", _SHARE),
    "balanced_accuracy": ("Balanced accuracy", _SHARE),
    "sensitivity": ("Sensitivity", _SHARE),
    "specificity": ("Specificity", _SHARE),
    "matthews": ("Matthews", _AREA),
    "brier": ("Brier score", _AREA),
    "rmse": ("RMSE", _PLAIN),
    "mean_rmse": ("Guessing the mean", _PLAIN),
    "mae": ("MAE", _PLAIN),
    "r2": ("R²", _AREA),
    "loss": ("Loss", _PLAIN),
}
_NOT_SHOWN = ("majority_balanced_accuracy",)
_MOST_SHOWN_CLASSES = 5


def lines(found: Mapping[str, Any]) -> Rows:
    yield "Model", f'that of site "{found["site"]}"' if found["site"] else "global"
    yield "Rows", f"{found['rows']:,}"
    for reason, count in found["left_out"].items():
        yield "Rows left out", f"{count:,}: {reason}"
    if found.get("out_of_range"):
        yield "Out of range", f"{found['out_of_range']:,} of the rows, which are scored too"
    labels = found["labels"] or []
    if len(labels) == 2:
        yield "Positive class", str(labels[1])
    for name in dict.fromkeys([*_SCORES, *found]):
        if isinstance(value := found.get(name), float) and name not in _NOT_SHOWN:
            title, form = _SCORES.get(name, (name, _PLAIN))
            ends = found.get(f"{name}_ci")
            interval = f" (95% CI {ends[0]:{form}} to {ends[1]:{form}})" if ends else ""
            yield title, f"{value:{form}}{interval}"
    if "confusion" in found and 0 < len(labels) <= _MOST_SHOWN_CLASSES:
        for label, counts in zip(labels, found["confusion"], strict=True):
            guesses = (f'{n:,} as "{guess}"' for guess, n in zip(labels, counts, strict=True))
            yield f'Rows of "{label}"', "predicted " + ", ".join(guesses)
