"""Loops that are parallel along an axis take one pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import outsize as oz
from tests.engine.helpers import check, normal

X, W, BUDGET = np.abs(normal(3001, 24)) * 5 + 0.1, normal(24, 24, seed=1) / 5, "256KiB"


def halved(x):
    return jnp.vectorize(lambda a: lax.while_loop(lambda a: a > 1, lambda a: a / 2, a))(x)


def rows_converge(x):
    def count(row):
        return lax.while_loop(lambda s: s[1].max() > 1, lambda s: (s[0] + 1, s[1] / 2), (0, row))

    return jax.vmap(count)(x)


def newton(x):
    return lax.fori_loop(0, 50, lambda _, r: (r + x / r) / 2, jnp.ones_like(x))


def recurrent(x):
    return lax.fori_loop(0, 45, lambda i, h: jnp.tanh(h @ W + x / (i + 1)), x).sum(0)


def traced_count(x):
    steps, u = lax.while_loop(
        lambda s: s[0] < W.argmax() % 9, lambda s: (s[0] + 1, jnp.sin(s[1]) + s[0]), (0, x)
    )
    return steps, u


def random_walk(x):
    def step(state, _):
        key, draw = jax.random.split(state[0])
        return (key, state[1] + jax.random.normal(draw, x.shape) * jnp.arange(len(x))[:, None]), None

    key, end = lax.scan(step, (jax.random.key(3), x), length=7)[0]
    return jax.random.key_data(key), end


def nested(x):
    def outer(i, u):
        inner = lax.fori_loop(0, i, lambda _, v: jnp.sin(v[:, ::-1]), u)
        return lax.cond(i % 2 == 0, lambda: inner + x, lambda: jnp.cumsum(inner, 1) / 24)

    return lax.fori_loop(0, 4, outer, x)


def padded_afterwards(x):
    ended = jnp.vectorize(lambda a: lax.while_loop(lambda a: a < 9, lambda a: 2 * a, a))(x)  # never, from 0
    return jnp.diff(jnp.pad(ended, [(40, 40), (0, 0)]), axis=0)


ONE_PASS = [halved, rows_converge, newton, recurrent, traced_count, random_walk, nested, padded_afterwards]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("f", ONE_PASS)
def test_a_parallel_loop_reads_its_data_once(f):
    plan = check(f, X, budget=BUDGET)
    assert plan.bytes_read <= 1.05 * X.nbytes and plan.scratch_bytes == 0


@pytest.mark.sampled(1)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_time_is_cut_in_time_and_in_space(reverse):
    def f(x):
        def step(state, row):
            level = 0.9 * state[1] + row
            return (state[0] + 1, level), (level * state[0], state[0])

        return lax.scan(step, (0.0, jnp.zeros(x.shape[1])), x, reverse=reverse)

    x = normal(37, 20_011)
    assert check(f, x, budget=BUDGET).bytes_read == x.nbytes


def test_the_gradient_of_a_parallel_loop_matches_jax():
    check(
        jax.grad(lambda x: lax.scan(lambda u, a: (jnp.sin(u @ W) * a, None), x, W[0])[0].sum()),
        X,
        budget=BUDGET,
    )


def shifted(x):
    return lax.fori_loop(0, 3, lambda _, u: jnp.sort(jnp.roll(u, 1, 0), 1), x)


def symmetrised(x):
    return lax.fori_loop(0, 3, lambda _, u: jnp.sort(u + u.T, 1), x[:2400].reshape(240, 240))


def until_all_converge(x):
    return lax.while_loop(lambda u: u.max() > 1, lambda u: u / 2, x)


def swapped(x):
    pair = x[:2400].reshape(240, 240), x[600:3000].reshape(240, 240)
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[2].T, s[1] + s[2]), (0, *pair))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("f", [shifted, symmetrised, until_all_converge, swapped])
def test_a_loop_whose_lanes_meet_is_not_cut(f):
    assert "loop" in repr(check(f, X, budget=BUDGET))


SPECIAL = {
    "exp1": special.exp1,
    "hyp2f1": lambda x: special.hyp2f1(1.0, 2.0, 3.5, x / 30),
    "expn": lambda x: special.expn(2, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_are_one_pass(name):
    plan = oz.jit(SPECIAL[name], budget="256MiB").explain(jax.ShapeDtypeStruct((10**7, 64), "float32"))
    assert plan.bytes_read <= 4 * 64 * 10**7 and plan.scratch_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_match_jax(name):
    check(SPECIAL[name], X, budget="512KiB", tolerance=1e-3)
