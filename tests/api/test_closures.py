"""Large 64-bit NumPy arrays that a function closes over."""

import dataclasses
import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz

X = np.random.default_rng(0).standard_normal((40_000, 64))
W = np.ones(64, np.float32)


def loss(w, x):
    return jnp.tanh(x @ w / 8).sum()


def by_global(w):
    return loss(w, X)


@dataclasses.dataclass(eq=False)
class Model:
    data: dict

    def loss(self, w):
        return loss(w, self.data["x"][0])


def by_cell(x):
    return lambda w: loss(w, x.T.T[:, :])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f",
    [by_global, by_cell(X), functools.partial(loss, x=X), Model({"x": [X]}).loss, lambda w, x=X: loss(w, x)],
    ids=["global", "cell", "partial", "attribute", "default"],
)
def test_the_array_is_streamed_and_not_copied(f):
    tracemalloc.start()
    try:
        got = oz.jit(jax.grad(f), budget="2MiB")(W)
        snapshot = tracemalloc.take_snapshot()  # JAX's copy would live on in the cache of traces
    finally:
        tracemalloc.stop()
    assert max(trace.size for trace in snapshot.traces) < X.nbytes / 4
    np.testing.assert_allclose(got, (1 - np.tanh(X @ W / 8) ** 2) @ X / 8, atol=0.02)


def test_numpy_still_computes_with_it_in_64_bits():
    seconds = 1.7e9 + np.arange(600_000) / 1000

    def f(scale):
        elapsed = seconds - seconds[0]
        assert float(seconds.max()) == np.max(seconds) == seconds[-1]
        return scale * elapsed

    got = oz.jit(f, budget="64MiB")(2.0)
    assert not isinstance(got, oz.DiskArray)
    np.testing.assert_allclose(got, np.arange(600_000) / 500, atol=1e-4)


def test_an_integer_that_would_wrap_is_an_error():
    ids = np.full(600_000, 2**40)
    with pytest.raises(oz.OutsizeError, match="jax_enable_x64"):
        oz.jit(lambda n: jnp.max(n + ids), budget="2MiB")(1)
