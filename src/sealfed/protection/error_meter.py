"""How far a protection's means are from the exact ones. Only a simulation can know."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sealfed.base import arrays
from sealfed.protection.description import Exchange, RoundContext, SiteSide
from sealfed.protection.requests import MeanRequest, SumRequest

Observer = Callable[[str, MeanRequest, dict[str, Any]], None]
"""Is told each mean that a site gets: the id of its total, the site's request, and the mean."""


@dataclass(frozen=True)
class Observed:
    """A site's side of a protection, with an observer of its means."""

    side: SiteSide
    observer: Observer

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]:
        mean = yield from self.side.mean(request, context)
        self.observer(context.reply_id, request, mean)
        return mean

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]:
        return self.side.total(request, context)


class ErrorMeter:
    """An observer of all the sites. It reports the seconds that it takes to `on_time`."""

    def __init__(self, on_time: Callable[[float], None]) -> None:
        self._on_time = on_time
        self._gaps: dict[str, arrays.Floats] = {}
        self._weights: dict[str, float] = {}

    def __call__(self, total: str, request: MeanRequest, mean: dict[str, Any]) -> None:
        # The sites that get a mean are those that are in it, so Σ w·(mean - own) is its error.
        started = time.perf_counter()
        gaps = [
            np.subtract(arrays.to_numpy(mean[name]), arrays.to_numpy(own), dtype=np.float64).ravel()
            for name, own in sorted(request.values.items())
        ]
        self._gaps[total] = self._gaps.get(total, 0) + request.weight * np.concatenate([[], *gaps])
        self._weights[total] = self._weights.get(total, 0) + request.weight
        self._on_time(time.perf_counter() - started)

    def read(self) -> dict[str, float]:
        """The mean absolute error of the values averaged since the last reading, if any were."""
        gaps, weights, self._gaps, self._weights = self._gaps, self._weights, {}, {}
        values = sum(map(len, gaps.values()))
        errors = (float(np.abs(gaps[total]).sum()) / weights[total] for total in gaps)
        return {"l1_error": sum(errors) / values} if values else {}
