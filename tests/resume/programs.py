"""Programs that between them leave every kind of state in a record."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BUDGET = "64KiB"


def data(rows=3001):
    return np.random.default_rng(0).standard_normal((rows, 8)).astype(np.float32)


def standardise(x):
    z = (x - x.mean(0)) / x.std(0)
    return z, z.T @ z, z.argmax(0)


def carries(x):
    def step(state, row):
        key, total = state
        key, draw = jax.random.split(key)
        total = 0.9 * total + row * jax.random.uniform(draw)
        return (key, total), total.sum()

    (_, last), sums = lax.scan(step, (jax.random.key(1), jnp.zeros(8)), x, reverse=True)
    return last, sums, jnp.cumsum(x.astype(jnp.bfloat16).astype(jnp.float32), axis=0)


def pairs(x):
    return jnp.exp(-((x[:300, :1] - x[None, :200, 1]) ** 2)).sum(0)


def sorted_rows(x):
    return x[jnp.argsort(x[:, 0])] * 2, jnp.sort(x.reshape(-1))[::7].sum()


def while_loop(x):
    def body(state):
        i, v, y = state
        v = x.T @ (y @ v) / jnp.abs(x).sum()
        return i + 1, v / jnp.linalg.norm(v), y * 0.5 + x

    return lax.while_loop(lambda state: state[0] < 3, body, (0, jnp.ones(8), x))


def nested_loops(x):
    def turn(y, scale):
        y = lax.cond(scale > 1, lambda y: y - y.mean(0), lambda y: y * scale, y)
        return y, (y.max(0), y + 1)

    return lax.scan(turn, x, jnp.array([0.5, 2.0, 0.25]), reverse=True)


def rows_as_carries(x):
    def turn(state, part):
        total, previous = state
        return (total + (previous * part).sum(0), part), None

    parts = x[:3000].reshape(3, 1000, 8)
    return lax.scan(turn, (jnp.zeros(8), parts[0]), parts)[0]


def updates_in_place(x):
    def turn(i, y):
        return lax.dynamic_update_slice(y, lax.dynamic_slice(y, (i, 0), (4, 8)) + y.mean(0) + 1, (i, 0))

    y = lax.fori_loop(0, 4, turn, x * 2)
    return y - y.mean(0)


def factorisations(x):
    a = x.reshape(-1)[: 90 * 90].reshape(90, 90) / 40 + jnp.eye(90)
    return jnp.linalg.inv(a), jnp.linalg.cholesky(a), *jnp.linalg.qr(a)


def jacobi_sweeps(x):
    return jnp.linalg.eigvalsh(x.reshape(-1)[: 61 * 61].reshape(61, 61))


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-4 * np.abs(b).max())
