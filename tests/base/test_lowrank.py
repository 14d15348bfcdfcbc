"""Factored SVDs against dense ones."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from sealfed.base import lowrank
from sealfed.base.lowrank import Factors

SIZES = st.integers(1, 12)


def flipped_qr(matrix):
    q, r = (part.numpy() for part in torch.linalg.qr(torch.from_numpy(matrix)))
    signs = (-1.0) ** np.arange(len(r))
    return q * signs, r * signs[:, None]


def flipped_svd(matrix, full_matrices):
    u, s, vt = scipy.linalg.svd(matrix, full_matrices, lapack_driver="gesvd")
    return -u, s, -vt


def use_other_libraries(patch):
    patch.setattr(np.linalg, "qr", flipped_qr)
    patch.setattr(np.linalg, "svd", flipped_svd)


@given(SIZES, SIZES, SIZES, SIZES, st.sampled_from([0, 1e-20, 1, 1e20]))
def test_the_truncated_svd_is_the_dense_one(m, n, inner, rank, scale):
    random = np.random.default_rng(m * n)
    matrix = Factors(scale * random.normal(size=(m, inner)), random.normal(size=(inner, n)))
    u, s, vt = np.linalg.svd(matrix.b @ matrix.a, full_matrices=False)
    found = lowrank.truncated(matrix, rank, 0)
    best = (u * s)[:, :rank] @ vt[:rank]
    np.testing.assert_allclose(found.b @ found.a, best, atol=1e-6 * scale)
    np.testing.assert_allclose(found.a @ found.a.T, np.eye(min(rank, m, n)), atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm(found.b, axis=0), s[:rank], atol=1e-6 * scale)


@pytest.mark.parametrize("inner", [0, 1, 8])
def test_the_dense_svd_never_hands_lapack_a_rank_deficient_matrix(inner, monkeypatch):
    """Whether LAPACK converges on one depends on its build, so this one always refuses."""
    svd = np.linalg.svd

    def fragile_svd(matrix, **options):
        values = svd(matrix.astype(np.float64), compute_uv=False)
        if values[-1] <= 1e-14 * values[0]:
            raise np.linalg.LinAlgError("SVD did not converge")
        return svd(matrix, **options)

    random = np.random.default_rng(0)
    matrix = Factors(random.normal(size=(64, inner)), random.normal(size=(inner, 96)))
    monkeypatch.setattr(np.linalg, "svd", fragile_svd)
    found = lowrank.dense(matrix, 8, 0)
    np.testing.assert_allclose(found.b @ found.a, matrix.b @ matrix.a, atol=1e-7)


def test_power_iterations_close_in_on_the_best_error():
    random = np.random.default_rng(0)
    matrix = Factors(random.normal(size=(90, 40)) / np.arange(1, 41), random.normal(size=(40, 70)))
    exact = matrix.b @ matrix.a
    best = np.linalg.norm(np.linalg.svd(exact, compute_uv=False)[8:])
    cuts = [lowrank.randomised(matrix, 16, iterations, 0).cut(8) for iterations in (0, 2)]
    rough, fine = (np.linalg.norm(cut.b @ cut.a - exact) / best for cut in cuts)
    assert 1 <= fine < 1.001 < rough


@given(SIZES, SIZES, SIZES, st.sampled_from([0, 1e-20, 1, 1e20]), st.integers(0, 3))
def test_the_randomised_svd_keeps_even_weak_directions(m, n, rank, scale, iterations):
    random = np.random.default_rng(m * n)
    b = scale * random.normal(size=(m, rank)) * 0.2 ** np.arange(rank)
    matrix = Factors(b, random.normal(size=(rank, n)))
    found = lowrank.randomised(matrix, rank + 2, iterations, 0)
    np.testing.assert_allclose(found.b @ found.a, matrix.b @ matrix.a, atol=1e-7 * scale)


@pytest.mark.parametrize("values", [[3, 2, 1], [1, 1, 1], [1, 0, 0], [0, 0, 0]], ids=str)
def test_libraries_agree_on_signs_ties_and_null_directions(values, monkeypatch):
    matrix = Factors(np.eye(20, 3) * values, np.eye(3, 15))
    ours = lowrank.truncated(matrix, 6, 0), lowrank.basis(np.tile(matrix.b, 2), 0)
    use_other_libraries(monkeypatch)
    theirs = lowrank.truncated(matrix, 6, 0), lowrank.basis(np.tile(matrix.b, 2), 0)
    np.testing.assert_allclose(theirs[0].a, ours[0].a, atol=1e-4)
    np.testing.assert_allclose(theirs[1], ours[1], atol=1e-5)
