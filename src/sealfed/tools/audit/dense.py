"""Examples from the update of a dense layer, whose rows are weighted sums of its inputs.

The bias changes by the same weights, so it gives each row's scale.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.protection.selective.in_clear import Arrays


def layers(uploads: Sequence[Arrays]) -> Iterator[Floats]:
    """Each dense layer's change, with its bias as the last column."""
    for upload in uploads:
        for name, weight in upload.items():
            bias = upload.get(name.removesuffix("weight") + "bias")
            if (
                name.endswith("weight")
                and weight.ndim == 2
                and bias is not None
                and bias.shape == weight.shape[:1]
            ):
                yield np.column_stack([weight, bias]).astype(np.float64)


def by_division(change: Floats) -> Floats:
    """Exact for a unit that only one example activated (Phong et al. 2018)."""
    rows = change[change[:, -1] != 0]
    return np.asarray(rows[:, :-1] / rows[:, -1:])
