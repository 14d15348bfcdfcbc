"""A site's checks that its update and its scores are not outliers, from the secure sums."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from sealfed.base.arrays import Tensors
from sealfed.base.errors import UpdateError
from sealfed.learning import metrics
from sealfed.learning.training import Sums
from sealfed.protocol.state import Yardstick

_MOST_NORM_RATIO = 10  # To the usual norm of an update in this run.
_NEGLIGIBLE = 0.1  # An update below this share of the model's norm always passes.
_Z_THRESHOLD = 3.7  # Standard deviations, which chance passes once in 10,000 times.
_FAR_WORSE, _ENOUGH_ROWS = 5, 20


class UpdateSize(NamedTuple):
    """How far one local training moved the parameters."""

    norm: float
    lr_sum: float  # Steps times the learning rate.
    model_norm: float

    @classmethod
    def of(
        cls, start: Tensors, end: Tensors, names: Collection[str], lr_sum: float
    ) -> "UpdateSize":
        before = {name: start[name].detach().to(end[name]) for name in names}
        norm = math.hypot(*(float(torch.dist(end[name], before[name])) for name in names))
        return cls(min(norm, 1e30), lr_sum, math.hypot(*(float(t.norm()) for t in before.values())))


def check_update_norm(own: UpdateSize, yardstick: Yardstick | None) -> None:
    """Refuse an update far larger than usual. More steps allow a proportionally larger one."""
    if yardstick is None or own.norm <= _NEGLIGIBLE * own.model_norm:
        return
    norm, lr_sum = yardstick
    usual = norm * max(1, own.lr_sum / lr_sum)
    if own.norm > _MOST_NORM_RATIO * usual:
        raise UpdateError(
            f"Its update has a norm of {own.norm:.3g}, over {_MOST_NORM_RATIO} times the "
            f"{usual:.3g} that is usual in this run, so it was not sent. Check this site's data "
            "for other units or wild values. If many sites say this, lower train.lr. If the "
            'difference is real, add "updates" to data.accept_differences at this site.'
        )


def summands(own: UpdateSize | None) -> list[float]:
    """A site's part in the sum that `next_yardstick` reads."""
    return [1, own.norm, own.lr_sum] if own else [0, 0, 0]


def next_yardstick(old: Yardstick | None, totals: Any) -> Yardstick | None:
    """The sites' mean norm and `lr_sum`, in the round with the largest updates so far.

    Norms do not cancel as updates do. The largest is kept because a newcomer with new classes
    moves as far as the others did at the start, even after they have converged.
    """
    sites, norms, lr_sums = map(float, totals)
    if min(norms, lr_sums) <= 0 or (old and norms / sites <= old[0]):
        return old
    return norms / sites, lr_sums / sites


def poor_score(own: Sums, total: Sums) -> str | None:
    """How the global model fails on a site's test rows, if it does so beyond doubt.

    `own` and `total` are the final sums of the site and of the federation.
    """
    others = {name: total[name] - own[name] for name in own}
    if total["diverged"] or not own["count"] or others["count"] < 1:
        return None
    if "recalls" in own:
        return _few_right(own, others) or _ranked_backwards(own, others)
    if "errors" in own and (backwards := _predicted_backwards(own, others)):
        return backwards
    here, there = (sums["loss"] / sums["count"] for sums in (own, others))
    if min(own["count"], others["count"]) >= _ENOUGH_ROWS and here > _FAR_WORSE * there > 0:
        return f"a loss of {here:.3g} here and {there:.3g} at the other sites"
    return None


def _few_right(own: Sums, others: Sums) -> str | None:
    """Class by class, so that a site which holds only the hard classes is not suspected."""
    actual, found = np.rint(others["recalls"])
    held, right = own["recalls"][:, actual >= 5]
    if not (rows := held.sum()):
        return None
    expected = held @ (found / (actual + 1))[actual >= 5] / rows
    accuracy = right.sum() / rows
    gap = expected - accuracy
    # Hoeffding's bound, which holds for a few rows too.
    if accuracy < 0.4 * expected and gap > 0.3 and 2 * gap * rows**0.5 > _Z_THRESHOLD:
        return f"an accuracy of {accuracy:.0%} here and {expected:.0%} on these classes elsewhere"
    return None


def _ranked_backwards(own: Sums, others: Sums) -> str | None:
    here, there = (metrics.class_scores(sums).get("auc") for sums in (own, others))
    if here is None or there is None or there < 0.55:
        return None
    held, rows = own["recalls"][0], own["recalls"][0].sum()
    rarest = held[held > 0].min()
    deviation = math.sqrt((rows + 1) / (12 * rarest * (rows - rarest)))  # Mann and Whitney's.
    if here < min(0.4, 0.5 - _Z_THRESHOLD * deviation):
        return f"an AUC of {here:.2f} here, below chance, and {there:.2f} at the other sites"
    return None


def _predicted_backwards(own: Sums, others: Sums) -> str | None:
    here, there = metrics.correlation(own), metrics.correlation(others)
    if own["count"] < 5 or there < 0.2:
        return None
    # Fisher's transformation.
    if here < min(-0.2, -math.tanh(_Z_THRESHOLD / math.sqrt(own["count"] - 3))):
        return f"a correlation with the label of {here:.2f} here and {there:.2f} at the other sites"
    return None
