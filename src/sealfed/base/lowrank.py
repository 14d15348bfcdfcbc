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
    names = sorted(name.removesuffix(A) for name in arrays if name.endswith(A))
    return {name: Factors(arrays[name + B], arrays[name + A]) for name in names}


def as_arrays(adapter: Mapping[str, Factors]) -> dict[str, Matrix]:
    return {
        name + suffix: np.ascontiguousarray(factor, np.float32)
        for name, factors in adapter.items()
        for suffix, factor in ((A, factors.a), (B, factors.b))
    }


def added(terms: Iterable[Factors]) -> Factors:
    b, a = zip(*((term.b, term.a) for term in terms), strict=True)
    return Factors(np.hstack(b), np.vstack(a))


def noise(seed: int, *shape: int) -> Floats:
    """Uniform, with variance 1. Normal draws would depend on each platform's logarithm."""
    return np.random.default_rng(seed).uniform(-(3**0.5), 3**0.5, shape)


def basis(columns: Matrix, seed: int) -> Floats:
    """Orthonormal columns that span the given ones. Null directions are filled from the seed."""
    q, r = np.linalg.qr(_untied(columns, seed))
    return np.asarray(q * np.copysign(1, r.diagonal()))


def from_projection(q: Floats, z: Floats, rank: int, seed: int) -> Factors:
    """The truncated SVD of q·z, with orthonormal rows in `a` and the singular values in `b`.

    Rows with singular value 0 are kept, since a direction that is 0 in both factors never trains.
    """
    rank = min(rank, len(q), z.shape[1])
    rows = np.pad(z, [(0, max(0, rank - len(z))), (0, 0)])
    # LAPACK is faster on the tall form.
    v = np.linalg.svd(_untied(rows.T, seed), full_matrices=False)[0][:, :rank]
    v *= np.copysign(1, noise(seed + 1, len(v)) @ v)
    return Factors(q @ (z @ v), v.T)


def truncated(matrix: Factors, rank: int, seed: int) -> Factors:
    """The exact truncated SVD."""
    q = basis(matrix.b, seed)
    return from_projection(q, (matrix.T @ q).T, rank, seed)


def dense(matrix: Factors, rank: int, seed: int) -> Factors:
    """The slow way, for comparison. Without the noise, LAPACK can fail on so low a rank."""
    u, s, vt = np.linalg.svd(_untied(matrix.b @ matrix.a, seed), full_matrices=False)
    return Factors(u * s, vt).cut(rank)


def randomised(matrix: Factors, rank: int, iterations: int, seed: int) -> Factors:
    """Randomised SVD (Halko, Martinsson and Tropp 2011). Oversample by asking for more rank."""
    matrix = Factors(wide(matrix.b), wide(matrix.a))
    sketch = matrix @ noise(seed + 2, matrix.a.shape[1], rank)
    for _ in range(iterations):
        sketch = matrix @ _evened(matrix.T @ _evened(sketch))
    q = basis(sketch, seed)
    return from_projection(q, (matrix.T @ q).T, rank, seed)


def _evened(columns: Floats) -> Floats:
    """The same span, with weak directions raised so that they last. A QR is far slower."""
    strengths, directions = np.linalg.eigh(columns.T @ columns)
    floor = 1e-14 * strengths[-1] or 1.0
    return np.asarray(columns @ (directions / np.sqrt(np.abs(strengths) + floor)))


def _untied(matrix: Matrix, seed: int) -> Floats:
    size = _TIE_BREAKER * float(np.abs(matrix).max(initial=0)) or 1.0
    return wide(matrix) + size * noise(seed, *matrix.shape)


def wide(matrix: Matrix) -> Floats:
    return np.asarray(matrix, np.float64)
