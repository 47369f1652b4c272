"""Primitives that have no tiling rule, callbacks, and branches that cannot fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import outsize as oz
from tests.engine.helpers import assert_same, check, normal, on_disk

BUDGET = "256KiB"
X = normal(5001, 32)


def primitive(lowering, implementation):
    made = Primitive("energies")
    made.def_impl(implementation)
    made.def_abstract_eval(lambda x: jax.core.ShapedArray(jax.eval_shape(lowering, x).shape, x.dtype))
    mlir.register_lowering(made, mlir.lower_fun(lowering, multiple_results=False))
    return made


def energies(x):
    return jnp.square(x).sum(0)


def test_primitives_that_are_jax_inside_are_inlined():
    inner = primitive(energies, energies)
    outer = primitive(*[lambda x: inner.bind(x + 1)] * 2)
    assert check(outer.bind, X, budget=BUDGET).bytes_read == X.nbytes


@pytest.mark.slow
def test_small_operands_may_hide_large_work():
    pairs = primitive(*[lambda x: jnp.abs(x[:, None] - x).sum(0)] * 2)
    check(lambda x: pairs.bind(x[:1000, 0]), X, budget=BUDGET)


@pytest.mark.parametrize(
    "implementation",
    [lambda x: np.square(np.asarray(x)).sum(0), lambda x: jnp.square(x).sum(1)],
    ids=["NumPy", "another shape"],
)
def test_other_primitives_run_only_whole(implementation):
    opaque = primitive(energies, implementation)
    with pytest.raises(oz.UnsupportedError, match="energies"):
        oz.jit(opaque.bind, budget=BUDGET).explain(on_disk(X))
    check(lambda x: opaque.bind(x[:100]) + x.sum(0), X, budget=BUDGET)


def on_host(x, method=None):
    return jax.pure_callback(lambda x: np.cumsum(np.asarray(x), -1), x, x, vmap_method=method)


def test_a_branch_that_cannot_fit_is_refused_only_if_it_is_taken():
    f = oz.jit(lambda x, is_taken: lax.cond(is_taken, on_host, jnp.sin, x), budget=BUDGET)
    assert "1 refused if taken" in str(f.explain(on_disk(X), False))
    assert_same(f(on_disk(X), False), np.sin(X))
    with pytest.raises(oz.UnsupportedError, match=r"took a branch.*`pure_callback` at .*test_libraries"):
        f(on_disk(X), True)


def test_a_conditional_with_no_branch_that_fits_is_refused_before_it_runs():
    f = oz.jit(lambda x, first: lax.cond(first, on_host, lambda x: -on_host(x), x), budget=BUDGET)
    with pytest.raises(oz.UnsupportedError, match="pure_callback"):
        f.explain(on_disk(X), True)


@pytest.mark.slow
def test_a_branch_is_never_given_up_to_save_bytes():
    def rare(x):
        return (x - x.mean(0)) / on_host(x[:1200]).max() - jnp.sort(x, 0)

    f = oz.jit(lambda x, is_taken: lax.cond(is_taken, rare, jnp.sin, x), budget="1MiB")
    assert "refused" not in str(f.explain(on_disk(X), True))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["sequential", "expand_dims", "broadcast_all"])
def test_a_mapped_callback_is_tiled(method):
    def scaled(x, weights):
        return jax.pure_callback(lambda x, w: np.cumsum(x * w, -1), x, x, weights, vmap_method=method)

    f = jax.vmap(jax.vmap(scaled, (0, None)), (0, None))
    check(f, normal(13, 11, 512), normal(512, seed=1), budget=BUDGET)


def test_a_callback_is_never_cut_along_an_axis_of_its_own():
    def unmapped(x):
        return jax.vmap(lambda scale: scale * on_host(x.ravel(), "expand_dims"))(jnp.ones(2))

    for f in (unmapped, lambda x: jax.vmap(lambda row: on_host(row, "expand_dims"))(x.reshape(2, -1))):
        with pytest.raises(oz.UnsupportedError, match="pure_callback"):
            oz.jit(f, budget=BUDGET).explain(on_disk(X))


def checked(x):
    import equinox as eqx

    return jnp.tanh(eqx.error_if(x, jnp.isnan(x).any(), "a value is missing")).sum(0)


@pytest.mark.parametrize(
    "f",
    [
        checked,
        pytest.param(jax.grad(lambda x: checked(x).sum()), marks=pytest.mark.slow),
        pytest.param(jax.vmap(checked, 1), marks=pytest.mark.slow),
    ],
)
def test_an_equinox_check_copies_nothing_and_raises_its_own_error(f):
    assert not check(f, X, budget=BUDGET).scratch_bytes
    with pytest.raises(Exception, match="a value is missing"):
        oz.jit(f, budget=BUDGET)(on_disk(np.where(X > 3, np.nan, X)))
