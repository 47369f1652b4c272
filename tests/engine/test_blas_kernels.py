"""Passes that only multiply two matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import outsize as oz
from outsize.engine import options
from outsize.runtime.kernels import blas
from tests.engine.helpers import assert_same, normal, on_disk

pytestmark = pytest.mark.cpu_only("BLAS multiplies the tiles")
X, Y, W = normal(9001, 160), normal(9001, 96, seed=1), normal(160, 160, seed=2)


@pytest.fixture
def blas_threads(monkeypatch):
    """BLAS's threads at each call of its kernel."""
    seen, call = [], blas._Products.__call__

    def watched(*args):
        pools = [] if seen else threadpool_info()  # it finds none under Wine, or with Apple's BLAS
        seen.append(min((pool["num_threads"] for pool in pools), default=1))
        return call(*args)

    monkeypatch.setattr(options, "_cores", lambda: 2)
    monkeypatch.setattr(blas._Products, "__call__", watched)
    return seen


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y, w: x.T @ x,
        lambda x, y, w: x[5:].T @ x[5:],
        lambda x, y, w: x.T @ y,
        lambda x, y, w: x @ w,
        lambda x, y, w: x @ w.T,
        lambda x, y, w: jnp.einsum("ij,nj->in", w, x),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_products(f, dtype, blas_threads):
    arrays = [(a * (1 + 2j) + a[::-1] if dtype == "complex128" else a).astype(dtype) for a in (X, Y, W)]
    before = threadpool_info()
    with jax.enable_x64(dtype == "complex128"):
        got = oz.jit(f, budget=X.size * arrays[0].itemsize * 7 // 8)(*on_disk(arrays))
        assert_same(got, jax.jit(f)(*arrays), 1e-5 if dtype == "float32" else 1e-12)
    assert set(blas_threads) == {1}
    assert threadpool_info() == before


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y, w: (x @ w).T,
        lambda x, y, w: (x @ w, x),
        lambda x, y, w: x[::2].T @ y[::2],
        lambda x, y, w: x[::-1].T @ y,
        lambda x, y, w: x[5:, 3:140].T @ x[5:, 3:140],
        lambda x, y, w: x[1:].T @ x[:-1],
        lambda x, y, w: (x @ w)[7:, 9:],
        lambda x, y, w: jnp.pad(x, [(3, 0), (0, 0)]) @ w,
        lambda x, y, w: x.reshape(-1, 80) @ w[:80],
    ],
)
def test_products_among_other_work(f, blas_threads):
    assert_same(oz.jit(f, budget="5MiB")(*on_disk((X, Y, W))), jax.jit(f)(X, Y, W), 1e-5)


def test_infinities_give_no_warning(blas_threads, recwarn):
    x = X.copy()
    x[7, 3], x[8000, 3], x[9, 5] = np.inf, -np.inf, 3e38
    got = oz.jit(lambda x, y: x.T @ y, budget="5MiB")(*on_disk((x, abs(Y))))
    assert np.isnan(got[3]).all() and blas_threads and not recwarn
