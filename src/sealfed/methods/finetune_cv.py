"""FedAvg, and then each site fine-tunes for as long as two-fold cross-validation says that it pays.

No one length suits all sites: one that is like the others loses by any fine-tuning, and a small one
with other labels needs a lot. This method is sealfed's own.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from sealfed.base.arrays import Tensors
from sealfed.methods.base import Learner, Method
from sealfed.methods.fedavg import fedavg
from sealfed.methods.finetune import PersonalSettings

if TYPE_CHECKING:
    import torch

_MOST_PASSES, _PATIENCE = 20, 4
_USUAL_PASSES = 10  # What `plan` expects.
_GROWTH = 1.25  # Of the learning rate with each pass, so that a few passes span a wide range.
_MOST_SCORED = 1000  # Rows of a half.


def personalise(site: Learner) -> None:
    from sealfed.data import holdout

    halves = holdout.halves(site.data, site.local.groups)
    learners = [replace(site, resources=replace(site.local, data=half)) for half in halves]
    best = models = [site.shared, site.shared]
    least, passes = _held_out_loss(learners, models), 0
    epochs = None if site.config.train.steps else 1
    # Batch normalisation cannot train on one row.
    for number in range(_MOST_PASSES if min(map(len, halves)) > 1 else 0):
        models = [
            learner.train(model, epochs=epochs, lr=_rate(site, number))
            for learner, model in zip(learners, models, strict=True)
        ]
        if (loss := _held_out_loss(learners, models)) < least:
            best, least, passes = models, loss, number + 1
        elif number + 1 - passes >= _PATIENCE:
            break
    site.personal = {
        name: _midpoint(best[0][name], best[1][name]) for name in site.trainer.weights.aliases
    }


def _midpoint(first: "torch.Tensor", second: "torch.Tensor") -> "torch.Tensor":
    return (first + second) / 2 if first.is_floating_point() else first


def _rate(site: Learner, number: int) -> float:
    first = site.settings.personal_lr or site.config.train.lr / 10
    return first * min(10, _GROWTH**number)


def _held_out_loss(learners: list[Learner], models: list[Tensors]) -> float:
    """The sum of each model's mean loss on the half that it was not fine-tuned on."""
    total = 0.0
    for other, model in zip(reversed(learners), models, strict=True):
        sums = other.timer("evaluate", other.trainer.score, model, other.data, _MOST_SCORED, False)
        total += math.inf if sums["diverged"] else sums["loss"] / max(1, sums["count"])
    return total


METHOD = Method(
    fedavg,
    finish=personalise,
    last_epochs=lambda _: _USUAL_PASSES,
    settings=PersonalSettings,
    validates=True,
)
