"""From a model's outputs to a table of predictions."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

_BOOLEANS = {"true": True, "false": False}
# A leading zero marks a code, as in 007, and a float holds no more than 15 digits.
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})?\.[0-9]+")


def classes(logits: torch.Tensor, labels: Sequence[Any]) -> pd.DataFrame:
    names = [f"probability_{label}" for label in labels]
    table = pd.DataFrame(logits.float().softmax(1)[:, : len(labels)].numpy(), columns=names)
    table.insert(0, "prediction", [labels[best] for best in table.to_numpy().argmax(1).tolist()])
    return table


def typed(labels: Sequence[Any], *, fractions: bool) -> list[Any]:
    """A text file has no types. Its labels are numbers or booleans if all of them parse so.

    A class such as 250.1 is mostly a code, so it is a number only with `fractions`.
    """
    values = list(map(_value, labels))
    kinds = set(map(type, values))
    is_one_kind = kinds == {bool} or (
        kinds <= {int, float} and (fractions or all(value % 1 == 0 for value in values))
    )
    return values if is_one_kind and len(set(values)) == len(values) else list(labels)


def typed_like(cells: pd.Series, labels: Sequence[Any]) -> pd.Series:
    """A file's column of labels, with each that is one of `labels` in that one's type."""
    known = {label: label for label in labels}
    return cells.astype(object).map(lambda cell: known.get(_value(cell), cell))


def _value(label: Any) -> Any:
    if not isinstance(label, str):
        return label
    if _WHOLE.fullmatch(label):
        return int(label)
    return float(label) if _DECIMAL.fullmatch(label) else _BOOLEANS.get(label.lower(), label)


def quantities(outputs: torch.Tensor, mean: float, std: float) -> pd.DataFrame:
    return pd.DataFrame({"prediction": outputs.double().reshape(-1).numpy() * std + mean})
