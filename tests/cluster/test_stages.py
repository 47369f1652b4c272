"""Sorts and shuffles in the many tasks that a cluster gets."""

import collections
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import outsize as oz
from outsize.runtime.backend import ThreadBackend
from outsize.runtime.checkpoint import checkpointer
from outsize.runtime.dask import backend, tasks
from tests.resume.programs import bits

BUDGET = "256KiB"
N = 120_001
RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal(N).astype(np.float32)
ODD = np.where(RNG.random(N) < 0.2, RNG.choice([np.nan, 0.0, -0.0, np.inf], N), NOISE).astype(np.float32)
FEW = RNG.integers(0, 3, N, np.int32)
ROWS = RNG.integers(0, N, N, np.int32)


def product(values, rows, columns):
    return sparse.BCOO((values, jnp.stack([rows, columns], 1)), shape=(N, N)) @ jnp.stack([values] * 8, 1)


JOBS = {
    "sort": (jnp.sort, ODD),
    "argsort of ties": (jnp.argsort, FEW),
    "scatter": (lambda x, i: x.at[i - 9].add(x, mode="drop"), np.rint(9 * NOISE), ROWS),
    "gather": (lambda x, i: x[i], NOISE, ROWS),
    "sparse product": (product, FEW.astype(np.float32), ROWS, ROWS[::-1]),
    "sorted already": (jnp.argsort, np.sort(NOISE)),
    "two keys": (lambda a, b: jnp.lexsort([a, b]), ODD.astype(jnp.bfloat16), FEW),
    "two rows": (jnp.sort, np.stack([NOISE, ODD])),
    "top_k": (lambda x: jax.lax.top_k(x, N // 3), np.rint(99 * NOISE)),
    "gather from one place": (lambda x, i: x[i], NOISE, ROWS % 5000),
    "scatter in order": (lambda x, i: x.at[i].add(x), np.rint(9 * NOISE), np.sort(ROWS)),
    "sorted sparse product": (product, FEW.astype(np.float32), np.sort(ROWS), ROWS % 100),
    "nonzero": (lambda x: jnp.nonzero(x > 0, size=N // 2), NOISE),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", JOBS)
def test_tasks_may_run_backwards_and_twice(name, monkeypatch):
    f, *arrays = JOBS[name]
    counts = []

    def run_tasks(self, step, stage, sources, sinks, state, hooks):
        counts.append(stage.tasks)
        for task in [*reversed(range(stage.tasks)), stage.tasks // 2]:
            stage.run(task, list(map(backend.as_source, sources)), sinks)

    monkeypatch.setattr(ThreadBackend, "operation", lambda self, step: step.op.divided())
    monkeypatch.setattr(ThreadBackend, "run_tasks", run_tasks)
    assert bits(oz.jit(f, budget=BUDGET)(*arrays)) == bits(jax.jit(f)(*arrays))
    assert sum(count > 4 for count in counts) >= 2


def spy_on(client, action=lambda: None):
    """Have each worker count the tasks of stages that it runs, after doing ``action``."""

    def install():
        original, tasks.ran = tasks.__dict__.setdefault("real", tasks._Task.result), collections.Counter()

        def result(self, state, parts=()):
            action()
            tasks.ran[self.step] += self.counts["bytes_written"]
            return original(self, state, parts)

        tasks._Task.result = result

    client.run(install)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["sort", "gather", "scatter"])
def test_both_workers_have_a_share_of_every_large_stage(client, name):
    f, *arrays = JOBS[name]
    spy_on(client)
    assert bits(oz.jit(f, budget=BUDGET, cluster=client)(*arrays)) == bits(jax.jit(f)(*arrays))
    first, second = client.run(lambda: tasks.ran).values()
    large = [step for step, nbytes in (first + second).items() if nbytes >= NOISE.nbytes]
    assert len(large) >= 2 and all(first[step] and second[step] for step in large)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sort", "gather", "scatter"])
def test_a_worker_killed_in_a_late_stage(own_client, name, tmp_path):
    def die_once():
        if len(tasks.ran) >= 3 and not (tmp_path / "dead").exists():
            (tmp_path / "dead").touch()
            os._exit(1)

    f, *arrays = JOBS[name]
    spy_on(own_client, die_once)
    assert bits(oz.jit(f, budget="128KiB", cluster=own_client)(*arrays)) == bits(jax.jit(f)(*arrays))
    assert (tmp_path / "dead").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sort", "gather"])
def test_a_run_resumes_at_the_stage_that_was_interrupted(client, name, tmp_path, monkeypatch):
    (f, *arrays), run_stage, begun = JOBS[name], backend.DaskBackend._run_stage, []

    def interrupted_once(self, stage, *arguments):
        begun.append(getattr(stage.run, "func", stage.run).__name__)
        if len(begun) == 3:
            raise KeyboardInterrupt
        return run_stage(self, stage, *arguments)

    monkeypatch.setattr(checkpointer, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(checkpointer, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(backend.DaskBackend, "_run_stage", interrupted_once)
    call = oz.jit(f, budget=BUDGET, cluster=client, resume=tmp_path / "state")
    with pytest.raises(KeyboardInterrupt):
        call(*arrays)
    assert bits(call(*arrays)) == bits(jax.jit(f)(*arrays))
    assert begun[3] == begun[2] != begun[1]


def test_a_budget_is_lowered_to_what_the_workers_may_hold(client):
    plan = oz.jit(jnp.sort, budget="8GiB", cluster=client).explain(jax.ShapeDtypeStruct((10**10,), "f4"))
    assert 2**31 < plan.peak_memory <= plan.budget < 0.8 * 2**32
