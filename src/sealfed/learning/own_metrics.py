"""The user's own metrics, from eval.metrics. Each is a mean over examples, so sites can add it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sealfed.base.arrays import Floats
from sealfed.base.errors import ConfigError
from sealfed.base.wording import listed
from sealfed.learning.training import Scores

Metrics = Callable[[Any, Any], Mapping[str, Any]]

_RESERVED = ("loss", "rows", "site", "label", "labels", "left_out", "own_metrics")
_LARGEST = 1e30  # A larger value counts as infinite, since no sum could hold it.


class OwnMetrics:
    """The first batch fixes the names, so that a site with no test rows sends as many numbers."""

    def __init__(self, function: Metrics) -> None:
        self._function = function
        self.names: list[str] = []

    def zeros(self) -> Floats:
        return np.zeros((len(self.names), 3))

    def sums(self, outputs: Any, targets: Any, rows: int) -> Floats:
        """For each metric: its total, the number of values in that, and of infinite ones."""
        found = self._function(outputs, targets)
        if not (isinstance(found, Mapping) and found and all(isinstance(k, str) for k in found)):
            raise ConfigError("eval.metrics must give a dict: {name: one value for each example}.")
        self.names = self.names or sorted(found)
        if self.names != sorted(found):
            raise ConfigError(
                f"eval.metrics gave {listed(self.names)} for one batch, and {listed(found)} for "
                "another. Always give the same names, with NaN where a value is undefined."
            )
        return np.array([_sums(name, found[name], rows) for name in self.names])

    def added_to(self, scores: Scores, sums: Floats) -> Scores:
        """A metric replaces any built-in score of its name, and that one's interval."""
        kept = {
            key: value for key, value in scores.items() if key.removesuffix("_ci") not in self.names
        }
        own = {
            name: float(total / count) if count > 0.5 > infinite else None
            for name, (total, count, infinite) in zip(self.names, sums, strict=True)
        }
        return kept | own | {"own_metrics": self.names}


def _sums(name: str, values: Any, rows: int) -> list[float]:
    """An example whose value is NaN is left out of that metric's mean."""
    if name in _RESERVED or name.endswith("_ci"):
        raise ConfigError(f'eval.metrics gives "{name}", a name that the scores use. Rename it.')
    numbers = torch.as_tensor(values).detach().cpu().double()
    if numbers.numel() != rows:
        raise ConfigError(
            f'eval.metrics gives "{name}" in the shape {tuple(numbers.shape)} for {rows} examples. '
            "Give one value for each example, and not the batch's mean."
        )
    finite = numbers[numbers.abs() < _LARGEST]
    return [float(finite.sum()), len(finite), int((numbers.abs() >= _LARGEST).sum())]
