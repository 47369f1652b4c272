"""`shard_map` on files gives what it gives on devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from tests.engine.helpers import check, normal

X, W = normal(4000, 16), normal(16, 16, seed=1)
RING = [(0, 1), (1, 0)]
pytestmark = pytest.mark.cpu_only("it needs four devices")


def mapped(f, in_specs, out_specs, shape=(2, 2), **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("a", "b"))
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shape", [(1, 1), (4, 1)])
def test_a_data_parallel_gradient_is_one_read(shape):
    def loss(w, x):
        return mapped(lambda w, x: lax.pmean(jnp.tanh(x @ w).mean(), "a"), (P(), P("a")), P(), shape)(w, x)

    plan = check(lambda x: jax.grad(loss)(W, x), X, budget="128KiB")
    assert (plan.bytes_read, plan.bytes_written) == (X.nbytes, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "out_specs"),
    [
        (lambda x: x * lax.axis_index("a") + lax.axis_index(("b", "a")), P("a", "b")),
        (lambda x: lax.psum(x, "b"), P("a")),
        (lambda x: lax.pmax(x, "a") - lax.pmin(x, ("a", "b")), P(None, "b")),
        (lambda x: lax.all_gather(x, "b", axis=1, tiled=True) @ W, P(("b", "a"))),
        (lambda x: lax.all_gather(x.sum(1), ("b", "a"), axis=1), P("a", "b")),
        (lambda x: lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True), P("b", "a")),
        (lambda x: lax.all_to_all(x, "a", 1, 0, tiled=True), P("b", "a")),
        (lambda x: lax.all_to_all(x.reshape(-1, 2, 4), "b", 1, 2), P("b", "a")),
        (lambda x: lax.ppermute(x, "a", [(0, 1)]), P("a", "b")),
        (lambda x: lax.fori_loop(0, 3, lambda _, u: jnp.sin(u) + lax.ppermute(u, "b", RING), x), P("a", "b")),
        (lambda x: x.at[jnp.array([3, 9])].add(1.0)[jnp.argsort(x[:, 0])], P("a", "b")),
    ],
)
def test_collectives(body, out_specs):
    check(mapped(body, P("a", "b"), out_specs), X, budget="256KiB")


@pytest.mark.slow
def test_only_some_axes_are_manual():
    check(mapped(lambda x: x - lax.pmean(x, "b"), P("b"), P("b"), axis_names={"b"}), X, budget="256KiB")
