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


def test_a_filtered_axis_can_be_named(resources):
    def loss(x):
        return (over_rows(softmax, resources)(compress(x[:, 0] > 0, x)) ** 2).sum()

    expected = jax.grad(lambda x: (jax.nn.softmax(2 * x[X[:, 0] > 0], 0) ** 2).sum())(X)
    np.testing.assert_allclose(jax.grad(dynamic(loss))(X), expected, atol=1e-5)


def test_each_element_filters_for_itself(resources):
    def centred_mean(x):
        mean = compress(x > -0.5, x).mean()
        return mean - lax.pmean(mean, "i")

    means = np.array([x[x > -0.5].mean() for x in X])
    np.testing.assert_allclose(
        over_rows(dynamic(centred_mean), resources)(X), means - means.mean(), atol=1e-5
    )


def test_autoscale_of_a_gradient(resources):
    gradient = jax.grad(lambda x: (over_rows(softmax, resources)(x) ** 2).sum())
    result = autoscale(gradient)(as_scaled(X, jnp.float16))
    expected = jax.grad(lambda x: (jax.nn.softmax(2 * x, 0) ** 2).sum())(X)
    np.testing.assert_allclose(result.to_array(), expected, atol=5e-3)
