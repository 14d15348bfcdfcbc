"""What `sealfed evaluate` found, in words."""

from collections.abc import Mapping
from typing import Any

from sealfed.output import scores
from sealfed.output.summary_text import Rows

_GUESSES = {metric.guess for metric in scores.METRICS.values()}
_GUESS_TITLES = {"accuracy": "Guessing the majority", "rmse": "Guessing the mean"}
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
    for name in dict.fromkeys([*scores.METRICS, *found]):
        if isinstance(value := found.get(name), float) and name not in _GUESSES:
            ends = f" (95% CI {ends})" if (ends := scores.interval(found, name)) else ""
            yield scores.metric(name).title, scores.number(name, value) + ends
        if (guess := _GUESS_TITLES.get(name)) and scores.guessing(found.get, name) is not None:
            yield guess, scores.number(name, scores.guessing(found.get, name))
    if "confusion" in found and 0 < len(labels) <= _MOST_SHOWN_CLASSES:
        for label, counts in zip(labels, found["confusion"], strict=True):
            guesses = (f'{n:,} as "{guess}"' for guess, n in zip(labels, counts, strict=True))
            yield f'Rows of "{label}"', "predicted " + ", ".join(guesses)
    if verdict := scores.verdict(found):
        yield "Caution", f"On these rows the model is {verdict}."
