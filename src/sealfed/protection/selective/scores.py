"""How much a layer, and a column of its adapter, is worth encrypting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base.arrays import Floats

_FEWEST_TOKENS = 4


def cka(activations: Sequence[NDArray[Any]]) -> Floats:
    """Linear CKA between each pair of layers, from their tokens × features matrices.

    It uses the unbiased HSIC: with fewer tokens than features, the biased one finds all layers
    alike, and with many tokens the two agree.
    """
    if len(activations[0]) < _FEWEST_TOKENS:
        return np.eye(len(activations))
    grams = np.stack([_centred_gram(layer).reshape(-1) for layer in activations])
    hsic = grams @ grams.T
    norms = np.sqrt(hsic.diagonal()).clip(min=1e-100)
    return np.asarray(hsic / np.outer(norms, norms))


def importance(similarity: Floats, beta: float) -> Floats:
    """exp(-βC), where a layer's redundancy C is its mean CKA with the other layers."""
    others = max(1, len(similarity) - 1)
    return np.asarray(np.exp(-beta * (similarity.sum(1) - similarity.diagonal()) / others))


def wanda(a: NDArray[Any], input_norms: NDArray[Any]) -> Floats:
    """For each column of A, its absolute sum times the norm of the inputs that it meets."""
    return np.asarray(np.abs(a).sum(0, dtype=np.float64) * input_norms)


def _centred_gram(layer: NDArray[Any]) -> Floats:
    """U-centred (Székely and Rizzo 2014), so that inner products are unbiased HSICs."""
    centred = layer - layer.mean(0, dtype=np.float64)
    gram = centred @ centred.T
    np.fill_diagonal(gram, 0)
    means = gram.sum(0) / (len(gram) - 2)
    means -= means.sum() / (2 * (len(gram) - 1))
    gram -= means
    gram -= means[:, None]
    np.fill_diagonal(gram, 0)
    return np.asarray(gram)
