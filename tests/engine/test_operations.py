"""Cases that random programs rarely meet: special values, dtypes, ties and options."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import assert_same, check, normal, on_disk, slow


def awkward(*shape):
    """Floats full of ties, zeros of both signs, infinities and NaNs."""
    x = np.round(normal(*shape) * 2)
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, -0.0], np.float32)
    x.ravel()[::7] = np.resize(special, x.ravel()[::7].shape)
    return x


def bits(x):
    return lax.bitcast_convert_type(x, np.uint32)


@pytest.mark.slow
def test_gradient_of_a_max_over_a_computed_array(optimised):
    def gradient(x, a, b):
        return jax.grad(lambda x: jnp.sum(jnp.max(x * a + b, axis=0)))(x)

    x, a, b = normal(700, 300), normal(300, seed=1), normal(300, seed=2)
    got = np.asarray(oz.jit(gradient, budget="64KiB")(on_disk(x), a, b))
    want = np.zeros_like(x)
    want[(x.astype(float) * a + b).argmax(0), np.arange(300)] = a
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "is_top",
    [
        lambda y: y - y.max(0) == 0,
        lambda y: jnp.abs(y.max(0) - y) <= 0,
        lambda y: (jnp.sign(y - y.max(0)) + 1).astype(int),
    ],
)
def test_a_computed_maximum_is_found_by_its_difference(optimised, is_top):
    assert_finds_the_maximum(is_top)


def test_a_computed_maximum_is_found_by_its_ratio(exact_division):
    assert_finds_the_maximum(lambda y: y / y.max(0) == 1)


def assert_finds_the_maximum(is_top):
    x, a, b = normal(400, 300), normal(300, seed=1), np.abs(normal(300, seed=2)) + 1
    got = oz.jit(lambda x: is_top(x * a + b), budget="256KiB")(on_disk(x))
    y = x.astype(float) * a + b
    np.testing.assert_array_equal(got, y == y.max(0))


def test_tiles_of_one_row(one_row_tiles):
    def f(x):
        return jnp.cumsum(jnp.diff(x, axis=0), 0)[::-1], lax.scan(lambda c, row: (c / 2 + row, c), x[0], x)

    plan = check(f, normal(230, 31), budget=16384)
    assert any(re.search(r"tiles of 1 in 2(29|30)", step.method) for step in plan.passes)


@pytest.mark.parametrize("reduce", [jnp.argmax, jnp.argmin, jnp.nanargmax, jnp.nanmin])
def test_extremes_with_nans_and_ties(reduce):
    x = np.round(normal(3001, 6))
    x[[5, 2000], 0], x[2999, 1], x[:, 2], x[:, 3] = np.nan, np.nan, np.nan, -np.inf
    check(lambda x: reduce(x, 0), x, budget=8192)


def test_a_maximum_keeps_a_nan():
    x = normal(40_000, 2)
    x[31_234, 0] = np.nan
    got = oz.jit(lambda x: (x.max(0), x.min()), budget="128KiB")(on_disk(x))
    assert_same(got, (x.max(0), x.min()))


@pytest.mark.slow
def test_periodic_steps_and_a_diagonal():
    def f(u):
        u = lax.fori_loop(0, 3, lambda _, u: sum(jnp.roll(u, s, a) for s in (1, -2) for a in (0, 1)) / 4, u)
        return u, jnp.diagonal(u, 3)

    check(f, normal(201, 150), budget=65536)


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_kernels_follow_the_setting_of_the_generator(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        check(lambda x: x * jax.random.uniform(jax.random.key(0)), normal(9000), budget=16384)


def test_an_approximate_top_k_is_exact():
    check(lambda x: (lax.approx_max_k(x, 5, 0), lax.approx_min_k(x.T, 3)), normal(5000, 2), budget=16384)


def test_long_sums_lose_nothing():
    x = normal(2_000_000) / 2 + np.float32(287)
    total, variance, running = oz.jit(lambda x: (x.sum(), x.var(), x.cumsum()[-1]), budget="256KiB")(
        on_disk(x)
    )
    np.testing.assert_allclose([total, running], x.sum(dtype=float), rtol=3e-7)
    np.testing.assert_allclose(variance, x.var(dtype=float), rtol=1e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("axes", [None, 0, 1, (0, 2)])
def test_variance_in_one_pass(axes):
    x = normal(401, 30, 3) + np.float32(100)
    x[7, 3, 1] = np.inf if axes else 100
    check(
        lambda x: (x.var(axes, ddof=1), x.mean(axes), jax.grad(lambda x: x.std(axes).sum())(x)),
        x,
        budget=16384,
        tolerance=1e-3,
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_sums_accumulate_in_float32(dtype):
    def f(x):
        return lax.reduce_sum(x, [0]), x.T @ x, jax.ops.segment_sum(x, jnp.zeros(len(x), int), 1)

    for total in oz.jit(f, budget=16384)(on_disk(np.ones((8192, 2), dtype))):
        assert total.dtype == dtype
        assert (np.asarray(total) == 8192).all()


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_fp8_value_decodes_exactly(dtype):
    x = np.tile(np.arange(256, dtype=np.uint8), 40).view(dtype)
    got = oz.jit(lambda x: x.astype(np.float32), budget=8192)(on_disk(x))
    np.testing.assert_array_equal(np.asarray(got), x.astype(np.float32))


def test_an_initial_value_is_applied_once():
    def f(x):
        return lax.reduce(x, 5.0, lambda a, b: b + a, [0]), jnp.full(3, 5.0).at[jnp.zeros(len(x), int)].add(
            x[:, 0]
        )

    x = np.ones((5000, 2), np.float32)
    assert_same(oz.jit(f, budget=8192)(on_disk(x)), (np.float32([5005, 5005]), np.float32([5005, 5, 5])))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: bits(jnp.sort(x)),
        lambda x: jnp.argsort(x, descending=True),
        lambda x: jnp.lexsort([jnp.arange(len(x)) % 3, x]),
        lambda x: jnp.argsort(jnp.nan_to_num(x, posinf=9, neginf=-9).astype(np.int8)),
        lambda x: jnp.argsort(x.astype(jnp.bfloat16)),
        lambda x: jnp.argsort(x > 0),
        lambda x: jnp.argsort(lax.complex(jnp.nan_to_num(x), jnp.nan_to_num(x[::-1]))),
        pytest.param(lambda x: lax.top_k(x, 5)[1], marks=pytest.mark.cpu_only("a GPU ranks NaNs at will")),
        lambda x: lax.top_k(x, 5000)[1],
        lambda x: jnp.nanquantile(jnp.clip(x, -9, 9), jnp.array([0.1, 0.5])),
        lambda x: jnp.searchsorted(jnp.sort(x), x[:9], "right"),
        lambda x: jnp.unique(jnp.nan_to_num(x), size=9, return_counts=True),
    ],
)
def test_sorting_and_selection_keep_ties_in_order(f):
    check(f, awkward(12_011), budget=32768, tolerance=0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("f", [jnp.argsort, lambda x: lax.top_k(x, 5000)[1]], ids=["sort", "top_k"])
def test_subnormal_keys_have_the_order_that_jax_gives_them(f, dtype):
    keys = (normal(12_011) * float(jnp.finfo(dtype).tiny)).astype(dtype)
    check(f, keys, budget=32768, tolerance=0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", ["clip", "drop"])
@pytest.mark.parametrize("how", ["set", "add", "subtract", "multiply", "min", "max"])
def test_large_by_large_scatter_and_gather(how, mode):
    def f(table, rows, values):
        return getattr(table.at[rows], how)(values, mode=mode), table.at[rows].get(mode=mode, fill_value=-1)

    rows = np.random.default_rng(0).integers(-3100, 3100, 4001).astype(np.int32)
    plan = check(f, normal(3001, 3), rows, normal(4001, 3, seed=1), budget=32768)
    assert {"put rows", "take rows"} <= {step.method for step in plan.passes}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_random_bits(dtype):
    with jax.enable_x64(dtype is np.uint64):
        draw = functools.partial(jax.random.bits, shape=(3, 2001, 5), dtype=dtype)
        assert_same(oz.jit(draw, budget=8192)(jax.random.key(3)), draw(jax.random.key(3)))


@pytest.mark.slow
def test_random_keys_can_be_results_and_arguments():
    keys = oz.jit(lambda key: jax.random.split(key, 5000), budget=16384)(jax.random.key(0))
    got = oz.jit(jax.vmap(jax.random.normal), budget=16384)(keys)
    assert_same(got, jax.vmap(jax.random.normal)(jax.random.split(jax.random.key(0), 5000)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3001, 5), (2, 1500, 4)])
def test_tall_qr_has_lapacks_signs(shape):
    check(jnp.linalg.qr, normal(*shape), budget=32768)


def test_tall_qr_of_a_deficient_matrix_is_orthogonal():
    x = normal(3001, 4)
    x[:, 2] = 0
    q, r = map(np.asarray, oz.jit(jnp.linalg.qr, budget=32768)(on_disk(x)))
    np.testing.assert_allclose(q.T @ q, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(q @ r, x, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3001, 5), (5, 3001)])
def test_thin_svd(shape):
    def f(x):
        u, s, vt = jnp.linalg.svd(x, full_matrices=False)
        return s, (u * s) @ vt, jnp.linalg.svdvals(x)

    check(f, normal(*shape), budget=32768)


def test_solve_with_many_right_hand_sides():
    check(jnp.linalg.solve, normal(6, 6) + 5 * np.eye(6, dtype=np.float32), normal(6, 4001), budget=32768)


@pytest.mark.slow
def test_grouped_convolution_and_its_gradient():
    def loss(x, k):
        y = lax.conv_general_dilated(x, k, (2, 1), "SAME", feature_group_count=2)
        return jnp.sum(jnp.sin(y))

    check(jax.grad(loss, (0, 1)), normal(2, 4, 301, 9), normal(6, 2, 3, 3) / 3, budget=65536)


def test_empty_and_scalar_arrays():
    def f(empty, scalar, x):
        return (
            empty.sum(0),
            empty * 2,
            jnp.concatenate([empty, x]) * scalar,
            x[:0],
            x[:, :0] @ empty[:, :2],
            scalar,
        )

    check(f, np.zeros((0, 3), np.float32), np.float32(2), normal(2000, 3), budget=8192)


@pytest.mark.slow
def test_many_medium_arrays_that_together_do_not_fit():
    def loss(weights, x):
        for w in weights:
            x = x + jnp.tanh(x @ w)
        return jnp.sum(x**2)

    weights = [normal(48, 48, seed=i) / 20 for i in range(40)]
    plan = check(jax.grad(loss), weights, normal(4, 48), budget="192KiB")
    assert plan.bytes_read <= 2.05 * 40 * 48 * 48 * 4


def test_the_same_plan_gives_the_same_bits():
    f, x = oz.jit(lambda x: jnp.sin(x).sum(0), budget=16384), on_disk(normal(20_000, 3))
    assert len({np.asarray(f(x)).tobytes() for _ in range(5)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "shape", "is_halved"),
    [
        (lambda x: x.T @ x, (45_007, 130), True),
        (lambda x: jnp.einsum("ik,jk", x, x), (257, 45_007), True),
        (lambda x: jnp.cov(x[3:, 1:].T), (45_007, 200), True),
        (lambda x: x[1:].T @ x[:-1], (45_007, 130), False),
        (lambda x: x.T @ x.T, (1500, 1500), False),
    ],
)
def test_a_symmetric_product_computes_half(f, shape, is_halved):
    plan = check(f, normal(*shape), budget="20MiB")
    on_cpu = jax.default_backend() == "cpu"
    assert any(node.name == "upper_bands" for node in plan.graph.nodes) == (is_halved and on_cpu)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[100, 0, 57, 143], [10, 20, 30, 40]], ids=["all rows", "some rows"])
def test_a_ragged_product_and_its_gradient(sizes):
    def loss(x, w):
        y = lax.ragged_dot(x, w, jnp.array(sizes))
        return jnp.sin(y).sum(), y

    check(
        jax.value_and_grad(loss, (0, 1), has_aux=True), normal(300, 40), normal(4, 40, 90) / 9, budget=65536
    )


@pytest.mark.slow
def test_a_batch_of_ragged_products():
    sizes = np.array([[100, 0, 57, 143], [10, 20, 30, 40]], np.int32)
    f = jax.vmap(lax.ragged_dot)
    check(lambda x, w: f(x, w, sizes), normal(2, 300, 40), normal(2, 4, 40, 50), budget=65536)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda v: v.at[:].add(jnp.sin(v)),
        lambda v: v.at[5:].multiply(jnp.sin(v[5:])),
        lambda v: jax.vmap(lambda row: row.at[:].set(row[::-1]))(v.reshape(2, -1)),
        jax.scipy.signal.detrend,
    ],
)
def test_the_gradient_of_an_update_that_spans_an_axis(f):
    check(jax.grad(lambda v: (f(v) ** 2).sum()), normal(40_000), budget=65536)


@pytest.mark.parametrize(
    "draw",
    [
        slow(lambda key, rates: jax.random.poisson(key, rates)),
        lambda key, rates: jax.random.gamma(key, rates + 0.5),
        slow(
            lambda key, rates: jax.vmap(jax.random.loggamma)(
                jax.random.split(key, 2), jnp.stack([rates + 1] * 2)
            )
        ),
        slow(lambda key, rates: jnp.pad(jax.random.poisson(key, rates.T)[3:], 9)),
        slow(
            lambda key, rates: jax.vmap(jax.random.poisson)(
                jax.random.split(key, 3), rates.reshape(3, -1, 20)
            )
        ),
    ],
    ids=["poisson", "gamma", "batch of gammas", "part", "batch"],
)
def test_numbers_drawn_by_rejection_are_those_of_jax(draw, optimised):
    rates = np.abs(normal(900, 20)) * 12
    check(lambda rates: draw(jax.random.key(5), rates), rates, budget=2**17)


def test_a_convolution_with_a_kernel_for_each_place():
    def convolve(images, kernels):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated_local(images, kernels, (2, 2), "VALID", (2, 2), None, None, layout)

    check(convolve, normal(400, 8, 8, 4), normal(4, 4, 16, 4, seed=1), budget="128KiB")


def test_a_few_singular_vectors_of_each_matrix_in_a_batch():
    def leading(a):
        return abs(jnp.linalg.svd(a, full_matrices=False)[0][..., :2])

    check(leading, normal(300, 40, 6) * 2.0 ** np.arange(6, dtype="f4"), budget="128KiB")
