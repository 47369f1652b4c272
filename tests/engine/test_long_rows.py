"""Reductions over rows that are each too long for the cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import outsize as oz
from outsize.engine import options
from outsize.planner import fitting
from outsize.planner.plan import Pass

from .helpers import assert_same, check, normal


@pytest.fixture(autouse=True)
def two_small_cores(monkeypatch):
    monkeypatch.setattr(options, "_cache_bytes", lambda: 2**14)
    monkeypatch.setattr(options, "_cores", lambda: 2)


def passes(plan):
    return [step for step in plan.all_steps() if isinstance(step, Pass)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: (x.max(0), x.argmin(0)),
        lambda x: x.var(0),
        lambda x: jax.nn.logsumexp(x, 0),
        lambda x: (2 * x, x.sum(0)),
        lambda x: jax.ops.segment_sum(x, jnp.arange(len(x)) % 3, 3),
        lambda x: jnp.einsum("tij,tk->kij", x, np.ones((len(x), 2), np.float32)),
    ],
)
def test_blocks_run_across_the_reduced_axis(tmp_path, reduce):
    def f(x):
        return reduce(jnp.tanh(x[9:] - x[:-9]))

    x, jitted = normal(150, 101, 130), oz.jit(f, budget="4MiB")
    zarr.create_array(tmp_path, data=x, chunks=(10, 101, 130))
    assert_same(jitted(oz.open(tmp_path)), f(x))
    assert any(
        2 * step.tiles.block[loop] <= size and all(loop not in a.loops for a in step.nest.accumulators)
        for step in passes(jitted.explain(oz.open(tmp_path)))
        for loop, size in enumerate(step.tiles.tile)
        if step.nest.accumulators
    )


def test_threads_that_wait_their_turn_to_compute_keep_the_order_of_tiles(monkeypatch):
    def helped(step, *room):
        return dataclasses.replace(step, tiles=step.tiles._replace(workers=1, helpers=3))

    monkeypatch.setattr(fitting, "_with_helpers", helped)
    check(lambda x: (jnp.cumsum(x, 0), x.argmax(0)), normal(20_000, 8), budget="256KiB")
