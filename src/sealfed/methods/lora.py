"""LoRA of mixed ranks, with nothing in clear: a randomised SVD that the sites run by hidden sums.

The next adapter is the truncated SVD of M = G + Σ pᵢΔᵢ, where G is the global adapter and Δᵢ what
training changed in site i's cut of it. Randomised SVD needs only products with M, which are sums.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sealfed.base import lowrank, seeds
from sealfed.base.arrays import Floats, Tensors
from sealfed.base.errors import UpdateError
from sealfed.base.lowrank import Factors
from sealfed.learning.language import lora_state
from sealfed.methods.base import Learner, Method, Round
from sealfed.protection.requests import MeanRequest, share

_PROOF = "proof of the bases"
_DISAGREEMENT = 1e-4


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
        name: Layer(views[0][name], views[1][name], views[2][name], seed_for(site, name))
        for name in views[0]
    }
    adapter = None
    while adapter is None:
        adapter = yield from _svd(site, layers, lora_state.head(trained))
    site.shared = adapter
    keep_own_cut(site)


def keep_own_cut(site: Learner) -> None:
    assert site.rank is not None
    site.personal = lora_state.cut(site.shared, site.rank)


def seed_for(site: Learner, layer: str) -> int:
    """The same at every site."""
    return seeds.derive(site.config.seed, "svd", site.round, layer)


def _svd(
    site: Learner, layers: Mapping[str, Layer], head: Tensors
) -> Generator[MeanRequest, Any, Tensors | None]:
    """The next global adapter, or None if a site left and the passes were of different means."""
    factor: Callable[..., Any] = partial(site.timer.__call__, "factor")
    settings = site.settings
    bases = {name: factor(_probes, layer, settings.oversampling) for name, layer in layers.items()}
    products, head = yield from _times(site, layers, bases, head)
    present, sides = site.present, layers
    for _ in range(1 + 2 * (settings.power_iterations or 0)):
        sides = {name: layer.T for name, layer in sides.items()}
        bases = {name: factor(lowrank.basis, products[name], layers[name].seed) for name in layers}
        products, _ = yield from _times(site, sides, bases, {})
        if site.present != present:
            return None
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


def _times(
    site: Learner, layers: Mapping[str, Layer], bases: Mapping[str, Floats], head: Tensors
) -> Generator[MeanRequest, Any, tuple[dict[str, Floats], Tensors]]:
    """M times each basis, and the mean of `head`, by one hidden sum."""
    changes, proof = site.timer("factor", _changes, layers, bases)
    origin = {name: site.shared[name] for name in head}
    values = changes | head | {_PROOF: proof}
    mean = yield share(values, site.examples, origin=origin, precise=[_PROOF])
    if not np.allclose(mean[_PROOF], proof, rtol=0, atol=_DISAGREEMENT):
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
    """Each change times its basis, and a random mixture of each column of the bases."""
    changes, proofs = {}, []
    for name, layer in layers.items():
        basis = bases[name]
        changes[name] = (layer.after @ basis - layer.before @ basis).astype(np.float32)
        proofs.append(lowrank.noise(layer.seed + 3, len(basis)) @ basis)
    return changes, np.concatenate(proofs)


METHOD = Method(lora, finish=keep_own_cut)
