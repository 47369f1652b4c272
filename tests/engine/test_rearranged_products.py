"""Moving reshapes and slices off a product changes no result, not even where that is NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from outsize.ir.evaluation import evaluate
from outsize.ir.graph import flatten
from outsize.rewrites.rearranged_products import without_rearranging
from tests.engine.helpers import normal, slow

PRODUCTS = {
    "dense": (lambda h, w: h @ w + w[0], (2, 6, 3), (3, 20)),
    "turned": (lambda h, w: jnp.einsum("dbt,vd->btv", h, w) / 3, (3, 2, 6), (20, 3)),
    "batched": (lambda h, w: -jnp.einsum("btd,bdv->btv", h, w), (2, 6, 3), (2, 3, 20)),
}
CHANGES = {
    "flattened": lambda z: z.reshape(12, 20),
    "folded": lambda z: z.reshape(2, 6, 4, 5),
    "shifted": lambda z: z[:, 1:-1],
    "last": lambda z: z[:, -1:],
    "trimmed": lambda z: z[..., :17],
    "shifted and flattened": lambda z: z[:, :-1].reshape(10, 20),
    "capped": lambda z: jnp.tanh(z).reshape(12, 20),
}


def moved(f, *args):
    """Return the graph of a function, the graph after the rewrite, and the results of that."""
    graph = flatten(jax.make_jaxpr(f)(*args))
    new = without_rearranging(
        graph, lambda node: node.name == "dot_general" and node.outputs[0].shape[-1] > 3
    )
    return graph, new, evaluate(new, dict(zip(new.inputs, map(jnp.asarray, args))), new.outputs)


def rearranged_bytes(graph):
    return max((n.inputs[0].nbytes for n in graph.nodes if n.name in ("reshape", "slice", "pad")), default=0)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("product", ["dense", slow("turned"), slow("batched")])
def test_results_and_gradients_stay(product, change):
    multiply, *shapes = PRODUCTS[product]
    f = jax.value_and_grad(lambda h, w: jax.nn.logsumexp(CHANGES[change](multiply(h, w)), -1).sum(), (0, 1))
    h, w = (normal(*shape, seed=i) for i, shape in enumerate(shapes))
    bad_h, bad_w = h.copy(), w.copy()
    bad_h.flat[-1], bad_w.flat[-1] = np.nan, np.nan  # which most of the slices cut off
    for args in (h, w), (bad_h, w), (h, bad_w):
        old, new, found = moved(f, *args)
        for got, want in zip(found, jax.tree.leaves(jax.jit(f)(*args)), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    if product == "dense":
        assert rearranged_bytes(new) <= w.nbytes < rearranged_bytes(old)


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z.reshape(2, 120),  # which mixes the axes of the two operands
        lambda z: z[:, ::2],
        lambda z: (z * jnp.cumsum(z, 1)).reshape(12, 20),
        lambda z: jnp.pad(z, [(0, 0), (1, 0), (0, 0)], constant_values=1).sum(1),
        lambda z: jnp.exp(jnp.pad(z, [(0, 0), (1, 0), (0, 0)])),
    ],
)
def test_what_cannot_move_stays(change):
    old, new, _ = moved(lambda h, w: change(h @ w), normal(2, 6, 3), normal(3, 20))
    assert new is old
