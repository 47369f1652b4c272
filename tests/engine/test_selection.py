"""Medians, quantiles and other few elements of a sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import check, normal, on_disk, slow


def awkward(*shape, dtype=np.float32, nans=True, seed=0):
    """Many ties, and for floats both zeros, both infinities and NaNs of both signs."""
    rng = np.random.default_rng(seed)
    if not jnp.issubdtype(dtype, jnp.floating):
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        return rng.choice(np.array([*ends, *rng.integers(*ends, 300, dtype)], dtype), shape)
    x = np.where(rng.random(shape) < 0.5, normal(*shape, seed=seed).round(), normal(*shape, seed=seed + 1))
    special = rng.choice([np.inf, -np.inf, *[np.nan, -np.nan] * nans], shape)
    return np.where(rng.random(shape) < 0.02, special, x).astype(dtype)


def check_bits(f, *args, budget):
    """Compare with `jax.jit` bit for bit, so that the signs of zeros count, and return the plan."""
    jitted, files = oz.jit(f, budget=budget), on_disk(args)
    with jax.default_device("cpu"):
        want = jax.jit(f)(*args)
    for a, b in zip(jax.tree.leaves(jitted(*files)), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(*(np.asarray(x).reshape(-1).view(f"u{b.itemsize}") for x in (a, b)))
    return jitted.explain(*files)


def methods(plan):
    return {step.method for step in plan.passes}


def reads(f, *shapes, budget="256MiB"):
    """Return the bytes that a plan reads and writes, in units of its first operand."""
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    plan, unit = oz.jit(f, budget=budget).explain(*types), 4 * np.prod(shapes[0])
    return round(plan.bytes_read / unit, 1), round(plan.bytes_written / unit, 1)


def test_a_percentile_reads_its_operand_and_copies_nothing():
    x = normal(60_001)
    plan = check(lambda x: jnp.percentile(x, jnp.array([0, 31.7, 100])), x, budget="512KiB", tolerance=1e-6)
    assert plan.bytes_written < 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "shape", "most"),
    [
        (jnp.median, (10**9,), 2),
        (jnp.nanmedian, (1000, 1000, 1000), 2),
        (lambda x: jnp.nanquantile(x, 0.3, axis=0), (10**7, 64), 3),
        (lambda x: jnp.median(x, axis=0), (3650, 360, 720), 1),
        (lambda x: jnp.sort(x)[12_345_678], (10**9,), 2),
    ],
)
def test_order_statistics_take_a_few_reads(f, shape, most):
    read, written = reads(f, shape)
    assert read <= most + 1 and written == 0  # a stable sort takes one more, to find which zero it has


@pytest.mark.parametrize(
    "dtype", [np.float32, *map(slow, [jnp.bfloat16, np.float16, np.float64, np.int8, np.uint32, np.int64])]
)
def test_elements_of_a_stable_sort_are_the_very_same(dtype):
    ranks = np.array([0, 700, 24_999, 25_000, 25_000, 49_700, 50_002, -1, 10**6])

    def f(x, ranks):
        return [column.at[ranks].get(mode="fill") for column in lax.sort_key_val(x, jnp.arange(len(x)))]

    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        budget = "16MiB" if np.dtype(dtype).itemsize == 8 else "1MiB"
        x = awkward(50_003 * (4 if budget == "16MiB" else 1), dtype=dtype)
        plan = check_bits(f, x, ranks.astype(np.int32), budget=budget)
    assert plan.bytes_written < 1000 and len(plan.passes) > 1


SHORT, TALL = (300, 40, 30), (40_001, 3)
QUANTILES = {
    "short lanes": (lambda x: jnp.quantile(x, jnp.array([0.1, 0.5]), axis=1, keepdims=True), SHORT),
    "strided lanes": (lambda x: jnp.median(x, axis=0), SHORT),
    "two axes": (lambda x: jnp.nanmedian(x, axis=(0, 2)), SHORT),
    "long lanes": (lambda x: jnp.median(x, axis=0), TALL),
    "ignoring NaNs": (lambda x: jnp.nanquantile(x, jnp.array([0.2, 1.0]), axis=0), TALL),
    "mapped": (jax.vmap(lambda x: jnp.nanmedian(x), 1), TALL),
    "many ranks": (lambda x: jnp.nanquantile(x, jnp.linspace(0, 1, 11), method="lower"), (150_001,)),
    "deviation": (lambda x: jnp.nanmedian(jnp.abs(3 * x - jnp.nanmedian(x))), TALL),
    "descending": (lambda x: jnp.sort(x, axis=0, descending=True)[20_000:20_004:2], TALL),
    "moving": (lambda x: lax.dynamic_slice_in_dim(jnp.argsort(x, axis=0), (x[0] > 0).sum() + 9000, 2), TALL),
    "carried": (lambda x: x[:, 1][jnp.argsort(x[:, 0])][15_000], TALL),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTILES)
def test_selection_along_any_axis(name):
    f, shape = QUANTILES[name]
    x = awkward(*shape, nans=False)
    x.reshape(-1)[1 : x.size // 9 : 3 * 7] = np.nan  # some lanes have none
    assert "sort rows" not in methods(check(f, x, budget="1MiB", tolerance=1e-6))


GRADIENTS = {
    "median": (jnp.median, (60_000,)),
    "long lanes": (lambda x: (jnp.nanquantile(x, jnp.array([0.1, 0.7]), axis=0) ** 2).sum(), TALL),
    "short lanes": (lambda x: (jnp.median(x, axis=1) ** 2).sum(), SHORT),
    "slices": (lambda x: jnp.sin(jnp.sort(x, descending=True)[30_000:30_005:2]).sum(), (60_000,)),
    "dynamic slice": (lambda x: jnp.sort(x)[20_000 + (x[0] > 0)], (60_000,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_goes_to_the_element_that_a_stable_sort_picks(name):
    f, shape = GRADIENTS[name]

    x = normal(*shape).round(1) if "slice" in name else normal(*shape)
    assert {"sort rows", "put rows"}.isdisjoint(methods(check(jax.grad(f), x, budget="1MiB")))


@pytest.mark.slow
def test_a_sort_stays_if_a_rank_depends_on_it_or_all_of_it_is_used():
    def f(x):
        first, second = jnp.sort(x), jnp.sort(-x)
        return first[9000 + (first[20_000] > 0)], second, second[17_000]

    check_bits(f, awkward(50_003), budget="512KiB")


ENDS = {
    "first few": lambda x: (jnp.sort(x)[:7], jnp.argsort(x)[2:9:3]),
    "last few": lambda x: (jnp.argsort(x, descending=True)[:7], jnp.sort(x)[-3:]),
    "first many": lambda x: [column[:9001] for column in lax.sort_key_val(x, jnp.flip(x))],
    "last many": lambda x: (jnp.argsort(x)[-9001:], jnp.sort(x, descending=True)[5:9000:2]),
    "top k": lambda x: lax.top_k(x, 9001),
    "top k of lanes": lambda x: lax.top_k(x[:50_000].reshape(-1, 2), 6000, axis=0),
    "partition": lambda x: jnp.partition(x, 20_000),
    "argpartition": lambda x: jnp.argpartition(x, 20_000),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("name", ENDS)
def test_one_end_of_a_sort(name, dtype):
    plan = check_bits(ENDS[name], awkward(50_003, dtype=dtype), budget="512KiB")
    assert ("keep end" in methods(plan)) == ("many" in name or "top" in name)


@pytest.mark.slow
def test_a_large_top_k_writes_only_what_it_keeps():
    assert reads(lambda x: lax.top_k(x, 10**7), (10**9,)) <= (3.1, 0.1)


@pytest.mark.slow
def test_a_draw_without_replacement_shuffles_nothing():
    def draw(x):
        return jax.random.choice(jax.random.key(3), x, (20,), replace=False)

    assert check_bits(draw, normal(200_000), budget="2MiB").bytes_written < 1000
