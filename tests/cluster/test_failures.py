"""Deaths, interrupts and workers that are not like the client."""

import functools
import os
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm.auto

import outsize as oz
from outsize.engine import settings
from outsize.runtime.checkpoint import checkpointer
from outsize.runtime.dask import backend
from outsize.storage import Scratch
from tests.cluster import sources
from tests.cluster.conftest import local_client
from tests.cluster.sources import Watched
from tests.resume.programs import assert_close, bits, data, standardise

BUDGET = "256KiB"


def assert_no_tasks_remain(client):
    for _ in range(600):
        if not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            return
        time.sleep(0.05)
    pytest.fail("The scheduler still has tasks.")


@pytest.mark.slow
def test_a_worker_killed_in_a_reduction(own_client, x, tmp_path):
    watched = Watched(tmp_path / "x.npy", sources.die_once)
    f = oz.jit(lambda x, w: jnp.tanh(x * w).sum(0), budget=BUDGET, cluster=own_client)
    survived = f(watched.array, jnp.arange(8.0))
    assert (tmp_path / "x.log.done").exists()
    assert bits(survived) == bits(f(Watched(tmp_path / "x.npy").array, jnp.arange(8.0)))
    assert_close(survived, np.tanh(data(20_001) * np.arange(8, dtype=np.float32)).sum(0))
    assert_no_tasks_remain(own_client)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["y.npy", "y.zarr"])
def test_a_worker_killed_while_writing(name, own_client, tmp_path):
    np.save(tmp_path / "x.npy", data(300_000))
    watched = Watched(tmp_path / "x.npy", sources.die_once)
    oz.jit(lambda x: x * 2, budget="4MiB", out_spaces=tmp_path / name, cluster=own_client)(watched.array)
    assert sorted(os.listdir(tmp_path)) == ["x.log", "x.log.done", "x.npy", name]
    np.testing.assert_array_equal(oz.open(tmp_path / name), data(300_000) * 2)


@pytest.mark.slow
def test_ctrl_c_stops_the_tasks_and_leaves_nothing(client, tmp_path):
    np.save(tmp_path / "x.npy", data(400_000))
    watched = Watched(tmp_path / "x.npy", functools.partial(sources.press_ctrl_c, os.getpid()))
    f = oz.jit(lambda x: x * 2, budget=BUDGET, out_spaces=tmp_path / "y.npy", cluster=client)
    with pytest.raises(KeyboardInterrupt):
        f(watched.array)
    reads = watched.reads()
    assert sorted(os.listdir(tmp_path)) == ["x.log", "x.log.done", "x.npy"]
    assert_no_tasks_remain(client)
    time.sleep(0.3)
    assert watched.reads() == reads and len(reads) < f.explain(watched.array).passes[0].counts[0]


def test_an_error_on_a_worker_reaches_the_caller(client, x, tmp_path):
    f = oz.jit(lambda x: x * 2, budget=BUDGET, out_spaces=tmp_path / "y.npy", cluster=client)
    with pytest.raises(oz.StorageError, match="The disk failed"):
        f(Watched(tmp_path / "x.npy", sources.fail_late).array)
    assert sorted(os.listdir(tmp_path)) == ["x.log", "x.npy"]
    assert_no_tasks_remain(client)


def test_the_bar_moves_while_tasks_run(client, x, tmp_path, monkeypatch):
    shares = []

    class Bar(tqdm.auto.tqdm):
        def update(self, n):
            super().update(n)
            shares.append(self.n / self.total)

    monkeypatch.setattr(tqdm.auto, "tqdm", Bar)
    monkeypatch.setattr(backend, "_POLL", 0.02)
    f = oz.jit(lambda x: x.sum(0), budget="64KiB", progress=True, cluster=client)
    f(Watched(tmp_path / "x.npy", sources.dawdle).array)
    assert shares == sorted(shares) and len(set(shares)) > 3 and shares[-1] > 0.99


@pytest.fixture
def elsewhere(tmp_path):
    """A folder whose path means another place to other processes."""
    (tmp_path / "private").mkdir()
    descriptor = os.open(tmp_path / "private", os.O_RDONLY)
    yield f"/dev/fd/{descriptor}"
    os.close(descriptor)


