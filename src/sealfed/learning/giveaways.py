"""Finds inputs that nearly give away the label on their own, from local rows and with no sum."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from sealfed.base.arrays import Floats
from sealfed.data.examples import Examples
from sealfed.data.schema import Schema
from sealfed.learning import curves

_FEWEST_ROWS, _MOST_ROWS = 60, 5000
_ROWS_IN_A_BIN, _MOST_BINS = 20, 32
_NEARLY = 0.9  # Of AUC for two classes, and otherwise of the variance explained.
_NEARLY_FOR_A_TIME = 0.75  # Follow-up ends at the event or at censoring, so it tells less.
_A_TIME = re.compile(r"time|follow.?up|surviv|duration|(?<![a-z])(days|los|fu|os)(?![a-z])", re.I)
_ALLOWANCE = 0.1  # How far below those the lower end of the AUC's interval may be.


def find(parts: Sequence[Examples], schema: Schema) -> dict[str, dict[str, float]]:
    """By column, most telling first, the `auc` or `r2` of a model of that column alone.

    Args:
        parts: The training examples of the sites in this process, before scaling.
        schema: Only a table with classes or a quantity for its label has any.
    """
    size = sum(map(len, parts))
    if schema.kind != "table" or not (schema.labels or schema.target) or size < _FEWEST_ROWS:
        return {}
    batches = [part.batch(torch.arange(0, len(part), -(-size // _MOST_ROWS))) for part in parts]
    inputs, labels = (torch.cat(side) for side in zip(*batches, strict=True))
    targets = labels.double().numpy() if schema.target else _indicators(labels.numpy())
    if len(labels) < _FEWEST_ROWS or not targets.var(0).any():
        return {}
    found = {}
    for name, bins in _binned(inputs.double().numpy(), schema):
        guesses = _cross_fitted(bins, targets)
        if schema.classes == 2:
            logits = torch.from_numpy(guesses[:, [1]] * [0, 1])
            areas = curves.areas(curves.exact(logits, labels))
            limit = _NEARLY_FOR_A_TIME if _A_TIME.search(name) else _NEARLY
            if areas["auc"] >= limit and areas["auc_ci"][0] >= limit - _ALLOWANCE:
                found[name] = {"auc": areas["auc"]}
        elif (
            r2 := 1 - np.square(guesses - targets).mean(0).sum() / targets.var(0).sum()
        ) >= _NEARLY:
            found[name] = {"r2": float(r2)}
    return dict(sorted(found.items(), key=lambda item: -max(item[1].values())))


def _indicators(labels: Any) -> Floats:
    """A column for each class. Of very many, the commonest stand for all."""
    classes, counts = np.unique(labels, return_counts=True)
    return np.asarray(labels[:, None] == np.sort(classes[np.argsort(-counts)[:_MOST_BINS]]), float)


def _binned(inputs: Floats, schema: Schema) -> Iterator[tuple[str, Any]]:
    """For each column, every row's quantile or category. Missing values have a bin of their own."""
    numeric = [feature for feature in schema.columns if not feature.values]
    steps = np.linspace(0, 1, min(_MOST_BINS, len(inputs) // _ROWS_IN_A_BIN) + 1)
    for feature, values in zip(numeric, inputs.T, strict=False):
        if (known := ~np.isnan(values)).any():
            edges = np.unique(np.quantile(values[known], steps, method="lower"))
            # A value that many rows share, such as 0, is told apart from all above it.
            yield feature.name, np.where(known, 1 + edges.searchsorted(values), 0)
    start = len(numeric) + sum(feature.gaps for feature in numeric)
    for feature in (feature for feature in schema.columns if feature.values):
        one_hot = inputs[:, start : (start := start + len(feature.values))]
        yield feature.name, np.where(one_hot.any(1), 1 + one_hot.argmax(1), 0)


def _cross_fitted(bins: Any, targets: Floats) -> Floats:
    """Each row's guess is the mean target in its bin, among the other half of the rows."""
    guesses, halves = np.empty_like(targets), np.random.default_rng(0).permutation(len(bins)) % 2
    for is_fitted in (halves == 0, halves == 1):
        totals = np.zeros((bins.max() + 1, targets.shape[1]))
        np.add.at(totals, bins[is_fitted], targets[is_fitted])
        rows = np.bincount(bins[is_fitted], minlength=len(totals))[:, None]
        means = np.where(rows, totals / rows.clip(min=1), targets.mean(0))
        guesses[~is_fitted] = means[bins[~is_fitted]]
    return guesses
