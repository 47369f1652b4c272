"""A cluster gives JAX's answers, with the same bits however the tiles are shared out."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.engine import options
from outsize.runtime.dask import export, splitting
from outsize.runtime.dask.backend import DaskBackend
from outsize.runtime.dask.workers import Workers
from tests.cluster.conftest import local_client
from tests.cluster.sources import Watched
from tests.resume import programs
from tests.resume.programs import assert_close, bits, data

BUDGET = "256KiB"


def linear_algebra(x):
    blocks = x[:20_000].reshape(-1, 8, 8)
    spread = jnp.linalg.cholesky(blocks @ blocks.mT + jnp.eye(8))
    return spread, jnp.abs(jnp.linalg.qr(x, mode="r"))


def lookups(x):
    rows = (jnp.abs(x[:, 0]) * 5000).astype(int) % len(x)
    return x[rows], x.at[rows].add(x), jax.lax.dynamic_slice(x, (rows[0], 0), (9000, 8)).sum(0)


def random_keys(x):
    keys = jax.random.split(jax.random.key(0), len(x))
    return x + jax.vmap(lambda key: jax.random.normal(key, (8,)))(keys)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        programs.standardise,
        programs.carries,
        programs.sorted_rows,
        programs.while_loop,
        programs.nested_loops,
        programs.updates_in_place,
        linear_algebra,
        lookups,
        random_keys,
    ],
)
def test_answers_come_without_the_client_reading_the_file(f, client, x, tmp_path):
    watched = Watched(tmp_path / "x.npy")
    assert_close(oz.jit(f, budget=BUDGET, cluster=client)(watched.array), jax.jit(f)(data(20_001)))
    assert watched.readers() and os.getpid() not in watched.readers()


def test_both_workers_read_and_each_tile_is_read_once(client, x, tmp_path):
    watched = Watched(tmp_path / "x.npy")
    oz.jit(lambda x: x.sum(0), budget=BUDGET, cluster=client)(watched.array)
    rows = [row for _, row in watched.reads()]
    assert len(watched.readers()) == 2 and len(rows) == len(set(rows)) > 2


def test_a_pass_with_no_loop_runs_on_a_worker(client, tmp_path):
    np.save(tmp_path / "x.npy", data(100_000))
    watched, f = Watched(tmp_path / "x.npy"), oz.jit(lambda x: x * 2, budget="16MiB", cluster=client)
    assert f.explain(watched.array).passes[0].method == "whole, on one worker"
    assert_close(f(watched.array), data(100_000) * 2)
    assert os.getpid() not in watched.readers()


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [lambda x: (x * x).sum(0), lambda x: jnp.exp(-((x[:1500, :1] - x[None, :1700, 1]) ** 2)).sum(0)],
    ids=["one loop", "two loops"],
)
def test_the_bits_are_those_of_one_core_whatever_the_tasks(f, client, x, monkeypatch):
    on_cluster = oz.jit(f, budget=BUDGET, cluster=client)
    results, ranges = [], splitting.tile_ranges
    for threads in (1, 2, 5, 23):
        monkeypatch.setattr(splitting, "tile_ranges", lambda step, _, n=threads: ranges(step, n))
        results.append(bits(on_cluster(x)))

    def unaligned(step, threads):
        total = ranges(step, 1)[-1].stop
        return [range(first, min(first + 3, total)) for first in range(0, total, 3)]

    monkeypatch.setattr(splitting, "tile_ranges", unaligned)
    results.append(bits(on_cluster(x)))
    monkeypatch.setattr(options, "_cores", lambda: 1)
    assert results == [bits(oz.jit(f, budget=BUDGET)(x))] * 5


@pytest.mark.parametrize("name", ["y.npy", "y.zarr", "y.safetensors", "y.h5"])
def test_workers_write_outputs(name, client, x, tmp_path):
    oz.jit(lambda x: x[::-1] + 1, budget="4MiB", out_spaces=tmp_path / name, cluster=client)(x)
    np.testing.assert_array_equal(oz.open(tmp_path / name), data(20_001)[::-1] + 1)


def test_large_arrays_of_the_client_go_through_files_and_small_ones_are_sent_once(client, monkeypatch):
    sent, send = [], DaskBackend._send
    monkeypatch.setattr(DaskBackend, "_send", lambda self, value: sent.append(value) or send(self, value))
    table, w = data(20_001), np.arange(8, dtype=np.float32)

    def f(x, w):
        return jax.lax.fori_loop(0, 3, lambda i, v: jnp.tanh(x * w + table * v).mean(0), w + 1), x + 1

    result = oz.jit(f, budget=BUDGET, out_spaces=("host", "disk"), cluster=client)(jnp.asarray(table), w)
    assert_close(result, jax.jit(f)(table, w))
    arrays = [value.array for value in sent if hasattr(value, "array")]
    assert max(array.nbytes for array in arrays) == w.nbytes
    assert sum(array is w for array in arrays) == 1


def test_kernels_compile_once_on_each_worker(client, x):
    def compiled():
        return [
            id(kernel)
            for kernels in export._received.entries.values()
            for kernel in kernels._compiled.values()
        ]

    f = oz.jit(lambda x: jnp.sin(x).max(0), budget=BUDGET, cluster=client)
    before = client.run(compiled)
    f(x), f(x), f(x)
    assert all(
        1 <= len(set(now) - set(before[address])) <= 2 for address, now in client.run(compiled).items()
    )


def test_64_bit_values_and_positions(client, tmp_path):
    with jax.enable_x64(True):
        numbers = np.arange(100_000) + 2**40
        total = oz.jit(lambda x: x.sum(), budget=BUDGET, cluster=client)(oz.DiskArray.from_numpy(numbers))
        assert int(total) == numbers.sum()
    sparse = np.lib.format.open_memmap(tmp_path / "long.npy", "w+", np.uint8, (2**32 + 10**6,))
    sparse[2**32 + 777_777] = 9
    sparse.flush()
    last = oz.jit(lambda x: x[2**32 :].argmax(), budget=BUDGET, cluster=client)
    assert last(oz.open(tmp_path / "long.npy")) == 777_777
    (tmp_path / "long.npy").unlink()


def test_callbacks_run_on_the_client(client, x):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x.max())
        return x.min()

    assert oz.jit(f, budget=BUDGET, cluster=client)(x) == data(20_001).min()
    assert seen == [data(20_001).max()]

    over_a_file = oz.jit(lambda x: jax.pure_callback(np.negative, x, x), budget="4MiB", cluster=client)
    assert "on the client for a callback" in str(over_a_file.explain(x))
    with pytest.warns(UserWarning, match="runs on the client"):
        assert_close(over_a_file(x), -data(20_001))


@pytest.mark.slow
def test_threads_share_a_workers_budget(x):
    with local_client(n_workers=1, threads_per_worker=4, processes=False, protocol="tcp") as client:
        f = oz.jit(programs.standardise, budget="1MiB", cluster=client)
        assert f.explain(x).peak_memory <= f.explain(x).budget == 2**18
        assert_close(f(x), jax.jit(programs.standardise)(data(20_001)))
        with pytest.raises(oz.UnsupportedError, match="each of a worker's 4 threads"):
            oz.jit(lambda x: jnp.linalg.eigvals(x[:200, :1] * x[:200, 0]), budget="256KiB", cluster=client)(x)


def test_the_default_budget_follows_the_memory_limit(client, x):
    assert oz.jit(jnp.sum, cluster=client).explain(x).budget == 2**31 - 2**28


def test_tasks_follow_the_workers_and_tiles_do_not(client, monkeypatch):
    def loss(w, x):
        return jnp.logaddexp(0, x @ w).mean()

    shapes = jax.ShapeDtypeStruct((1000,), "float32"), jax.ShapeDtypeStruct((25 * 10**9, 1000), "float32")
    f, described, tiles = oz.jit(jax.grad(loss), cluster=client), Workers(client).known.popitem()[1], set()
    for count in (1, 2, 100):
        workers = {"workers": dict.fromkeys(range(count), described)}
        monkeypatch.setattr(client, "scheduler_info", lambda n_workers, workers=workers: workers)
        plan = f.explain(*shapes)
        assert plan.bytes_read == 10**14 + 4000 and 8 * count <= plan.tasks <= 17 * count
        assert f"{plan.tasks} tasks on {count} worker" in str(plan)
        tiles.add(plan.passes[0].tiles.tile)
    assert len(tiles) == 1


def test_explain_says_that_a_sequential_pass_has_one_worker(client, x):
    plan = oz.jit(lambda x: jnp.cumsum(x[:, 0]), budget=BUDGET, cluster=client).explain(x)
    assert "sequential, on one worker" in str(plan) and plan.tasks == 1


def test_a_custom_operation_runs_on_a_worker(client, x):
    class ColumnSums(oz.CustomOp):
        def output_type(self, x):
            return jax.ShapeDtypeStruct(x.shape[1:], x.dtype), jax.ShapeDtypeStruct((), np.int32)

        def memory(self, x):
            return 2**15

        def forward(self, out, x):
            out[1][()] = os.getpid()
            for first in range(0, len(x), 500):
                out[0][:] += x[first : first + 500].sum(0)

    sums, process = oz.jit(oz.make_op(ColumnSums), budget=BUDGET, cluster=client)(x)
    assert_close(sums, data(20_001).sum(0))
    assert process != os.getpid()
