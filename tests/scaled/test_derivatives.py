"""Derivatives taken from outside ``autoscale``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.errors import UnsupportedError
from outsize.scaled import as_scaled, autoscale
from tests.scaled.support import E4M3, F16, INT8, ON_CPU, decoded, error, normal, operand_dtypes

W, X = normal(4, 4) / 2, normal(6, 4)


@jax.custom_jvp
def steep(x):
    return jnp.round(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 7 * tangents[0]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

LOSSES = {
    "tiny": lambda w, x: (jnp.tanh(x @ w) @ w).sum() * 1e-25,
    "custom rules": lambda w, x: (steep(x @ w) + reversed_gradient(jax.nn.relu(x @ w)) @ w).sum(),
    "stop_gradient": lambda w, x: (lax.stop_gradient(x @ w) @ w).sum(),
    "scan": lambda w, x: lax.scan(
        lambda h, row: (reversed_gradient(jnp.tanh(h @ w + row)), h.sum() * 0), x[0], x
    )[0].sum(),
    "narrow carry": lambda w, x: lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), x).sum() * 1e-20,
    "cond and remat": lambda w, x: lax.cond(x.max() > 0, jax.checkpoint(lambda: jnp.sin(x @ w).sum()), w.sum),
    "scalar factor": lambda w, x: (jnp.abs(x * w[0, 0]).T[1:] @ x).sum(),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_for_a_plain_argument(name):
    loss, x = LOSSES[name], as_scaled(X, F16, axis=1)
    got = jax.jit(jax.grad(lambda w: autoscale(loss)(w, x).to_array()))(W)
    assert error(got, jax.jit(jax.grad(loss))(W, decoded(x))) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_no_cotangent_is_narrow_inside(dtype):
    loss, x = LOSSES["tiny"], as_scaled(X, dtype)
    gradient = jax.grad(lambda w: jax.jit(autoscale(loss))(w, x).to_array())
    assert error(gradient(W), jax.grad(loss)(W, decoded(x))) < 0.1
    assert not ON_CPU or (dtype, dtype) in operand_dtypes("dot_general", gradient, W)


@pytest.mark.parametrize("x", [X, np.zeros_like(X)], ids=["values", "zeros"])
def test_rounding_passes_gradients_straight_through(x):
    def f(x):
        return jnp.sin(x) * 3 + reversed_gradient(x.T * 2).T

    got = jax.jit(jax.grad(lambda x: autoscale(f)(as_scaled(x, F16, block=3)).to_array().sum()))(x)
    assert error(got, 3 * np.cos(x) - 2) < 0.01


def test_the_cotangent_of_a_scaled_array_follows_the_chain_rule():
    x = as_scaled(X, F16)
    got = jax.grad(lambda x: autoscale(lambda x: jnp.square(x).sum())(x).to_array())(x)
    assert got.data.dtype == F16
    assert error([got.data, got.scale], [2 * X * x.scale, 2 * np.square(X).sum() / x.scale]) < 2e-3


def test_closed_over_tracers_and_second_derivatives():
    x = as_scaled(X, F16)

    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    got = jax.jit(jax.hessian(lambda w: autoscale(lambda x: loss(w, x))(x).to_array()))(W[0])
    assert error(got, jax.jit(jax.hessian(loss))(W[0], X)) < 5e-3


def test_int8_data_refuses_a_gradient():
    with pytest.raises(UnsupportedError, match=r"autoscale\(jax.grad\(f\)\)"):
        jax.grad(lambda x: as_scaled(x, INT8).to_array().sum())(X)
    with pytest.raises(UnsupportedError, match="int8"):
        jax.grad(lambda w: autoscale(jnp.dot)(as_scaled(X, INT8), w).to_array().sum())(W)
