"""Each external operation against SciPy, in every type, at sizes that leave ragged tiles."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from scipy.linalg import get_lapack_funcs

from outsize.external.linalg.cholesky import Cholesky
from outsize.external.linalg.jacobi import OrthogonalizeRows, partners
from outsize.external.linalg.lu import FactorLU
from outsize.external.linalg.pivots import PermutationOfPivots
from outsize.external.linalg.qr import FactorQR
from outsize.external.linalg.reflectors import ApplyQ, FormQ
from outsize.external.linalg.triangular import SolveTriangle
from outsize.external.linalg.tridiagonal import SolveTridiagonal
from outsize.external.linalg.update import UpdateCholesky
from tests.linalg.support import (
    DTYPES,
    adjoint,
    assert_backward_stable,
    assert_orthonormal,
    definite,
    random,
    regular,
    run,
    with_spectrum,
)

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
# With room for 400 elements: square, ragged, panels that are halved, and columns that do not fit.
every_panel = pytest.mark.parametrize("shape", [(30, 30), (31, 23), (97, 11), (523, 3), (450, 1)])
HARD = {
    "ill-conditioned": np.logspace(0, -14, 37),
    "deficient": np.arange(37) % 3 * 1.0,
    "zero": np.zeros(37),
}
every_hard_spectrum = pytest.mark.parametrize("spectrum", HARD.values(), ids=HARD)


def assert_close(got, want, units=200):
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=0, atol=units * np.finfo(got.dtype).eps * np.abs(want).max())


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(("count", "order"), [(2, "C"), (2, "F"), (19, "C")])
def test_every_form_of_triangular_solve(dtype, count, order):
    full = regular(23, 23, dtype=dtype)
    for left, lower, transpose, conjugate, unit in itertools.product([False, True], repeat=5):
        is_used = np.tri(23, k=-unit, dtype=bool)
        is_used = is_used if lower else is_used.T
        t = np.where(is_used, full, np.eye(23, dtype=dtype))
        t = t.T if transpose else t
        t = t.conj() if conjugate else t
        b, stored = random(23, count, dtype=dtype), np.asarray(np.where(is_used, full, np.nan), order=order)
        solve = SolveTriangle(left, lower, transpose, conjugate, unit)
        (x,) = run(solve, stored, b if left else b.T.copy(), elements=400)
        assert_close(t @ x if left else (x @ t).T, b)


@every_dtype
@pytest.mark.parametrize(("n", "elements"), [(9, 400), (34, 400), (17, 40)])
def test_cholesky(dtype, n, elements):
    a, noise = definite(n, n, dtype=dtype), random(n, n, dtype=dtype)
    want = scipy.linalg.cholesky(a, lower=True)
    assert_close(*run(Cholesky(False), np.where(np.tri(n), a, np.nan), elements=elements), want)
    assert_close(*run(Cholesky(True), a + noise - adjoint(noise), elements=elements), want)


def test_cholesky_of_an_ill_conditioned_matrix():
    a = with_spectrum(np.logspace(0, -13, 37), dtype=np.float64, is_hermitian=True)
    (factor,) = run(Cholesky(True), a, elements=400)
    assert_backward_stable(factor @ factor.T, a)


@pytest.mark.parametrize("row", [0, 15, 33])
def test_only_the_matrix_that_is_not_definite_gives_nan(row):
    a = definite(2, 34, 34)
    a[0, row, row] = -1
    (factors,) = run(Cholesky(False), a, elements=400)
    np.testing.assert_array_equal(factors[0], np.tril(np.full((34, 34), np.nan)))
    assert_close(factors[1], np.linalg.cholesky(a[1]))


@every_dtype
@every_panel
def test_lu_has_lapacks_pivots(dtype, shape):
    a = random(*shape, dtype=dtype)
    packed, pivots = run(FactorLU(), a, elements=400)
    want, want_pivots, _ = get_lapack_funcs("getrf", [a])(a)
    np.testing.assert_array_equal(pivots, want_pivots)
    assert_close(packed, want)


@every_hard_spectrum
@pytest.mark.parametrize("rows", [37, pytest.param(301, marks=pytest.mark.slow)])
def test_lu_is_backward_stable(spectrum, rows):
    a = with_spectrum(spectrum, rows)
    packed, pivots = run(FactorLU(), a, elements=400)
    (order,) = run(PermutationOfPivots(rows), pivots, elements=400)
    lower = np.tril(packed, -1) + np.eye(rows, 37)
    assert np.abs(lower).max() <= 1 + 1e-6
    assert_backward_stable(lower @ np.triu(packed[:37]), a[order])


@every_dtype
@every_panel
def test_qr_has_lapacks_reflectors(dtype, shape):
    a = random(*shape, dtype=dtype)
    packed, taus = run(FactorQR(), a, elements=400)
    (want, want_taus), _ = scipy.linalg.qr(a, mode="raw")
    assert_close(packed, want)
    assert_close(taus, want_taus)
    assert_close(*run(FormQ(shape[1]), packed, taus, elements=400), scipy.linalg.qr(a, mode="economic")[0])


@every_hard_spectrum
@pytest.mark.parametrize("rows", [37, pytest.param(301, marks=pytest.mark.slow)])
def test_qr_is_backward_stable(spectrum, rows):
    a = with_spectrum(spectrum, rows)
    packed, taus = run(FactorQR(), a, elements=400)
    (q,) = run(FormQ(37), packed, taus, elements=400)
    assert_orthonormal(q)
    assert_backward_stable(q @ np.triu(packed[:37]), a)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_norm_of_a_long_column_stays_in_range(scale):
    a = random(523, 2) * np.float32(scale)
    assert_close(run(FactorQR(), a, elements=400)[0][0], scipy.linalg.qr(a, mode="r")[0][0])


@every_dtype
@pytest.mark.parametrize(("reflectors", "count"), [(23, 1), (23, 29), (3, 60)])
def test_products_with_q(dtype, reflectors, count):
    a, c = random(31, reflectors, dtype=dtype), random(31, count, dtype=dtype, seed=1)
    q, (raw, _) = scipy.linalg.qr(a)[0], scipy.linalg.qr(a, mode="raw")
    assert_close(*run(FormQ(31), *raw, elements=400), q)
    for is_adjoint in (False, True):
        applied = adjoint(q) if is_adjoint else q
        assert_close(*run(ApplyQ(True, is_adjoint), *raw, c, elements=400), applied @ c)
        assert_close(*run(ApplyQ(False, is_adjoint), *raw, c.T.copy(), elements=400), c.T @ applied)


@pytest.mark.parametrize("count", range(2, 9))
def test_a_sweep_meets_every_pair_once(count):
    rounds = [partners(count, turn) for turn in range(count)]
    assert all(sorted(itertools.chain(*groups)) == list(range(count)) for groups in rounds)
    pairs = sorted(group for groups in rounds for group in groups if len(group) == 2)
    assert pairs == list(itertools.combinations(range(count), 2))


SPECTRA = HARD | {"even": np.linspace(1, 2, 37), "clustered": 1 + 1e-7 * random(37, dtype=np.float64)}


@every_dtype
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_jacobi_finds_the_singular_values(dtype, spectrum):
    a = with_spectrum(spectrum, dtype=dtype)
    scales = np.array([np.abs(a).max(), 0], a.real.dtype)
    values, rows = run(OrthogonalizeRows(False), a, scales, elements=6000)
    assert_close(np.sort(values), np.sort(spectrum).astype(values.dtype), units=50)
    assert_backward_stable(adjoint(rows) * values**2 @ rows, adjoint(a) @ a, units=4)


@every_dtype
@pytest.mark.parametrize(("n", "count"), [(1, 500), (2, 300), (101, 1), (100, 3), (53, 27)])
def test_a_tridiagonal_solve_pivots_across_stretches(dtype, n, count):
    (dl, d, du), b = random(3, n, dtype=dtype), random(n, count, dtype=dtype, seed=1)
    d[1::3] = 0
    a = np.diag(d) + np.diag(dl[1:], -1) + np.diag(du[:-1], 1)
    dl[0] = du[-1] = np.nan  # which are outside the matrix
    (x,) = run(SolveTridiagonal(), dl, d, du, b, elements=400)
    assert np.abs(a @ x - b).max() <= 30 * np.finfo(dtype).eps * np.abs(x).max()


def test_a_singular_tridiagonal_matrix_gives_nan():
    dl, d, du = random(3, 101)
    dl[70] = d[70] = du[70] = 0
    assert np.isnan(*run(SolveTridiagonal(), dl, d, du, random(101, 2), elements=400)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cholesky_update(dtype):
    a, w = definite(34, 34, dtype=dtype), random(34, dtype=dtype)
    w[:2] = 0
    (r,) = run(UpdateCholesky(), scipy.linalg.cholesky(a), w, elements=400)
    assert_close(r, scipy.linalg.cholesky(a + np.outer(w, w)))
