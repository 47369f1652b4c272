"""Gathers and scatters whose indices are local, few, sorted, or scattered."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import ndimage

import outsize as oz
from outsize.external.pages import PageCache, Table
from outsize.storage import MemorySource
from tests.engine.helpers import assert_same, check, normal, on_disk, slow


def integers(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(np.int32)


def names(plan):
    return [node.name for node in plan.graph.nodes]


def moved(f, *args, budget):
    """Check a call's results, and return the bytes that it moved for each of its first operand's."""
    profile = oz.jit(f, budget=budget).profile(*args)
    assert_same(profile.result, jax.jit(f)(*map(np.asarray, args)))
    return (profile.bytes_read + profile.bytes_written) / args[0].nbytes


def warp(image, angle, order=1, mode="constant"):
    y, x = jnp.indices(image.shape, jnp.float32)
    places = [jnp.cos(angle) * y - jnp.sin(angle) * x + 7.3, jnp.sin(angle) * y + jnp.cos(angle) * x]
    return ndimage.map_coordinates(image, places, order, mode)


def forward_fill(x):
    last = lax.cummax(jnp.where(jnp.isnan(x), 0, jnp.arange(len(x))[:, None]), axis=0)
    return jnp.take_along_axis(x, last, 0)


@pytest.mark.parametrize("mode", ["constant", slow("mirror"), slow("wrap")])
def test_a_warp_is_one_pass(mode):
    image = on_disk(normal(1201, 333))
    assert moved(lambda x: warp(x, 0.05, mode=mode), image, budget="2MiB") < 2.6


@pytest.mark.slow
def test_the_gradient_of_a_warp_by_its_angle_writes_nothing():
    image = np.sin(np.add.outer(np.arange(900) / 20, np.arange(400) / 30)).astype(np.float32)
    loss = jax.value_and_grad(lambda angle, x: ((warp(x, angle) - x) ** 2).mean())
    assert check(loss, np.float32(0.1), image, budget="2MiB", tolerance=1e-3).bytes_written == 0


def test_forward_fill_reaches_across_long_gaps():
    x = np.where(normal(60_001, 5, seed=1) > 0, np.nan, normal(60_001, 5))
    x[9_000:50_000, 2] = np.nan
    assert moved(forward_fill, on_disk(x), budget="1MiB") < 3.5


def jittered(x, jitter):
    return jnp.arange(len(x)) + jitter


LOCAL = {
    "rows": lambda x, d: x[jittered(x, d)],
    "part of each row": lambda x, d: x[jittered(x, d)][:, 1:3].sum(1),
    "filled": lambda x, d: x.at[jittered(x, d)].get(mode="fill", fill_value=3),
    "slices": lambda x, d: jax.vmap(lambda i: lax.dynamic_slice(x, (i, 1), (3, 2)))(jittered(x, d)),
    "repeated": lambda x, d: x[jnp.arange(2 * len(x)) // 2],
    "chained": lambda x, d: x[jittered(x, d[jittered(x, d)])],
    "two tables": lambda x, d: x[jittered(x, d), 0] + (2 * x)[jittered(x, -d), 3],
    "in a loop": lambda x, d: lax.fori_loop(0, 2, lambda k, y: y[jittered(x, d) - k], x),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", LOCAL)
def test_local_indices_are_looked_up(name, dtype):
    x, jitter = (9 * normal(40_003, 4)).astype(jnp.dtype(dtype)), integers(-90, 90, 40_003)
    plan = check(LOCAL[name], x, jitter, budget="768KiB", tolerance=1e-2 * (dtype == "bfloat16"))
    assert any("lookup" in (node.name for node in step.computed) for step in plan.all_steps())


@pytest.mark.slow
@pytest.mark.parametrize("can_start_again", [True, False])
def test_indices_that_turn_out_to_be_scattered(can_start_again, tmp_path):
    x, jitter = normal(2**19), integers(-(2**19), 2**19, 2**19)

    def f(x, d):
        return x[jittered(x, d)[: len(x) if can_start_again else 2**15] % len(x)]

    if can_start_again:
        assert moved(f, *on_disk((x, jitter)), budget="512KiB") < 26
    else:
        assert_same(oz.jit(f, budget="512KiB", resume=tmp_path)(*on_disk((x, jitter))), jax.jit(f)(x, jitter))


@pytest.mark.parametrize("rows", [5000, 4096])
def test_a_cache_gives_the_right_rows_however_few_it_holds(rows):
    table = normal(rows, 3)
    cache = PageCache(Table(MemorySource(table, "table"), [rows], [1], table.dtype))
    for seed, (low, high) in enumerate([(0, 99), (50, 400), (0, rows), (rows - 9, rows), (0, 99)]):
        requests = [integers(low, high, 300, seed=seed), integers(low, high, 7)]
        for numbers, found in zip(requests, cache.take(requests, 8192)):
            np.testing.assert_array_equal(found, table[numbers])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "nearest", "mirror"])
def test_the_corners_of_scattered_points_share_a_shuffle(mode):
    image, y, x = normal(500, 401), 250 + 150 * normal(3001, 67, seed=1), 200 + 150 * normal(3001, 67, seed=2)
    y[5, :3] = np.nan, np.inf, -1e30
    plan = check(lambda v, *at: ndimage.map_coordinates(v, at, 1, mode), image, y, x, budget="2MiB")
    assert names(plan).count("partition_points") == 1
    assert plan.bytes_read + plan.bytes_written < 12 * 4 * image.nbytes


@pytest.mark.parametrize("chunks", [(40, 8, 8), slow((7, 16, 16))])
def test_stations_read_only_their_chunks(chunks, tmp_path):
    i, j = np.array([5, 100, 6, 100, -1, 400]), np.array([7, 30, 3, 30, 140, 2])
    with h5py.File(tmp_path / "field.h5", "w") as file:
        file.create_dataset("t", data=normal(40, 160, 160), chunks=chunks, compression="lzf")
    field = oz.open(tmp_path / "field.h5", "t")
    assert moved(lambda x: x[:, i, j], field, budget="4MiB") < 0.05
    patches = jax.vmap(lambda x, a, b: lax.dynamic_slice(x, (3, a, b), (30, 5, 5)), (None, 0, 0))
    assert moved(patches, field, i, j, budget="4MiB") < 0.2


@pytest.mark.sampled(1)
@pytest.mark.parametrize("order", "CF")
def test_a_few_columns_read_little(order, tmp_path):
    np.save(tmp_path / "x.npy", np.asarray(normal(60, 40_000), order=order))
    chosen = np.array([39_999, 5, 20_000, 6, 50_000])

    def take(x, genes):
        return jnp.take(x, genes, 1)

    assert moved(take, oz.open(tmp_path / "x.npy"), chosen, budget="2MiB") < 0.05


@pytest.mark.sampled(1)
@pytest.mark.parametrize("prepare", [lambda w: w, jnp.tanh])
def test_only_the_chosen_experts_are_read(prepare):
    def layer(w, chosen):
        return jnp.einsum("d,kdh->h", jnp.arange(100.0), prepare(w)[chosen])

    assert moved(layer, on_disk(normal(16, 100, 300)), np.array([11, 3]), budget="512KiB") < 0.14


@pytest.mark.slow
def test_long_rows_are_not_shuffled():
    def anomalies(x, day):
        return x - (jax.ops.segment_sum(x, day, 50) / 8)[day]

    assert moved(anomalies, on_disk(normal(400, 5000)), np.arange(400) % 53, budget="1MiB") < 5


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["set", "add"])
def test_sorted_updates_are_not_partitioned(method):
    def update(values, rows, columns):
        return getattr(jnp.full((5000, 20), 2.0).at[rows, columns], method)(values, mode="drop")

    rows, columns = np.sort(integers(0, 5100, 10**5)), integers(-3, 23, 10**5)
    assert moved(update, *on_disk((normal(10**5), rows, columns)), budget="512KiB") < 10
