"""`profile` counts what a call really does."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax

import outsize as oz
from outsize.storage.raw import RawSource
from tests.engine.helpers import assert_same, normal, on_disk

X = normal(20_000, 50)
PROGRAMS = {
    "two passes": lambda x: (x - x.mean(0)) / x.std(0),
    "scratch": lambda x: jnp.cumsum(jnp.cumsum(x, 0)[::-1], 0).max(0),
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, u: jnp.tanh(u - u.mean(0)), x),
    "sort": lambda x: jnp.sort(x.ravel()),
    "lookup": lambda x: x[(jnp.abs(x[:, 0]) * 1e5).astype(int) % len(x)],
}


@pytest.mark.sampled(1)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes of system calls")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_counts_are_those_of_the_operating_system(name, monkeypatch):
    monkeypatch.setattr(RawSource, "lend", lambda *_: None)  # the system does not count mapped pages
    f, x = oz.jit(PROGRAMS[name], budget="1MiB"), on_disk(X)
    f(x)  # compiling reads files too
    before = psutil.Process().io_counters()
    measured = f.profile(x)
    after = psutil.Process().io_counters()
    assert measured.bytes_read == pytest.approx(after.read_chars - before.read_chars, rel=0.02)
    assert measured.bytes_written == pytest.approx(after.write_chars - before.write_chars, rel=0.02, abs=4096)
    assert measured.bytes_read >= X.nbytes
    assert_same(measured.result, jax.jit(PROGRAMS[name])(X), 1e-3)


@pytest.mark.parametrize("name", ["two passes", "scratch", "loop"])
def test_mapped_pages_count_and_the_forecast_is_exact(name):
    measured = oz.jit(PROGRAMS[name], budget="1MiB").profile(on_disk(X))
    for count in ("bytes_read", "bytes_written", "kernel_calls"):
        assert getattr(measured, count) == getattr(measured.plan, count)
    assert measured.kernel_calls > 4


def test_every_turn_of_a_while_loop_counts():
    def f(x):
        return lax.while_loop(lambda s: s[0] < 7, lambda s: (s[0] + 1, jnp.tanh(x @ s[1]) @ x), (0, x[0]))

    measured = oz.jit(f, budget="1MiB").profile(on_disk(X))
    assert measured.plan.bytes_read == pytest.approx(X.nbytes, rel=0.01)
    assert 7 * X.nbytes - 5 * 2**20 < measured.bytes_read <= 7 * X.nbytes  # the later turns find some kept


def test_it_prints_each_pass_beside_its_forecast():
    measured = oz.jit(PROGRAMS["two passes"], budget="1MiB").profile(on_disk(X))
    summary, _, *rows = repr(measured).splitlines()
    assert "7.63 MiB read (7.63 MiB)" in summary and measured.seconds > 0
    assert ["3.81 MiB (3.81 MiB)" in row for row in rows] == [True, True]


def test_a_call_that_fits_can_be_profiled():
    measured = oz.jit(jnp.sum).profile(np.ones(5, np.float32))
    assert (measured.result, measured.bytes_read, measured.kernel_calls) == (5, 0, 1)
