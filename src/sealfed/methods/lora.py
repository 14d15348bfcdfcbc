"""LoRA of mixed ranks, with nothing in clear: a randomised SVD by secure aggregation.

The next adapter is the truncated SVD of M = G + Σ pᵢΔᵢ, where G is the global adapter and Δᵢ what
training changed in site i's truncation of it. That needs only products with M, which are sums.
A site's own adapter lies between the global one and the one that it trained, and is never sent.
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
_TRAINED_IN = "lora/round"  # In `personal`: the round that the site's own adapter is from.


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
    personal_weight: float = Field(default=0.5, ge=0, le=1)
    """For `lora`, the weight in a site's own adapter of what it trained in the last round. The
    rest is the global adapter. Use 0 if the sites' data is alike."""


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
    import torch

    trained = yield from train_and_aggregate(site)
    if site.settings.personal_weight:
        own = site.timer("factor", _interpolated, site, trained)
        site.personal = own | {_TRAINED_IN: torch.tensor(site.round)}


def finish(site: Learner) -> None:
    """A site that missed the last round has an outdated adapter, and takes the global one."""
    if site.personal.pop(_TRAINED_IN, None) != site.round - 1:
        keep_own_cut(site)


def train_and_aggregate(site: Learner) -> Generator[MeanRequest, Any, Tensors]:
    """Update the global adapter and this site's truncation of it. Returns what the site trained."""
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
    return trained


def keep_own_cut(site: Learner) -> None:
    """Set the personal adapter to the global one, truncated to this site's rank."""
    assert site.rank is not None
    site.personal = lora_state.cut(site.shared, site.rank)


def svd_seed(seed: int, round: int, layer: str) -> int:
    """The same at every site, so that all of them get the same factors."""
    return seeds.derive(seed, "svd", round, layer)


def _interpolated(site: Learner, trained: Tensors) -> Tensors:
    """The weighted mean of the global adapter and the trained one, truncated to the site's rank."""
    weight, common, means = site.settings.personal_weight, lora_state.matrices(site.shared), {}
    for name, own in lora_state.matrices(trained).items():
        terms = (1 - weight, common[name]), (weight, own)
        mean = lowrank.added(Factors(p * factors.b, factors.a) for p, factors in terms)
        means[name] = lowrank.truncated(
            mean, own.rank, svd_seed(site.config.seed, site.round, name)
        )
    head = lora_state.head(trained).items()
    return {name: site.shared[name].lerp(own, weight) for name, own in head} | lora_state.tensors(
        means
    )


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


METHOD = Method(lora, finish=finish, settings=LoraSettings, trains="adapter")
