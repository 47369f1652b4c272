import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.scaled import as_scaled, autoscale
from tests.scaled.support import (
    E4M3,
    F16,
    ON_CPU,
    ROUNDING,
    check,
    equations,
    is_scaled,
    normal,
    operand_dtypes,
)

X, LAYERS = normal(4, 4), normal(4, 4, 4) * np.float32([1 / 8, 1, 1 / 2, 2])[:, None, None]


def carried_dtypes(f, *args):
    [loop] = [e for e in equations(autoscale(f), *args) if e.primitive.name in ("scan", "while")]
    return {v.aval.dtype.name for v in loop.outvars if v.aval.shape == X.shape}


def network(h, layers):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), w.sum()), h, layers, reverse=True)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "layout", [{}, {"axis": (1, 2)}, {"axis": 0}, {"block": 3}, {"block": 3, "axis": 0}], ids=str
)
def test_scan_over_scaled_layers(layout):
    assert all(map(is_scaled, check(network, X, as_scaled(LAYERS, F16, **layout), within=5e-3)))


def test_a_carry_that_is_only_contracted_is_narrow():
    args = X, as_scaled(LAYERS, E4M3)
    assert carried_dtypes(network, *args) == {"float8_e4m3fn"}
    assert not ON_CPU or operand_dtypes("dot_general", autoscale(network), *args) == [(E4M3, E4M3)]


def test_a_carry_whose_scale_passes_through_is_narrow_and_exact():
    def decay(x):
        return lax.fori_loop(0, 500, lambda _, x: x * 0.99, x)

    assert carried_dtypes(decay, as_scaled(X, E4M3)) == {"float8_e4m3fn"}
    check(decay, as_scaled(X, E4M3, block=3), within=1e-4)


def test_an_accumulator_keeps_every_small_step():
    x = as_scaled(np.abs(normal(2000, 4)), E4M3)
    check(lambda x: lax.scan(lambda c, row: (c + row, None), x[0], x)[0], x, within=ROUNDING[E4M3])
    check(lambda x: lax.while_loop(lambda c: c.max() < 300, lambda c: c + 1, x[0]), x, within=ROUNDING[E4M3])


def test_dependence_spreads_from_carry_to_carry():
    def f(x):
        def step(carry, row):
            a, b, _, count, clock = carry
            return (row, a, b, count + 1, clock + 0.1), None

        return lax.scan(step, (*jnp.zeros((3, 4)), 0, 0.0), x)[0]

    assert list(map(is_scaled, check(f, as_scaled(X, F16), within=1e-3))) == [True, True, True, False, False]


def test_a_carry_depends_on_what_ends_its_loop():
    def f(x):
        return lax.while_loop(lambda c: c.sum() < jnp.abs(x).sum(), lambda c: c * 2, jnp.ones(2))

    assert is_scaled(check(f, as_scaled(X, E4M3), within=0))


def test_nested_loops_branches_and_batched_loops():
    def shrink(row):
        return lax.while_loop(lambda r: jnp.abs(r).max() > 1e-9, lambda r: r / 7, row)

    def f(x):
        def step(i, h):
            return lax.switch(
                i, [lambda: network(h, x[None])[0], lambda: jax.vmap(shrink)(h), lambda: h * 1e20]
            )

        return lax.fori_loop(0, 3, step, x)

    check(f, as_scaled(X, F16), within=3e-3)


def test_branches_of_different_kinds():
    def f(flag, a, b):
        return lax.cond(
            flag, lambda: (a, jnp.ones(2), jnp.ones(2)), lambda: (b * 1e-20, a[0, :2], jnp.zeros(2))
        )

    for flag in (True, False):
        mixed, partly, plain = check(f, np.bool_(flag), as_scaled(X, E4M3), as_scaled(X, F16), within=1e-3)
        assert (mixed.dtype, partly.dtype, is_scaled(plain)) == (F16, E4M3, False)


def test_a_checkpoint_is_still_recomputed():
    gradient = jax.grad(lambda w: jnp.square(jax.checkpoint(lambda w: jnp.sin(jnp.sin(w) @ w))(w)).sum())
    w = as_scaled(X, F16)
    check(gradient, w, within=5e-3)
    assert "optimization_barrier" in jax.jit(autoscale(gradient)).lower(w).as_text()
    assert not ON_CPU or set(operand_dtypes("dot_general", autoscale(gradient), w)) == {(np.dtype(F16),) * 2}


def test_the_gradient_of_a_scan():
    gradient = jax.grad(lambda layers: 1e-20 * network(X, layers)[0].sum())
    check(gradient, as_scaled(LAYERS, F16, axis=(1, 2)), within=0.01)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_scan_over_random_keys(steps):
    def f(x):
        keys = jax.random.split(jax.random.key(0), steps)
        return lax.scan(lambda c, key: (c + jax.random.normal(key, c.shape), None), x, keys)[0]

    check(f, as_scaled(X, F16), within=1e-3)
