"""Regions that must run fused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.disk.support import BUDGET, LARGE, assert_close, check, disk, in_memory, normal


def plain(x, w):
    return jnp.sin(x * w) * x


region = oz.fused(out_spaces="disk")(plain)


def total(f):
    return lambda x, w: (f(x, w) ** 2).sum()


TRANSFORMATIONS = {
    "call": lambda f: f,
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, w),
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "vmap": lambda f: jax.vmap(f, (0, None)),
}


def space(x):
    return "disk" if isinstance(x, oz.DiskArray) else "host" if isinstance(x, np.ndarray) else "device"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_through_every_door(name):
    f, x, w = TRANSFORMATIONS[name](region), disk((30011, 3)), jnp.asarray(normal(3))
    expected = in_memory(TRANSFORMATIONS[name](plain), x, w)
    assert_close(in_memory(f, x, w), expected, 1e-4)
    assert_close(oz.jit(f, budget=BUDGET)(x, w), expected, 1e-4)
    with oz.memory_budget(BUDGET):
        assert_close(f(x, w), expected, 1e-4)


def test_results_tangents_and_cotangents_land_in_their_spaces(scratch):
    @oz.fused(out_spaces={"a": "disk", "b": jax.memory.Space.Host, "c": "device"})
    def f(x, w):
        return {"a": w * 2, "b": x + w, "c": x * w}

    x, w = disk((4, 4)), jnp.ones((4, 4))
    wanted = {"a": "disk", "b": "host", "c": "device"}
    for results in (f(x, w), f(w, w), jax.jit(f)(x, w), oz.jit(f)(x, w), *jax.jvp(f, (x, w), (x, w))):
        assert jax.tree.map(space, results) == wanted
    assert list(map(space, jax.grad(lambda x, w: f(x, w)["c"].sum(), (0, 1))(x, w))) == ["disk", "device"]


def test_transposition(scratch):
    doubled, x = oz.fused(out_spaces="disk")(lambda x: 2 * x[::-1]), disk(LARGE)
    check(lambda x: jax.linear_transpose(doubled, x)(x), x)


def test_unused_results_are_not_computed():
    f = oz.fused(out_spaces="disk")(lambda x: (x + 1, jnp.linalg.cholesky(x)))
    x = disk((400, 400))
    assert oz.jit(lambda x: f(x)[0], budget=BUDGET).explain(x).bytes_written == x.nbytes


def test_the_backward_pass_keeps_only_the_inputs():
    x, w = jnp.ones((5, 3)), jnp.full(3, 2.0)
    kept = jax.tree.leaves(jax.vjp(region, x, w)[1])
    assert sorted(float(array.sum()) for array in kept) == [6, 15]


@pytest.mark.slow
def test_what_would_be_spilled_is_recomputed():
    def centred(x, w):
        y = jnp.tanh(x @ w) @ w.T
        return ((y - y.mean(0)) ** 4).sum(0)

    x, w = disk((6000, 24)), normal((24, 512), 1) / 8
    loose, tight = (oz.jit(f, budget="2MiB") for f in (centred, oz.fused(out_spaces="device")(centred)))
    described = jax.ShapeDtypeStruct((10**6, 24), "float32")
    assert loose.explain(described, w).bytes_written > 0
    assert tight.explain(described, w).bytes_written == 0
    assert "fused centred" in str(tight.explain(described, w))
    assert_close(tight(x, w), in_memory(centred, x, w))


def test_work_before_a_closed_over_value_is_outside_the_region():
    def loss(x):
        ordered = jnp.sort(x)  # which must go through disk
        return oz.fused(out_spaces="device")(lambda s: jnp.cos(ordered * s).sum())

    f = jax.value_and_grad(lambda s, x: loss(x)(s))
    x = disk(100_000)
    assert_close(oz.jit(f, budget=BUDGET)(0.5, x), in_memory(f, 0.5, x), 1e-4)


def test_a_region_that_cannot_fuse_names_the_intermediate(scratch):
    @oz.fused(out_spaces="device")
    def spread(x):
        return jnp.diff(jnp.sort(x * 2)).max()

    with pytest.raises(oz.UnsupportedError, match=r"spread.*float32\[100000\].*test_fused.py:\d+"):
        spread(disk(100_000))


def test_bad_spaces():
    with pytest.raises(oz.OutsizeError, match="'tape'"):
        oz.fused(out_spaces="tape")
    with pytest.raises(oz.OutsizeError, match="prefix"):
        oz.fused(out_spaces=("disk", "disk"))(jnp.sin)(1.0)
