import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.scaled import as_scaled, autoscale
from tests.scaled.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    INT8,
    ON_CPU,
    ROUNDING,
    check,
    error,
    meaning,
    measures,
    normal,
    operand_dtypes,
)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ROUNDING)
def test_operands_are_narrow_and_sums_are_not(dtype):
    def f(x, w):
        return jnp.abs(x + 1) @ w

    x, w = as_scaled(normal(40, 900), dtype), np.abs(normal(900, 40, size=1e20))
    assert not ON_CPU or operand_dtypes("dot_general", autoscale(f), x, w) == [(dtype, dtype)]
    assert check(f, x, w, within=ROUNDING[dtype]).dtype == dtype


LAYOUTS = [
    None,
    {},
    {"axis": 0},
    {"axis": 1},
    {"axis": 2},
    {"axis": (0, 1)},
    {"block": 4},
    {"block": 3, "axis": 0},
]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("left", LAYOUTS[1:], ids=str)
def test_every_pair_of_layouts(left):
    def held(x, layout):
        return x if layout is None else as_scaled(x, F16, **layout)

    x, y = (normal(5, 5, 5, seed=seed) * np.exp(normal(5, 5, 5, seed=9 + seed)) for seed in (1, 2))
    x, ys = held(x, left), [held(y, layout) for layout in (None, {"axis": (0, 1)}, {"block": 2, "axis": 1})]
    specs = ["bij,jkb->bik", "ijk,lkj->il"]
    check(
        lambda x, ys: [jnp.einsum(s, x * -3, y) for s, y in itertools.product(specs, ys)], x, ys, within=2e-3
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layout", [{"axis": 0}, {"block": 2}], ids=str)
@pytest.mark.parametrize("size", [8, 260], ids=["sums per block", "too many sums per block"])
def test_small_values_may_meet_large_ones(layout, size):
    sizes = np.resize(np.float32([1e-15, 1e-15, 1e15, 1e15, 0, 0]), size)
    x = as_scaled(normal(size, size) * sizes, E4M3, **layout)
    w = normal(size, size, seed=1) / np.where(sizes, sizes, 1)[:, None]
    check(lambda x, w: (x @ w, w.T @ x.T), x, w, within=0.06)
    assert not ON_CPU or all(
        dtype.itemsize < 4 for dtype in operand_dtypes("dot_general", autoscale(jnp.dot), x, w)[0]
    )


def test_scales_whose_product_is_out_of_range():
    f = jax.jit(autoscale(jnp.dot))
    for a, b in [(1e-17, 1e-17), (1e37, 1e-35), (1e-35, 1e37), (1e18, 1e18)]:
        x, y = as_scaled(normal(4, 8, size=a), F16), as_scaled(normal(8, 4, size=b), F16)
        assert error(f(x, y), meaning(x) @ meaning(y)) < 1e-3


@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"axis": 1}, {"block": 4}], ids=str)
def test_narrow_operands_are_not_measured(layout):
    f = autoscale(lambda x, w: ((x / 255)[1:] @ w.T).sum())
    args = as_scaled(normal(6, 8), INT8, **layout), as_scaled(normal(5, 8), E4M3, **layout)
    assert not measures(f, *args)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"axis": 1}], ids=str)
def test_a_linear_models_gradient_measures_nothing_long(layout):
    gradient = jax.grad(lambda w, x: jax.nn.softplus(x @ w).mean())
    w, x = np.float32([1, -2, 0.5, 0, 1.5, -1, 3, 0.25]), as_scaled(normal(2000, 8), E4M3, **layout)
    check(gradient, w, x, within=ROUNDING[E4M3])
    assert not ON_CPU or all(
        E4M3 in pair for pair in operand_dtypes("dot_general", autoscale(gradient), w, x)
    )
    assert all(2000 not in point.shape for point in autoscale(gradient).report(w, x))


def convolve(x, kernel):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (1, 2), "SAME", dimension_numbers=numbers, feature_group_count=2
    )


IMAGES, KERNEL = normal(4, 5, 5, 4, size=1e-12), normal(3, 3, 2, 4, size=1e20)


@pytest.mark.parametrize(
    ("image_dtype", "kernel_dtype", "common"),
    [(E4M3, None, E4M3), (INT8, INT8, INT8), (E4M3, F16, F16), (E5M2, INT8, BF16)],
)
def test_convolutions_take_narrow_operands(image_dtype, kernel_dtype, common):
    kernel = KERNEL if kernel_dtype is None else as_scaled(KERNEL, kernel_dtype, axis=(0, 1, 2))
    args = as_scaled(IMAGES, image_dtype), kernel
    assert not ON_CPU or operand_dtypes("conv_general_dilated", autoscale(convolve), *args) == [
        (common, common)
    ]
    check(convolve, *args, within=max(ROUNDING[image_dtype], 0.02))


@pytest.mark.parametrize("axis", [(1, 2, 3), (0, 1, 2)], ids=["per image", "per channel"])
def test_convolution_gradients(axis):
    gradient = jax.grad(lambda x, kernel: jnp.square(convolve(x, kernel)).sum(), (0, 1))
    images = IMAGES * np.float32([1, 3, 9, 27])[:, None, None, None] * np.float32([8, 4, 2, 1])
    check(gradient, as_scaled(images, F16, axis=axis), KERNEL, within=3e-3)


def test_a_product_in_blocks_keeps_the_sharding_that_was_asked_for():
    x, w = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float32)
    rows = jax.sharding.PartitionSpec("rows", None)
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        product = autoscale(lambda x, w: jnp.dot(x, w, out_sharding=rows))
        got = jax.jit(lambda x, w: product(as_scaled(x, jnp.float16, block=4), w).to_array())(x, w)
    assert got.sharding.spec == rows
    np.testing.assert_allclose(got, x @ w, rtol=2e-3)
