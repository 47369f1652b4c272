"""Rewrites that a user registers through the kit."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import outsize as oz
from outsize.extend import Declined, Replacement, rewrite
from outsize.rewrites.registry import REWRITES

X = np.random.default_rng(0).normal(size=(20_000, 8)).astype(np.float32)


@pytest.fixture
def norms_p():
    primitive = Primitive("own_norms")
    primitive.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape[1:], x.dtype))
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: jnp.linalg.norm(x, axis=0), False))
    yield primitive
    REWRITES.pop(primitive.name, None)


def test_a_rewrite_makes_a_primitive_run_in_tiles(norms_p):
    f, x = oz.jit(norms_p.bind, budget="256KiB"), oz.DiskArray.from_numpy(X)
    with pytest.raises(oz.UnsupportedError, match="own_norms"):
        f(x)
    rewrite(norms_p)(lambda node, context: lambda x: jnp.sqrt((x * x).sum(0)))
    np.testing.assert_allclose(f(x), np.linalg.norm(X, axis=0), rtol=1e-5)


def test_a_pattern_of_several_nodes_and_a_refusal(norms_p, caplog):
    @rewrite("own_norms")
    def never(node, context):
        return Declined("it is only an example")

    @rewrite(norms_p)
    def of_a_sign(node, context):
        maker = node.inputs[0].node
        assert maker.name == "sign" and context.is_large(node.inputs[0].nbytes)
        return Replacement(lambda x: jnp.sqrt((x != 0).sum(0)), maker.inputs)

    with caplog.at_level(logging.DEBUG, "outsize"):
        got = oz.jit(lambda x: norms_p.bind(jnp.sign(x)), budget="256KiB")(oz.DiskArray.from_numpy(X))
    np.testing.assert_allclose(got, np.linalg.norm(np.sign(X), axis=0), rtol=1e-5)
    assert "it is only an example" in caplog.text


def test_the_decorator_needs_primitives():
    with pytest.raises(TypeError, match="primitives or their names"):
        rewrite(lambda node, context: None)
