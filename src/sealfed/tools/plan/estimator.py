"""The part of a plan that depends on the kind of task. This default times the real model."""

import time
from collections.abc import Sequence
from itertools import islice
from statistics import median
from typing import Any

from sealfed.config.settings import Config
from sealfed.data.examples import Examples
from sealfed.learning.training import Trainer
from sealfed.runtime.study import Study, StudyDraft, prepare
from sealfed.tools.plan.dry_run import StandIn

_TIMED_STEPS, _TIMED_SECONDS = 30, 1.0


class Estimator:
    stand_in = StandIn  # Takes the trainer's place in the dry run.
    timed_rows = 128

    def __init__(self, config: Config) -> None:
        self.config = config

    def draft(self, dry_config: Config) -> StudyDraft:
        """The study for the dry run."""
        return prepare(dry_config)

    def pace(self, study: Study, trainer: Trainer, data: Sequence[Examples]) -> tuple[float, float]:
        """Seconds for a training step, which is not applied, and for scoring a row."""
        model = study.start.shared | study.start.personal
        trainer.weights.load(model)
        trainer.weights.training_mode()
        seconds: list[float] = []
        for examples in islice([*data] * _TIMED_STEPS, _TIMED_STEPS):
            started = time.perf_counter()
            trainer.backward(examples, next(trainer.batches(examples)))
            seconds.append(time.perf_counter() - started)
            if len(seconds) >= len(data) and sum(seconds[1:]) > _TIMED_SECONDS:
                break
        rows = min(len(data[0]), self.timed_rows)
        started = time.perf_counter()
        trainer.score(model, data[0], rows, False)
        return median(seconds), (time.perf_counter() - started) / rows

    def memory(self, study: Study, trainer: Trainer) -> dict[str, Any] | None:
        """What training needs, for a model that is large enough for it to matter."""
        return None


ESTIMATOR = Estimator