def test_scratch_that_workers_cannot_see(client, x, tmp_path, elsewhere, monkeypatch):
    hidden = settings.Settings(None, Scratch(elsewhere, allow_tmpfs=True))
    monkeypatch.setattr(settings._scopes[0], "settings", hidden)
    watched = Watched(tmp_path / "x.npy")
    with pytest.raises(oz.StorageError, match=r"worker at tcp://127.* cannot see /dev/fd.* scratch_dir"):
        oz.jit(standardise, budget=BUDGET, cluster=client)(watched.array)
    assert not watched.reads()
    assert_close(oz.jit(lambda x: x.max(0), budget=BUDGET, cluster=client)(x), data(20_001).max(0))


@pytest.mark.parametrize("hidden", ["x.npy", "y.npy"])
def test_a_file_that_one_worker_cannot_see(hidden, client, x, tmp_path):
    def hide(name):
        def stat(path, **options):
            return original(f"{path}.absent" if name and str(path).endswith(name) else path, **options)

        original = getattr(os.stat, "original", os.stat)
        stat.original = original
        os.stat = stat if name else original

    watched, blind = Watched(tmp_path / "x.npy"), max(client.nthreads())
    client.run(hide, hidden, workers=[blind])
    try:
        with pytest.raises(oz.StorageError, match=re.escape(f"{blind} cannot see {tmp_path / hidden}")):
            oz.jit(jnp.sin, budget=BUDGET, out_spaces=tmp_path / "y.npy", cluster=client)(watched.array)
    finally:
        client.run(hide, None)
    assert not watched.reads() and sorted(os.listdir(tmp_path)) == ["x.log", "x.npy"]


def test_another_jax_is_refused_only_if_it_cannot_load_the_kernels(client, x, tmp_path):
    def pretend(version, can_load):
        def refuse(data):
            raise ValueError("unknown version of the format")

        jax.__dict__.setdefault("real", (jax.__version__, jax.export.deserialize))
        jax.__version__ = version or jax.real[0]
        jax.export.deserialize = jax.real[1] if can_load else refuse

    watched, f = Watched(tmp_path / "x.npy"), oz.jit(lambda x: x.min(0), budget=BUDGET, cluster=client)
    try:
        client.run(pretend, "0.4.0", False, workers=[max(client.nthreads())])
        with pytest.raises(oz.UnsupportedError, match=r"has JAX 0\.4\.0 .* unknown version of the format"):
            f(watched.array)
        assert not watched.reads()
        client.run(pretend, "0.4.0", True)
        assert_close(f(x), data(20_001).min(0))
    finally:
        client.run(pretend, None, True)


def test_what_is_not_a_client_with_workers(x):
    with pytest.raises(oz.UnsupportedError, match="not a str"):
        oz.jit(jnp.sum, cluster="tcp://127.0.0.1:8786")(x)
    with local_client(n_workers=0) as client, pytest.raises(oz.UnsupportedError, match="wait_for_workers"):
        oz.jit(jnp.sum, cluster=client)(x)
    with pytest.raises(oz.UnsupportedError, match="closed"):
        oz.jit(jnp.sum, cluster=client)(x)


@pytest.mark.slow
def test_a_cluster_run_resumes_after_its_last_whole_pass(client, x, tmp_path, monkeypatch):
    watched, sweep, passes = Watched(tmp_path / "x.npy"), backend.DaskBackend.run_tiles, []
    spaces = (tmp_path / "z.npy", None, None)
    f = oz.jit(standardise, budget=BUDGET, out_spaces=spaces, cluster=client, resume=tmp_path / "state")

    def interrupted_once(self, step, *arguments):
        passes.append(step)
        if len(passes) == 2:
            raise KeyboardInterrupt
        return sweep(self, step, *arguments)

    monkeypatch.setattr(checkpointer, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(backend.DaskBackend, "run_tiles", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        f(watched.array)
    with pytest.raises(oz.StorageError, match="it ran with cluster="):
        oz.jit(standardise, budget=BUDGET, out_spaces=spaces, resume=tmp_path / "state")(watched.array)
    assert_close(f(watched.array), jax.jit(standardise)(data(20_001)))
    assert passes.count(passes[0]) == 1 and os.listdir(tmp_path / "state") == []
