"""The space that some leaks span, and how far an input is from it."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import torch

from sealfed.base.arrays import Floats
from sealfed.tools.audit.leaks import Leak

_ROUNDING = 1e-7  # Of float32.
_STEP, _LEVEL_FOR = 1.4, 5  # A step is at least this ratio, and more than the next few together.


class Span:
    """For layers that share an input. Encrypted columns are left out with `drop`, or else 0."""

    def __init__(self, leaks: Sequence[Leak], drop: bool, besides: Floats | None = None) -> None:
        # Each layer adds mixtures, but what must be set aside for it takes up room.
        while len(leaks) > 1 and sum(len(x.besides) for x in leaks) > 0.7 * len(leaks[0].known):
            leaks = leaks[1:]
        known = np.all([leak.known for leak in leaks], 0)
        self._columns = torch.from_numpy(known if drop else np.ones_like(known))
        kept = self._columns.numpy()
        others = np.vstack(
            [*(leak.besides for leak in leaks), *([] if besides is None else [besides])]
        )
        others = scipy.linalg.orth((others * known)[:, kept].T, 1e-6)
        rows = [(leak.rows * known)[:, kept] for leak in leaks]
        # Rounding is in proportion to what was sent, so each layer is scaled by that.
        sizes = [np.linalg.norm(each) or 1 for each in rows]
        mixed = np.vstack(
            [
                (each - each @ others @ others.T) / size
                for each, size in zip(rows, sizes, strict=True)
            ]
        )
        _, strengths, directions = np.linalg.svd(mixed, full_matrices=False)
        room = min(len(strengths), int(known.sum()) - others.shape[1])
        self.rank = _rank(strengths[: max(0, room)])
        # The inputs that it can hold. What is set aside may be made of the same ones.
        self.most = self.rank + others.shape[1]
        self.directions = torch.from_numpy(directions[: self.rank].T.copy()).float()
        self._strengths = torch.from_numpy(strengths[: self.rank]).float()
        self._others = torch.from_numpy(others).float()

    def project(self, inputs: torch.Tensor) -> torch.Tensor:
        """What is left of inputs in the space where the mixtures are pure."""
        kept = inputs if self._columns.all() else inputs[:, self._columns]
        return kept.addmm(kept @ self._others, self._others.T, alpha=-1)

    def distances(self, inputs: torch.Tensor) -> torch.Tensor:
        """From 0, for an input in the span, to 1."""
        seen = self.project(inputs)
        rest = seen.addmm(seen @ self.directions, self.directions.T, alpha=-1)
        distances: torch.Tensor = rest.norm(dim=1) / seen.norm(dim=1)
        return distances.nan_to_num(1.0)

    def surprises(self, inputs: torch.Tensor) -> torch.Tensor:
        """Distances, over what rounding would cause: it blurs the weak directions most."""
        seen = self.project(inputs)
        blur = (seen @ self.directions / self._strengths).norm(dim=1) / seen.norm(dim=1)
        return (self.distances(inputs) / blur).nan_to_num(torch.inf)  # type: ignore[no-any-return]


def _rank(strengths: Floats) -> int:
    """Rounding makes a level floor, so the mixtures end at the first step down to one."""
    strengths = strengths[strengths > 1e-14]
    if not len(strengths) or strengths[0] < _ROUNDING:
        return 0
    later = strengths[np.minimum(np.arange(len(strengths)) + _LEVEL_FOR, len(strengths) - 1)]
    is_step = strengths[:-1] / strengths[1:] > np.maximum(_STEP, strengths / later)[1:]
    ends = np.flatnonzero(is_step & (strengths[1:] < 1e-2 * strengths[0]))
    return int(ends[0]) + 1 if len(ends) else len(strengths)
