"""Products of large matrices, and what is asked of a tall matrix's Q."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import assert_same, check, normal, on_disk, slow


def matrix(rows, columns, dtype, seed=0):
    x = normal(rows, columns, seed=seed)
    return x + 1j * normal(rows, columns, seed=seed + 9) if dtype is complex else x


@pytest.mark.cpu_only("BLAS multiplies the tiles")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: a @ b.T,
        lambda a, b: a @ a.T,
        lambda a, b: a[:401].conj().T @ b,
        lambda a, b: 2 * (a[:, :401] @ b),
        lambda a, b: a.conj().T @ a,
    ],
)
def test_products_by_tiles(f, dtype):
    a, b = matrix(450, 503, dtype), matrix(401, 503, dtype, 1)
    assert "product by tiles" in str(oz.jit(f, budget="64KiB").explain(*on_disk((a, b))))
    assert_same(oz.jit(f, budget="64KiB")(*on_disk((a, b))), f(a, b))


@pytest.mark.cpu_only("BLAS multiplies the tiles")
def test_a_square_product_reads_near_the_least():
    x, budget = jax.ShapeDtypeStruct((30_000, 30_000), np.float32), 2**28
    least = 4 * 2 * 30_000**3 / (budget / 4) ** 0.5
    assert oz.jit(jnp.matmul, budget=budget).explain(x, x).bytes_read < 1.7 * least
    assert oz.jit(lambda x: x @ x.T, budget=budget).explain(x).bytes_read < least
    assert (
        not oz.jit(oz.fused(out_spaces="device")(lambda x: (x @ x).sum(0)), budget=budget)
        .explain(x)
        .scratch_bytes
    )


def graded(rows, columns, dtype, values):
    u, v = (np.linalg.qr(matrix(n, columns, dtype, n))[0] for n in (rows, columns))
    return (u * np.resize(values, columns).astype(np.float32)) @ v


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("values", [0.7 ** np.arange(24), [3, 1, *[0] * 22]], ids=["graded", "rank two"])
def test_leading_singular_vectors(values, is_wide, dtype):
    def f(a):
        u, s, vt = jnp.linalg.svd(a)
        return u[:, :4], s[:4], vt[:4]

    a = graded(9001, 24, dtype, values)
    a = np.ascontiguousarray(a.T) if is_wide else a
    profile = oz.jit(f, budget="1MiB").profile(on_disk(a))
    u, s, vt = map(np.asarray, profile.result)
    left, want, right = np.linalg.svd(a, full_matrices=False)
    np.testing.assert_allclose((u * s) @ vt, (left[:, :4] * want[:4]) @ right[:4], atol=1e-5)
    np.testing.assert_allclose([u.conj().T @ u, vt @ vt.conj().T], [np.eye(4)] * 2, atol=1e-5)
    assert profile.bytes_written < 0.75 * a.nbytes


def test_scores_of_a_few_components_store_no_q():
    def scores(x):
        u, s, _ = jnp.linalg.svd(x - x.mean(0), full_matrices=False)
        return jnp.abs((u * s)[:, 1:3])

    a = graded(9001, 24, float, 0.7 ** np.arange(24))
    assert check(scores, a, budget="1MiB").bytes_written < a.nbytes / 2


def by_qr(a, b):
    q, r = jnp.linalg.qr(a)
    return jnp.linalg.solve(r, q.conj().T @ b)


def by_reflectors(a, b):
    packed, taus = jnp.linalg.qr(a, mode="raw")
    n = a.shape[1]
    return packed.T[:n], lax.linalg.ormqr(packed.T, taus, b, transpose=True)[:n]


@pytest.mark.parametrize("dtype", [float, slow(complex)])
@pytest.mark.parametrize("f", [slow(lambda a, b: jnp.linalg.lstsq(a, b)[0]), by_qr, by_reflectors])
def test_least_squares_is_one_read(f, dtype):
    a, b = matrix(18_001, 12, dtype), matrix(18_001, 2, dtype, 1)
    profile = oz.jit(f, budget="1MiB").profile(*on_disk((a, b)))
    assert_same(profile.result, jax.jit(f)(a, b))
    assert profile.bytes_read + profile.bytes_written < 1.5 * (a.nbytes + b.nbytes)
