"""The same expression in jax.numpy on filtered rows, and in NumPy on trimmed ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.bounded import compress, dynamic, nonzero, unique
from tests.bounded.support import agree_with_numpy, assert_close, masks, poisoned


def keep(xp, mask, x, axis=0):
    return np.compress(mask, x, axis) if xp is np else compress(mask, x, axis)


def softmax(xp, x):
    return jax.nn.softmax(x) if xp is jnp else np.exp(x) / np.exp(x).sum()


def updated(xp, x, index, value):
    if xp is jnp:
        return x.at[index].set(value)
    x = x.copy()
    x[index] = value
    return x


# The fewest rows that each needs, and the expression.
DIFFERENTIABLE = {
    "elementwise": (0, lambda xp, x, w: xp.log(x * w) / xp.sqrt(x[:, :1]) + xp.where(x > 1, w, x**w)),
    "moments": (0, lambda xp, x, w: xp.log(x * w).mean() + x.var(0) + x.sum() / x.shape[0]),
    "extremes": (1, lambda xp, x, w: (x * w).max(0) - (-x).max() + x.min(1).sum()),
    "initial": (0, lambda xp, x, w: (x * w).max(initial=1.0) + x.min(0, initial=1.0)),
    "matmul": (0, lambda xp, x, w: x.T @ xp.log(x @ (w * xp.arange(1.0, 7.0).reshape(3, 2)))),
    "softmax": (0, lambda xp, x, w: softmax(xp, x[:, 1] * w)),
    "sort": (0, lambda xp, x, w: xp.sort(x * w, axis=0) * x),
    "median": (0, lambda xp, x, w: xp.median(x * w, axis=0)),
    "cumsum": (0, lambda xp, x, w: xp.log(xp.cumsum(x * w, axis=0))),
    "index": (2, lambda xp, x, w: x[1] * w + x[-1, 0]),
    "lookup": (0, lambda xp, x, w: x[xp.argsort(x[:, 0])] * w),
    "slices": (0, lambda xp, x, w: xp.concatenate([x[2:, 0], x[::-2, 1], x[-3:, 2]]) * w),
    "diff": (0, lambda xp, x, w: xp.diff(x * w, axis=0).mean(0)),
    "concatenate": (0, lambda xp, x, w: xp.cumsum(xp.concatenate([x[:, 0], w * xp.ones(2), x.ravel()]))),
    "reshape": (0, lambda xp, x, w: x.T.reshape(-1, 3) * w + xp.flip(x, 0)),
    "pad": (0, lambda xp, x, w: xp.pad(x, ((1, 2), (0, 1)), constant_values=w)),
    "update": (1, lambda xp, x, w: updated(xp, x, np.s_[1:, 1], xp.log(x[:-1, 0] * w))),
    "pairs": (0, lambda xp, x, w: xp.exp(x[:, 0][:, None] - w * x[:, 1][None]) @ x),
    "two masks": (0, lambda xp, x, w: keep(xp, x[:, 0] > 1, x)[:, :1] / keep(xp, x[:, 1] > 1, w * x[:, 2])),
}

EXACT = {
    "searches": (1, lambda xp, x: [x.argmax(0), x.argmin(), (x[:, 0] > 9).argmax()]),
    "logic": (0, lambda xp, x: [(x > 0.4).all(), (x < 0.4).any(), (x > 1).sum(0), x.prod(0)]),
    "running": (
        0,
        lambda xp, x: [xp.cumprod(x, axis=0), (np.maximum.accumulate if xp is np else lax.cummax)(-x)],
    ),
    "size alone": (0, lambda xp, x: [xp.ones(x.shape[0]), xp.eye(x.shape[0]), xp.arange(x.size)]),
    "copies": (0, lambda xp, x: [xp.tile(x, (2, 2)), xp.repeat(x, 2, axis=0), xp.stack([x, x], 1)]),
    "roll": (0, lambda xp, x: [xp.roll(x, 2, axis=0), x[:3], x[1:-1, ::2], x[:, np.array([2, 0])]]),
    "quantiles": (1, lambda xp, x: [xp.percentile(x, 30), xp.nanmedian(x[:, 0])]),
    "stencils": (0, lambda xp, x: [xp.diff(x, 3, axis=0), x[2:] - 2 * x[1:-1] + x[:-2]]),
    "covariance": (0, lambda xp, x: xp.cov(x.T)),
    "needs two": (2, lambda xp, x: [xp.diff(x[:, 0]).max(), xp.linspace(0, 1, x.shape[0])]),
    "histogram": (1, lambda xp, x: xp.histogram(x, 4, (0.0, 2.0))[0]),
    "batched": (0, lambda xp, x: [xp.linalg.cholesky(x[:, :, None] * x[:, None] + xp.eye(3)), xp.fft.fft(x)]),
    "nonzero": (0, lambda xp, x: (np.nonzero if xp is np else nonzero)(x > 1)),
    "unique": (0, lambda xp, x: (np.unique if xp is np else unique)(xp.round(3 * x), return_counts=True)),
}

# NumPy has no counterpart of these, so JAX on the trimmed rows stands in.
JAX_ONLY = {
    "top_k": (3, lambda x: lax.top_k(-x[:, 0], 3)),
    "random": (0, lambda x: jax.random.bernoulli(jax.random.key(1), 0.5, x.shape)),
    "windows": (2, lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (3, 1), (2, 2)), (9, 0))),
    "modes": (1, lambda x: [x.at[jnp.array([0, 3])].get(mode=mode) for mode in ("clip", "fill")]),
    "scatter": (1, lambda x: x.at[(x[:, 0] * 2).astype(int)].add(x)),
    "interior": (1, lambda x: lax.pad(x, 5.0, [(1, -1, 2), (0, 0, 0)])),
    "reduce": (0, lambda x: lax.reduce(x, 1.0, lambda a, b: b * a, (0,))),
    "convolve": (1, lambda x: lax.conv_general_dilated(x.T[:, None], jnp.ones((2, 1, 3)), (2,), [(1, 1)])),
    "pool": (0, lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 1), "VALID")),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    least, f = DIFFERENTIABLE[name]
    agree_with_numpy(partial(f, jnp), partial(f, np), least)


@pytest.mark.sampled(3)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", EXACT)
def test_values(name):
    least, f = EXACT[name]
    run = dynamic(lambda mask, table: f(jnp, compress(mask, table)))
    for seed, mask in enumerate(masks(least)):
        table = poisoned(mask, seed)
        assert_close(run(mask, table), f(np, table[mask]))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", JAX_ONLY)
def test_lax(name):
    least, f = JAX_ONLY[name]
    run = dynamic(lambda mask, table: f(compress(mask, table)))
    for mask in masks(least)[0:4:3]:
        table = poisoned(mask, 0)
        assert_close(run(mask, table), jax.jit(f)(table[mask]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16"])
def test_entries_that_equal_the_padding(dtype):
    lowest = {"bool": False, "uint8": 0, "int32": -(2**31), "float16": -np.inf}[dtype]
    x, mask = np.array([1, lowest, 1, lowest], dtype), np.array([False, True, False, True])

    def f(xp, kept):
        return kept.max(), kept.argmax(), xp.sort(kept), xp.argsort(kept, stable=True)

    assert_close(dynamic(lambda m, x: f(jnp, compress(m, x)))(mask, x), f(np, x[mask]))


def test_nan_sorts_last_and_is_one_unique_value():
    x, mask = np.array([np.nan, 0, np.inf, 5, np.nan, -1], "f4"), np.array([1, 0, 1, 0, 1, 1], bool)
    result = dynamic(lambda m, x: (jnp.sort(compress(m, x)), unique(compress(m, x), return_counts=True)))
    assert_close(result(mask, x), (np.sort(x[mask]), np.unique(x[mask], return_counts=True)))


def test_an_input_with_no_elements():
    def f(x):
        kept = compress(x > 0, x)
        return kept, kept.sum(), kept[1:], jnp.sort(kept), unique(x, return_counts=True)

    nothing = np.zeros(0, "f4")
    assert_close(dynamic(f)(nothing), (nothing, 0, nothing, nothing, (nothing, nothing)))


@pytest.mark.parametrize("dropped", [1, 3])
def test_a_roll_of_a_shortened_array(dropped):
    x = np.arange(20, dtype=np.float32)
    rolled = dynamic(lambda x: jnp.roll(compress(x < 15, x)[dropped:], 3))(x)
    np.testing.assert_array_equal(rolled.to_array(), np.roll(x[dropped:15], 3))
