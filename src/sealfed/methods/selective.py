"""What the selective methods share: a setting, and the server's weighted means in clear."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import PositiveInt

from sealfed.base import arrays, lowrank, seeds
from sealfed.base.lowrank import Factors
from sealfed.methods.base import Arrays
from sealfed.methods.lora import AdapterSettings

# The sites compare these with the server's, and kits hold them, whichever of the three is named.
SERVER_SETTINGS = (
    "hidden_columns",
    "shares",
    "negotiation",
    "rsvd",
    "oversampling",
    "power_iterations",
)


class SelectiveSettings(AdapterSettings):
    calibration_rows: PositiveInt = 8
    """For `cka-lora`, `she-lora` and `maskcrypt`, the training rows on which a site measures what
    is most worth encrypting."""


def normalised(weights: Sequence[float]) -> arrays.Floats:
    arrays.require_weight(sum(weights))
    return np.array(weights, np.float64) / sum(weights)


def mean_adapter(
    settings: SelectiveSettings,
    uploads: Sequence[Arrays],
    weights: Sequence[float],
    svd: Callable[[Factors, int, int], Factors],
) -> Arrays:
    """Σ pᵢBᵢAᵢ for each layer, compressed by `svd(mean, rank, seed)`.

    The oversampled directions are left in, since the sites truncate once more.
    """
    adapters, means = [lowrank.by_module(upload) for upload in uploads], {}
    rank = int(uploads[0]["rank"]) + settings.oversampling
    for name in adapters[0]:
        terms = zip(normalised(weights), (adapter[name] for adapter in adapters), strict=True)
        mean = lowrank.added(Factors(p * factors.b, factors.a) for p, factors in terms)
        means[name] = svd(mean, min(rank, mean.rank), seeds.derive(0, name))
    return lowrank.as_arrays(means)
