"""Where a run's time goes."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

PHASES = ("train", "evaluate", "factor", "calibrate", "encrypt", "aggregate", "decrypt")

P = ParamSpec("P")
T = TypeVar("T")


class Timer:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    def __call__(self, phase: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Do `work` and count its time towards `phase`."""
        start = time.perf_counter()
        try:
            return work(*args, **kwargs)
        finally:
            self.seconds[phase] += time.perf_counter() - start
