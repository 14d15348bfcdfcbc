"""Matrices held as two thin factors, and their truncated SVD without forming the product.

Sites on different linear-algebra libraries must get the same bases. Libraries are free to choose
signs, the order of ties and null directions, so everything here is done in float64 on a matrix
plus seeded noise. That is far too small to matter, and leaves only the signs, which are then fixed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sealfed.base.arrays import Floats

Matrix = NDArray[np.floating[Any]]

A, B = ".lora_A.weight", ".lora_B.weight"  # PEFT's names for the factors, after the module's.

_TIE_BREAKER = 1e-10


@dataclass(frozen=True)
class Factors:
    """The m×n matrix b·a."""

    b: Matrix
    a: Matrix

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def T(self) -> "Factors":
        return Factors(self.a.T, self.b.T)

    def __matmul__(self, thin: Matrix) -> Floats:
        return wide(self.b) @ (wide(self.a) @ wide(thin))

    def cut(self, rank: int) -> "Factors":
        return Factors(self.b[:, :rank], self.a[:rank])

    def columns(self, chosen: NDArray[Any]) -> Floats:
        return wide(self.b) @ wide(self.a[:, chosen])


def by_module(arrays: Mapping[str, Matrix]) -> dict[str, Factors]:
    """Each module's LoRA factors, from a state dict with PEFT's names."""
    names = sorted(name.removesuffix(A) for name in arrays if name.endswith(A))
    return {name: Factors(arrays[name + B], arrays[name + A]) for name in names}


def as_arrays(adapter: Mapping[str, Factors]) -> dict[str, Matrix]:
    return {
        name + suffix: np.ascontiguousarray(factor, np.float32)
        for name, factors in adapter.items()
        for suffix, factor in ((A, factors.a), (B, factors.b))
    }


def added(terms: Iterable[Factors]) -> Factors:
    """The sum of the matrices, whose rank is the sum of their ranks."""
    b, a = zip(*((term.b, term.a) for term in terms), strict=True)
    return Factors(np.hstack(b), np.vstack(a))


def noise(seed: int, *shape: int) -> Floats:
    """Uniform, with variance 1. Normal draws would depend on each platform's logarithm."""
    return np.random.default_rng(seed).uniform(-(3**0.5), 3**0.5, shape)


def basis(columns: Matrix, seed: int) -> Floats:
    """Orthonormal columns that span the given ones. Null directions are filled from the seed."""
    q, r = np.linalg.qr(_perturbed(columns, seed))
    return np.asarray(q * np.copysign(1, r.diagonal()))


def from_projection(q: Floats, z: Floats, rank: int, seed: int) -> Factors:
    """The truncated SVD of q·z, with orthonormal rows in `a` and the singular values in `b`.

    Rows with singular value 0 are kept, since a direction that is 0 in both factors never trains.
    """
    rank = min(rank, len(q), z.shape[1])
    rows = np.pad(z, [(0, max(0, rank - len(z))), (0, 0)])
    # LAPACK is faster on the tall form.
    v = np.linalg.svd(_perturbed(rows.T, seed), full_matrices=False)[0][:, :rank]
    v *= np.copysign(1, noise(seed + 1, len(v)) @ v)
    return Factors(q @ (z @ v), v.T)


def truncated(matrix: Factors, rank: int, seed: int) -> Factors:
    """The exact truncated SVD."""
    q = basis(matrix.b, seed)
    return from_projection(q, (matrix.T @ q).T, rank, seed)


def dense(matrix: Factors, rank: int, seed: int) -> Factors:
    """The truncated SVD of the full product: slow, and kept for comparison.

    Without the added noise, LAPACK can fail to converge on a matrix of such low rank.
    """
    product = matrix.b @ matrix.a
    u, s, vt = np.linalg.svd(_perturbed(product, seed), full_matrices=False)
    if not product.any():  # Then the noise is all there is, and must not become the result.
        s[:] = 0
    return Factors(u * s, vt).cut(rank)


def randomised(matrix: Factors, rank: int, iterations: int, seed: int) -> Factors:
    """Randomised SVD (Halko, Martinsson and Tropp 2011). Oversample by asking for more rank."""
    factors = Factors(wide(matrix.b), wide(matrix.a))
    return by_products(factors, matrix.a.shape[1], rank, iterations, seed)


def by_products(matrix: Any, columns: int, rank: int, iterations: int, seed: int) -> Factors:
    """The randomised SVD of anything that has `@` and `.T`, and so many columns."""
    sketch = matrix @ noise(seed + 2, columns, rank)
    for _ in range(iterations):
        sketch = matrix @ _whitened(matrix.T @ _whitened(sketch))
    q = basis(sketch, seed)
    return from_projection(q, (matrix.T @ q).T, rank, seed)


def _whitened(columns: Floats) -> Floats:
    """Orthonormalise approximately, so that weak directions survive. A QR is far slower."""
    strengths, directions = np.linalg.eigh(columns.T @ columns)
    floor = 1e-14 * strengths[-1] or 1.0
    return np.asarray(columns @ (directions / np.sqrt(np.abs(strengths) + floor)))


def _perturbed(matrix: Matrix, seed: int) -> Floats:
    """In float64, plus noise that breaks ties between singular values and gives full rank."""
    size = _TIE_BREAKER * float(np.abs(matrix).max(initial=0)) or 1.0
    return wide(matrix) + size * noise(seed, *matrix.shape)


def wide(matrix: Matrix) -> Floats:
    """As float64."""
    return np.asarray(matrix, np.float64)
