"""LoRA of mixed ranks, with nothing in clear: a randomised SVD by secure aggregation.

The next adapter is the truncated SVD of M = G + Σ pᵢΔᵢ, where G is the global adapter and Δᵢ what
training changed in site i's truncation of it. That needs only products with M, which are sums.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
)

from sealfed.base import lowrank, seeds
from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import UpdateError
from sealfed.base.lowrank import Factors
from sealfed.config.method_settings import MethodSettings
from sealfed.learning.pretrained import lora_state
from sealfed.methods.base import Learner, Method, Round
from sealfed.protection.requests import MeanRequest, share

MOST_RANK = 1024

_CHECKSUM = "proof of the bases"
_DISAGREEMENT = 1e-4


def _per_site(noun: str, value: object) -> object:
    given = [value] if isinstance(value, int) else value
    each = list(given.values()) if isinstance(given, dict) else given
    if isinstance(each, list) and each and all(type(r) is int and 0 < r <= MOST_RANK for r in each):
        return given
    raise ValueError(
        f"{value!r} is not a {noun} from 1 to {MOST_RANK}, a list of them, or a table by site."
    )


Ranks = Annotated[list[int] | dict[str, int], BeforeValidator(partial(_per_site, "rank"))]
Budgets = Annotated[list[int] | dict[str, int], BeforeValidator(partial(_per_site, "budget"))]


class AdapterSettings(MethodSettings):
    """The adapter's shape, under whichever method tunes it, and its randomised SVD."""

    ranks: Ranks | None = None
    """The rank of each site's LoRA adapter, up to 1,024: one for all, a table by site name, or a
    list. A list is given to the sites in the order of their names, and repeats if it is short. The
    default is the rank of `model.adapter`, or else 8."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha, which is the same at every rank. By default each adapter is scaled by 2."""
    rslora: bool = False
    """Scales a LoRA adapter by alpha / √rank in place of alpha / rank."""
    oversampling: int = Field(default=8, ge=0, le=MOST_RANK)
    """The extra columns in the randomised SVD that merges the sites' adapters."""
    power_iterations: int | None = Field(default=None, ge=0, le=20)
    """The power iterations of that SVD, by default 0 for `lora` and 2 for `cka-lora`. Under `lora`,
    each one sends a round's bytes again."""


class LoraSettings(AdapterSettings):
    rule: Literal["changes", "flexlora"] = "changes"
    """For `lora`, whether the sites average their changes to the adapter, or their whole adapters
    as FlexLoRA does."""


@dataclass(frozen=True)
class Layer:
    """One site's view of a layer: M is `common` plus the sites' mean of `after - before`."""

    common: Factors
    before: Factors
    after: Factors
    seed: int

    @property
    def T(self) -> "Layer":
        return Layer(self.common.T, self.before.T, self.after.T, self.seed)


def lora(site: Learner) -> Round:
    keep_own_cut(site)
    trained = site.train(site.personal)
    # FlexLoRA averages whole adapters, so a site counts as erasing what lies beyond its rank.
    before = site.shared if site.settings.rule == "flexlora" else site.personal
    views = [lora_state.matrices(state) for state in (site.shared, before, trained)]
    layers = {
        name: Layer(
            views[0][name],
            views[1][name],
            views[2][name],
            svd_seed(site.config.seed, site.round, name),
        )
        for name in views[0]
    }
    site.shared = yield from _svd(site, layers, lora_state.head(trained))
    keep_own_cut(site)


def keep_own_cut(site: Learner) -> None:
    """Set the personal adapter to the global one, truncated to this site's rank."""
    assert site.rank is not None
    site.personal = lora_state.cut(site.shared, site.rank)


def svd_seed(seed: int, round: int, layer: str) -> int:
    """The same at every site, so that all of them get the same factors."""
    return seeds.derive(seed, "svd", round, layer)


def _svd(
    site: Learner, layers: Mapping[str, Layer], head: Tensors
) -> Generator[MeanRequest, Any, Tensors]:
    """The next global adapter."""
    factor: Callable[..., Any] = partial(site.timer.__call__, "factor")
    settings = site.settings
    bases = {name: factor(_probes, layer, settings.oversampling) for name, layer in layers.items()}
    products, head = yield from _multiply(site, layers, bases, head)
    sides = layers
    for _ in range(1 + 2 * (settings.power_iterations or 0)):
        sides = {name: layer.T for name, layer in sides.items()}
        bases = {name: factor(lowrank.basis, products[name], layers[name].seed) for name in layers}
        products, _ = yield from _multiply(site, sides, bases, {})
    svd = partial(factor, lowrank.from_projection)
    return head | lora_state.tensors(
        {
            name: svd(bases[name], products[name].T, layer.common.rank, layer.seed)
            for name, layer in layers.items()
        }
    )


def _probes(layer: Layer, extra: int) -> Floats:
    """The last right singular vectors, near which the next ones lie, and a few more at random."""
    a, height = layer.common.a, len(layer.common.b)
    width = a.shape[1]
    more = lowrank.noise(layer.seed + 2, width, min(extra, min(height, width) - len(a)))
    return np.hstack([a.T, more / width**0.5])


def _multiply(
    site: Learner, layers: Mapping[str, Layer], bases: Mapping[str, Floats], head: Tensors
) -> Generator[MeanRequest, Any, tuple[dict[str, Floats], Tensors]]:
    """M times each basis, and the mean of `head`, by one secure sum."""
    changes, checksum = site.timer("factor", _changes, layers, bases)
    origin = {name: site.shared[name] for name in head}
    values = changes | head | {_CHECKSUM: checksum}
    mean = yield share(values, site.examples, origin=origin, precise=[_CHECKSUM])
    if not np.allclose(mean[_CHECKSUM], checksum, rtol=0, atol=_DISAGREEMENT):
        raise UpdateError(
            "The sites' linear algebra gave different bases, so the round was not applied. "
            "Install the same releases of sealfed and NumPy at every site."
        )
    products = site.timer(
        "factor", lambda: {name: layers[name].common @ bases[name] + mean[name] for name in layers}
    )
    return products, {name: mean[name] for name in head}


def _changes(
    layers: Mapping[str, Layer], bases: Mapping[str, Floats]
) -> tuple[dict[str, Any], Floats]:
    """Each change times its basis, and a checksum of the bases: a random mix of each column."""
    changes, checksums = {}, []
    for name, layer in layers.items():
        basis = bases[name]
        changes[name] = (layer.after @ basis - layer.before @ basis).astype(np.float32)
        checksums.append(lowrank.noise(layer.seed + 3, len(basis)) @ basis)
    return changes, np.concatenate(checksums)


METHOD = Method(lora, finish=keep_own_cut, settings=LoraSettings, trains="adapter")
