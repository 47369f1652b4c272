"""Every transformation of every kind of operation agrees with in-memory JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.disk.support import LARGE, check, disk, normal

pytestmark = pytest.mark.usefixtures("scratch")

W = normal((LARGE[1], 3), 1) / 5

OPERATIONS = {
    "used twice": lambda x: jax.nn.relu(x) * jnp.sin(x),
    "matmul": lambda x: jnp.tanh(x @ W),
    "reduction": lambda x: (x - x.mean(0)) ** 2,
    "indexing": lambda x: x[1:, ::2].T * x[:-1, 0],
}


def total(f):
    return lambda x: jnp.sum(f(x) ** 2)


def linearized(f, x):
    y, tangent = jax.linearize(f, x)
    return y, tangent(x)


TRANSFORMATIONS = {
    "eager": lambda f, x: f(x),
    "grad": lambda f, x: jax.grad(total(f))(x),
    "jit of value_and_grad": lambda f, x: jax.jit(jax.value_and_grad(total(f)))(x),
    "grad of jit of checkpoint": lambda f, x: jax.grad(jax.jit(jax.checkpoint(total(f))))(x),
    "jvp of grad": lambda f, x: jax.jvp(jax.grad(total(f)), (x,), (x,))[1],
    "linearize": linearized,
    "vmap": lambda f, x: jax.vmap(lambda s: f(s * x))(jnp.array([1.0, 2.0])),
    "scan": lambda f, x: lax.scan(lambda c, s: (c * s, f(c).max()), x, jnp.array([0.5, 2.0])),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_agrees_with_memory(transformation, operation):
    check(lambda x: TRANSFORMATIONS[transformation](OPERATIONS[operation], x), disk(LARGE))


def test_gradient_of_a_gradient():
    check(jax.grad(lambda x: jnp.sum(jax.grad(total(jnp.sin))(x) ** 2)), disk(LARGE))


def test_gradient_through_a_scan_over_rows():
    def loss(w, x):
        return lax.scan(lambda h, row: (jnp.tanh(h * w + row), None), jnp.zeros(LARGE[1]), x)[0].sum()

    check(jax.grad(loss), jnp.full(LARGE[1], 0.5), disk(LARGE))


def test_vmap_over_the_stored_axis():
    check(jax.vmap(jax.grad(lambda row: jnp.tanh(row @ W).sum())), disk(LARGE))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("loss", [jnp.sum, lambda x: (x @ W).sum(), lambda x: x.T[0].mean()])
def test_the_gradient_of_a_small_disk_array_is_one_too(wrap, loss):
    x = disk((4, LARGE[1]))
    assert isinstance(check(wrap(jax.grad(loss)), x), oz.DiskArray)
    assert not isinstance(wrap(jax.grad(loss))(jnp.ones(x.shape)), oz.DiskArray)


def test_the_gradient_of_an_array_in_memory_stays_there():
    gradient = check(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), jnp.asarray(W), disk(LARGE))
    assert not isinstance(gradient, oz.DiskArray)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("maximum", [lambda y: y.max(0), lambda y: lax.reduce_max(y, (0,))])
def test_a_recomputed_array_still_holds_its_maximum(maximum, optimised):
    x, a, b = disk((400, 300)), normal(300, 1), normal(300, 2)
    y = x * a + b
    assert (y == maximum(y)).sum(0).tolist() == [1] * 300
    check(jax.grad(lambda x: maximum(x * a + b).sum()), x)


def test_shapes_are_known_without_reading(plans):
    x = disk(LARGE) + 1
    assert jax.eval_shape(lambda x: x.T, x).shape == LARGE[::-1]
    assert jax.tree.map(len, {"x": x}) == {"x": LARGE[0]}
    assert not plans


def test_integers_may_be_among_the_differentiated_arguments():
    x, counts = disk(LARGE), oz.DiskArray.from_numpy(np.arange(LARGE[0], dtype=np.int32))
    gradient = jax.grad(lambda x, counts: (x[:, 0] * counts).sum(), (0, 1), allow_int=True)
    check(lambda x, counts: gradient(x, counts)[0], x, counts)
