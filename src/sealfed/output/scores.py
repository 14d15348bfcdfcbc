"""Scores in words: which one leads, its interval, and what guessing would get."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Scores = Mapping[str, Any]

_SHARE, _AREA, _PLAIN = ".1%", ".3f", ".4g"


class Metric(NamedTuple):
    title: str
    form: str = _PLAIN
    rises: bool = False  # Whether it runs up to 1, which is best.
    guess: str | float | None = None  # What a constant answer gets, or the score that holds that.


METRICS = {
    "auc": Metric("AUC", _AREA, True, 0.5),
    "concordance": Metric("Concordance", _AREA, True, 0.5),
    "pr_auc": Metric("PR-AUC", _AREA, True),
    "accuracy": Metric("Accuracy", _SHARE, True, "majority_accuracy"),
    "balanced_accuracy": Metric("Balanced accuracy", _SHARE, True, "majority_balanced_accuracy"),
    "sensitivity": Metric("Sensitivity", _SHARE, True),
    "specificity": Metric("Specificity", _SHARE, True),
    "matthews": Metric("Matthews", _AREA, True, 0.0),
    "brier": Metric("Brier score", _AREA),
    "rmse": Metric("RMSE", guess="mean_rmse"),
    "mae": Metric("MAE"),
    "r2": Metric("R²", _AREA, True, 0.0),
    "perplexity": Metric("Perplexity"),
    "rouge_l": Metric("ROUGE-L", _AREA, True),
    "mmlu": Metric("MMLU", _SHARE, True),
    "loss": Metric("Loss"),
}
_Z = 1.96
_LEADING = ("concordance", "accuracy", "perplexity", "rmse")
_ONLY_IN_TABLES = ("pr_auc", "matthews", "brier")
_GUESSES = {"rmse": "always guessing the mean", "auc": "chance", "concordance": "chance"}


def headline(value: Callable[[str], float | None]) -> str:
    """The score by which models are compared, given a way to look scores up by name.

    Accuracy flatters a model where one class is most of the rows, so it leads only elsewhere.
    """
    if value("auc") is not None and value("sensitivity") is not None:
        return "auc"
    if (value("majority_accuracy") or 0) > 0.5:
        return "balanced_accuracy"
    return next((name for name in _LEADING if value(name) is not None), "loss")


def by_round(name: str) -> str:
    """The nearest score that every round has, since only the last evaluation has them all."""
    return "accuracy" if name in ("auc", "balanced_accuracy") else name


def metric(name: str) -> Metric:
    return METRICS.get(name) or Metric(name)


def guessing(value: Callable[[str], float | None], name: str) -> float | None:
    """What a model gets that always gives the commonest class, or the mean."""
    guess = metric(name).guess
    return value(guess) if isinstance(guess, str) else guess


def guess_name(name: str) -> str:
    return _GUESSES.get(name, "always guessing the majority")


def beats(name: str, ours: float, theirs: float) -> bool:
    margin = 1e-9 * abs(theirs)  # Equal scores may have been rounded in different sums.
    return ours > theirs + margin if metric(name).rises else ours < theirs - margin


def number(name: str, value: float | None) -> str:
    return "" if value is None else f"{value:{metric(name).form}}"


def interval(scores: Scores, name: str) -> str:
    return " to ".join(number(name, end) for end in scores.get(f"{name}_ci") or ())


def with_interval(scores: Scores | None, name: str) -> str:
    """As in "0.871 (0.812 to 0.914)". Empty if there is no such score."""
    if not scores or scores.get(name) is None:
        return ""
    ends = interval(scores, name)
    return number(name, scores[name]) + (f" ({ends})" if ends else "")


def line(scores: Scores | None, brief: bool = False) -> str:
    """A user's own metrics, the leading score with its interval and guessing, and the rest."""
    if scores is None:
        return "no score"
    lead, own, shown = headline(scores.get), scores.get("own_metrics", ()), []
    for name in dict.fromkeys([*own, lead, *METRICS]):
        if scores.get(name) is None or (name in _ONLY_IN_TABLES and name not in own):
            continue
        notes = [f"95% CI {ends}"] if name == lead and (ends := interval(scores, name)) else []
        if name in (lead, "accuracy") and (guess := guessing(scores.get, name)) is not None:
            notes.append(f"{guess_name(name)} gets {number(name, guess)}")
        aside = f" ({'; '.join(notes)})" if notes and not brief else ""
        shown.append(f"{in_a_sentence(name)} {number(name, scores[name])}{aside}")
    if scores.get("loss", 0) is None:
        shown.append("loss not finite")
    return shown[0] if brief else ", ".join(shown)


def in_a_sentence(name: str) -> str:
    title = metric(name).title
    is_a_word = name in METRICS and title[1:].islower() and name not in ("matthews", "brier")
    return title.lower() if is_a_word else title


def verdict(scores: Scores | None) -> str | None:
    """How a model fails to beat guessing, if it does. It ends a sentence such as "It is ..."."""
    if not scores:
        return None
    lead = headline(scores.get)
    if shortfall := _shortfall(scores, lead):
        return shortfall
    if lead != "auc" or not (shortfall := _shortfall(scores, "accuracy")):
        return None
    found = min(scores["sensitivity"], scores["specificity"])
    return (
        f"better than chance at ranking rows, but its answers are {shortfall}. It finds "
        f"{found:.0%} of one class, so use its probabilities with a threshold of your own"
    )


def least_loss(rounds: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """The `round` of least test `loss`, and the `last` loss, if that is clearly higher."""
    found = ((line, line.get("global") or line.get("personal") or {}) for line in rounds)
    losses = {
        line["round"]: scores["loss"]
        for line, scores in found
        if scores.get("loss") is not None and line["sites"] == rounds[-1]["sites"]
    }
    if not losses:
        return None
    best, last = min(losses, key=losses.__getitem__), losses[max(losses)]
    is_worse = last - losses[best] > max(0.02, 0.1 * abs(losses[best]))
    return {"round": best, "loss": losses[best], "last": last} if is_worse else None


def _shortfall(scores: Scores, name: str) -> str | None:
    value, guess = scores.get(name), guessing(scores.get, name)
    if value is None or guess is None:
        return None
    if name == "rmse":
        # Both errors are of the same rows, so their difference is surer than either of them.
        is_clear = scores["rows"] * (guess**2 - value**2) > (2 * _Z * value) ** 2
    else:
        is_clear = all(beats(name, end, guess) for end in scores.get(f"{name}_ci") or [value])
    if is_clear:
        return None
    how = "not clearly better" if beats(name, value, guess) else "no better"
    figures = f"{in_a_sentence(name)} {with_interval(scores, name)} against {number(name, guess)}"
    return f"{how} than {guess_name(name)}: {figures}"
