"""JAX's own functions on files, against the same in memory."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine import helpers
from tests.engine.helpers import assert_same, on_disk
from tests.linalg.support import (
    BUDGET,
    adjoint,
    assert_backward_stable,
    assert_orthonormal,
    check,
    definite,
    gradient,
    out_of_core,
    random,
    regular,
    with_spectrum,
)

N, M = 75, 45
slow = pytest.mark.slow


def solve_lower(t, b):
    return jsl.solve_triangular(t, b, lower=True)


def eigenvector_sizes(a):
    values, vectors = jnp.linalg.eigh(a)
    return values, (abs(vectors) ** 2).T @ jnp.linspace(0, 1, a.shape[-1])


def singular_vector_sizes(a):
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return s, (abs(u) ** 2).T @ jnp.linspace(0, 1, len(u)), abs(vt) ** 2 @ jnp.linspace(0, 1, a.shape[1])


def separated(*shape, dtype, is_hermitian=False):
    """Matrices whose vectors are well conditioned."""
    *batch, rows, columns = shape
    a = with_spectrum(np.linspace(1, 3, min(rows, columns)), max(rows, columns), dtype, is_hermitian)
    a = a if rows >= columns else a.T
    return np.stack([a, -2 * a.conj()]) if batch else a


def diagonals(*shape, dtype):
    return regular(*shape[:-2], 1, 1, dtype=dtype)[..., 0] * 3 + random(*shape[:-2], 3001, dtype=dtype) / 9


# The function, the external operation that it needs, what makes its first operand, and its operands' shapes.
PROGRAMS = {
    "solve_triangular": (solve_lower, "solve_triangle", regular, (N, N), (N, 50)),
    "cholesky": (jnp.linalg.cholesky, "cholesky_by_tiles", definite, (N, N)),
    "solve": (jnp.linalg.solve, "lu_by_panels", regular, (N, N), (N,)),
    "inv": (jnp.linalg.inv, "lu_by_panels", regular, (N, N)),
    "slogdet": (jnp.linalg.slogdet, "lu_by_panels", random, (N, N)),
    "tall lu": (lax.linalg.lu, "lu_by_panels", random, (N, 41)),
    "wide lu": (lax.linalg.lu, "lu_by_panels", random, (50, N)),
    "qr": (jnp.linalg.qr, "qr_by_panels", random, (N, 41)),
    "wide qr": (jnp.linalg.qr, "qr_by_panels", separated, (50, N)),
    "eigh": (eigenvector_sizes, "jacobi_sweeps", functools.partial(separated, is_hermitian=True), (M, M)),
    "svd": (singular_vector_sizes, "jacobi_sweeps", separated, (M, M)),
    "wide svd": (singular_vector_sizes, "jacobi_sweeps", separated, (M, 60)),
    "tridiagonal": (
        lambda d, b: lax.linalg.tridiagonal_solve(b[:, 0].at[0].set(0) / 9, d, b[:, 1].at[-1].set(0) / 9, b),
        "solve_tridiagonal", diagonals, (1, 1), (3001, 2),
    ),
}  # fmt: skip


def program(name, dtype, *batch):
    f, using, make, first, *others = PROGRAMS[name]
    rest = [random(*batch, *shape, dtype=dtype, seed=1) for shape in others]
    return f, using, [make(*batch, *first, dtype=dtype), *rest]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (" " in name)) for name in PROGRAMS])
def test_the_answer_is_jaxs(name):
    f, using, operands = program(name, np.float32)
    check(f, *operands, using=using)


@slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_under_vmap_in_complex_numbers(name):
    f, using, operands = program(name, np.complex64, 2)
    check(jax.vmap(f), *operands, using=using, budget=2 * BUDGET)


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.complex128, 1e-9)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(name, dtype, tolerance):
    f, using, operands = program(name, dtype)
    with jax.enable_x64(dtype is np.complex128):
        budget = BUDGET * operands[0].itemsize // 4
        check(gradient(f, len(operands)), *operands, using=using, budget=budget, tolerance=tolerance)


@pytest.mark.slow
def test_the_gradient_of_a_gaussian_likelihood():
    def likelihood(covariance, y):
        factor = jnp.linalg.cholesky(covariance)
        return -0.5 * y @ jsl.cho_solve((factor, True), y) - jnp.log(jnp.diag(factor)).sum()

    check(jax.grad(likelihood, (0, 1)), definite(N, N), random(N), using="cholesky_by_tiles")


@slow
def test_expm():
    check(jsl.expm, random(N, N) / 4, using="lu_by_panels")


def test_a_matrix_that_is_not_definite_gives_jaxs_nans():
    check(jnp.linalg.cholesky, definite(N, N) - 1, using="cholesky_by_tiles")


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_cholesky_takes_no_pass_to_symmetrize_or_to_mask(dtype):
    a = jax.ShapeDtypeStruct((3, 20_000, 20_000), dtype)
    assert len(oz.jit(jnp.linalg.cholesky, budget="256MiB").explain(a).passes) == 1


def test_other_means_and_masks_around_cholesky_are_kept():
    def f(a, b):
        factor = lax.linalg.cholesky((a + b.T) / 2, symmetrize_input=False)
        return jnp.tril(factor, -1), jnp.triu(factor), jnp.where(jnp.tri(N, dtype=bool), factor, 1)

    check(f, definite(N, N), regular(N, N), using="cholesky_by_tiles")


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=slow), np.complex64])
def test_an_upper_factor_uses_only_the_upper_triangle(dtype):
    def f(a, b):
        return jsl.cho_solve(jsl.cho_factor(a), b), jsl.cholesky(a.conj().T, lower=True)

    check(f, np.triu(definite(N, N, dtype=dtype)), random(N, dtype=dtype), using="cholesky_by_tiles")


def test_a_transposed_triangle_is_not_copied():
    def f(t, b):
        return jsl.solve_triangular(t.T, b)

    check(f, regular(N, N), random(N), using="solve_triangle")
    assert oz.jit(f, budget=BUDGET).explain(*on_disk((regular(N, N), random(N)))).bytes_written < 8 * N


@slow
def test_narrow_floats_are_solved_in_float32():
    t, b = regular(N, N).astype(jnp.bfloat16), random(N, 2).astype(jnp.bfloat16)
    x = out_of_core(
        functools.partial(lax.linalg.triangular_solve, left_side=True), t, b, using="solve_triangle"
    )
    assert_same(x, np.linalg.solve(np.triu(np.float32(t)), np.float32(b)).astype(jnp.bfloat16), 2**-8)


def test_the_complete_q_of_a_matrix_that_fits():
    check(functools.partial(jnp.linalg.qr, mode="complete"), random(N, 3), using="form_q")


@pytest.mark.parametrize("shape", [(N, 41), pytest.param((41, N), marks=slow)])
def test_reflectors(shape):
    def f(a, c):
        packed, taus = jnp.linalg.qr(a, mode="raw")
        packed = packed.mT
        q = lax.linalg.householder_product(packed[:, :41], taus[:37])
        return packed, taus, q, lax.linalg.ormqr(packed[:, :41], taus, c, left=False, transpose=True)

    check(f, separated(*shape, dtype=np.complex64), random(9, shape[0], dtype=np.complex64), using="apply_q")


def test_pivots_to_a_long_permutation():
    pivots = np.random.default_rng(0).integers(-2100, 2100, (2, 1500), np.int32)
    check(lambda p: lax.linalg.lu_pivots_to_permutation(p, 2001), pivots, using="permutation_of_pivots")


@slow
def test_symmetric_product():
    f = functools.partial(lax.linalg.symmetric_product, alpha=2.0, beta=-0.5, symmetrize_output=True)
    helpers.check(f, random(N, 90), definite(N, N), budget=BUDGET)


def test_cholesky_update():
    a, w = definite(N, N), random(N)
    r = out_of_core(lax.linalg.cholesky_update, np.linalg.cholesky(a).T, w, using="update_cholesky")
    assert_same(r, np.linalg.cholesky(a + np.outer(w, w)).T)


SPECTRA = {
    "graded": np.logspace(0, -18, M) * (-1) ** np.arange(M),
    "repeated": np.arange(M) % 3 - 1.0,
    "zero": np.zeros(M),
    "huge": np.linspace(-3e37, 1e37, M),
    "tiny": np.linspace(-3e-30, 1e-30, M),
}
every_method = pytest.mark.parametrize(
    ("dtype", "using", "eigh_budget", "svd_budget"),
    [
        (np.float32, "whole", 48_000, 100_000),
        pytest.param(np.complex64, "whole", 96_000, 200_000, marks=slow),
        pytest.param(np.float32, "jacobi", 32_000, 48_000, marks=slow),
        pytest.param(np.complex128, "jacobi", 96_000, 192_000, marks=slow),
    ],
)


@every_method
def test_eigh_is_backward_stable(dtype, using, eigh_budget, svd_budget):
    matrices = np.stack([with_spectrum(s, dtype=dtype, is_hermitian=True) for s in SPECTRA.values()])
    f = functools.partial(lax.linalg.eigh, lower=False, symmetrize_input=False)
    with jax.enable_x64(dtype is np.complex128):
        results = out_of_core(f, np.triu(matrices), using=using, budget=eigh_budget)
    for a, vectors, values in zip(matrices, *results):
        assert (np.diff(values) >= 0).all()
        assert_orthonormal(vectors, 4)
        assert_backward_stable(vectors * values @ adjoint(vectors), a, 10)


@every_method
@pytest.mark.parametrize("rows", [M, pytest.param(61, marks=slow)])
def test_svd_is_backward_stable(dtype, using, eigh_budget, svd_budget, rows):
    matrices = np.stack([with_spectrum(s, rows, dtype) for s in SPECTRA.values()])
    with jax.enable_x64(dtype is np.complex128):
        results = out_of_core(jnp.linalg.svd, matrices, using=using, budget=svd_budget)
    for a, u, s, vt in zip(matrices, *results):
        assert (np.diff(s) <= 0).all() and s[-1] >= 0
        assert_orthonormal(u)
        assert_orthonormal(vt)
        assert_backward_stable(u[:, :M] * s @ vt, a, 2)


@pytest.mark.parametrize(
    ("rows", "kept", "budget"),
    [(61, M, 200_000), (3001, M, 600_000), pytest.param(3001, 3, 600_000, marks=slow)],
    ids=["in one kernel", "by blocks", "leading vectors"],
)
def test_singular_vectors_of_huge_numbers_are_orthonormal(rows, kept, budget):
    def f(a):
        u, s, vt = jnp.linalg.svd(a, full_matrices=False)
        return u[:, :kept], s, vt[:kept]

    a = with_spectrum(np.linspace(1e38, 2e37, M), rows, np.complex64)
    u, s, vt = map(np.asarray, oz.jit(f, budget=budget)(on_disk(a)))
    assert_orthonormal(u)
    np.testing.assert_allclose(s, np.linspace(1e38, 2e37, M), rtol=1e-5)
    np.testing.assert_allclose(a.astype(complex) @ adjoint(vt) / s[:kept], u, atol=1e-5)


@pytest.mark.parametrize(("using", "budget"), [("whole", 48_000), pytest.param("jacobi", 14_000, marks=slow)])
def test_a_matrix_that_is_not_finite_has_no_spectrum(using, budget):
    a = definite(3, M, M)
    a[:2, 40, 3] = np.nan, np.inf
    for f in (jnp.linalg.eigvalsh, jnp.linalg.svdvals):
        values = out_of_core(f, a, using=using, budget=budget)
        assert np.isnan(values[:2]).all()
        assert_same(values[2], f(a[2]))


def test_pivoted_qr_is_refused():
    with pytest.raises(oz.UnsupportedError, match="qr"):
        oz.jit(functools.partial(jsl.qr, pivoting=True), budget=BUDGET).explain(on_disk(random(N, N)))
