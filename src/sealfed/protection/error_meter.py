"""How far a protection's means are from the exact ones. Only a simulation can know."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sealfed.base import arrays
from sealfed.protection.requests import Exchange, MeanRequest, Protection, RoundContext


class ErrorMeter:
    """Wraps the protection that all the sites of one process use."""

    def __init__(self, inner: Protection, on_time: Callable[[float], None]) -> None:
        self._inner, self._on_time = inner, on_time
        self._gaps: dict[str, arrays.Floats] = {}
        self._weights: dict[str, float] = {}

    def mean(self, share: MeanRequest, line: RoundContext) -> Exchange[dict[str, Any]]:
        mean = yield from self._inner.mean(share, line)
        # The sites that get a mean are those that are in it, so Σ w·(mean - own) is its error.
        started, total = time.perf_counter(), line.topic
        gaps = [
            np.subtract(arrays.to_numpy(mean[name]), arrays.to_numpy(own), dtype=np.float64).ravel()
            for name, own in sorted(share.values.items())
        ]
        self._gaps[total] = self._gaps.get(total, 0) + share.weight * np.concatenate([[], *gaps])
        self._weights[total] = self._weights.get(total, 0) + share.weight
        self._on_time(time.perf_counter() - started)
        return mean

    def tally(self, numbers: Sequence[float], line: RoundContext) -> Exchange[list[float]]:
        return self._inner.tally(numbers, line)

    def read(self) -> dict[str, float]:
        """The mean absolute error of the values averaged since the last reading, if any were."""
        gaps, weights, self._gaps, self._weights = self._gaps, self._weights, {}, {}
        values = sum(map(len, gaps.values()))
        errors = (float(np.abs(gaps[total]).sum()) / weights[total] for total in gaps)
        return {"l1_error": sum(errors) / values} if values else {}
