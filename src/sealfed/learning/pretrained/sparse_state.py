"""A sparse change to the adapted layers' own weights, held beside the adapter as one vector each.

The mask follows from the seed, so it is never sent. A server imports this with the methods, so
torch and SciPy are imported only inside functions.
"""

import numpy as np
from numpy.typing import NDArray

from sealfed.base import lowrank, seeds
from sealfed.base.arrays import Tensors
from sealfed.base.lowrank import Factors
from sealfed.learning.pretrained import lora_state

SPARSE = ".sparse_change"  # After the module's name.

# Such a matrix has many singular values of about the same size, which are slow to tell apart.
_ITERATIONS, _OVERSAMPLING = 8, 16


def zeros(state: Tensors, density: float) -> Tensors:
    """No change yet, in this share of each adapted layer's weights."""
    import torch

    return {
        name + SPARSE: torch.zeros(max(1, round(density * len(each.b) * each.a.shape[1])))
        for name, each in lora_state.matrices(state).items()
    }


def mask(seed: int, layer: str, size: int, count: int) -> NDArray[np.int64]:
    """Positions in the flattened weight: one at random from each of `count` equal runs."""
    edges = np.arange(count + 1) * size // count
    # Of NumPy's random streams, only the uniform one is sure to stay the same between releases.
    draws = np.random.default_rng(seeds.derive(seed, "mask", layer)).random(count)
    return np.asarray(edges[:-1] + (draws * np.diff(edges)).astype(np.int64))


def folded(state: Tensors, seed: int) -> Tensors:
    """The state with no sparse part: each adapter is the truncated SVD of its sum with that."""
    adapter = {
        name: _with_change(factors, state[name + SPARSE].numpy(), seed, name)
        for name, factors in lora_state.matrices(state).items()
        if name + SPARSE in state
    }
    rest = {name: tensor for name, tensor in state.items() if not name.endswith(SPARSE)}
    return rest | lora_state.tensors(adapter)


def _with_change(factors: Factors, values: lowrank.Matrix, seed: int, layer: str) -> Factors:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import aslinearoperator as operator

    shape = len(factors.b), factors.a.shape[1]
    places = np.unravel_index(mask(seed, layer, shape[0] * shape[1], len(values)), shape)
    change = csr_array((lowrank.wide(values), places), shape)
    total = operator(change) + operator(factors.b) @ operator(factors.a)
    width = min(factors.rank + _OVERSAMPLING, *shape)
    found = lowrank.by_products(
        total, shape[1], width, _ITERATIONS, seeds.derive(seed, "fold", layer)
    )
    return found.cut(factors.rank)
