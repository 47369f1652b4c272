"""xmap with the other rewrites, each way round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.bounded import compress, dynamic
from outsize.named import SerialLoop, xmap
from outsize.scaled import as_scaled, autoscale

X = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)

pytestmark = pytest.mark.parametrize("resources", [None, {"i": SerialLoop(3)}])


def over_rows(f, resources):
    return xmap(f, ["i", ...], ["i", ...], axis_resources=resources)


def softmax(x):
    weights = jnp.exp(2 * x - lax.pmax(2 * x, "i"))
    return weights / lax.psum(weights, "i")


def gradient_of_squared_softmax(x):
    p = np.exp(2 * x) / np.exp(2 * x).sum(0)
    return 4 * p * (p - (p * p).sum(0))


def test_a_filtered_axis_can_be_named(resources):
    def loss(x):
        return (over_rows(softmax, resources)(compress(x[:, 0] > 0, x)) ** 2).sum()

    kept, expected = X[:, 0] > 0, np.zeros_like(X)
    expected[kept] = gradient_of_squared_softmax(X[kept])
    np.testing.assert_allclose(jax.jit(jax.grad(dynamic(loss)))(X), expected, atol=1e-5)


def test_each_element_filters_for_itself(resources):
    def centred_mean(x):
        mean = compress(x > -0.5, x).mean()
        return mean - lax.pmean(mean, "i")

    means = np.array([x[x > -0.5].mean() for x in X])
    np.testing.assert_allclose(
        over_rows(dynamic(centred_mean), resources)(X), means - means.mean(), atol=1e-5
    )


@pytest.mark.sampled(1)
def test_autoscale_of_a_gradient(resources):
    gradient = jax.grad(lambda x: (over_rows(softmax, resources)(x) ** 2).sum())
    result = jax.jit(autoscale(gradient))(as_scaled(X, jnp.float16))
    np.testing.assert_allclose(result.to_array(), gradient_of_squared_softmax(X), atol=5e-3)
