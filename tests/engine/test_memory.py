"""Resident memory, as the operating system sees it, beside the plan's forecast and the budget."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from outsize.runtime.monitors import HeapMonitor
from outsize.system import resources
from tests.engine.measured import BUDGET, CHUNKED, PROGRAMS, write_files

MIB = 2**20
COMPILER = (256 if jax.__version_info__ < (0, 12) else 192) * MIB
STAGING = 2 * MIB  # threads' stacks, and Python's own objects
# glibc moves its thresholds as a program runs. These are the two ends of their range.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
HOARDING = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(64 * MIB)}
QUICK = ["fft", "eigh", "sort of rows", "small scatter", "scan", "x.zarr"]  # one of each family

pytestmark = [
    pytest.mark.cpu_only("CUDA's libraries load on first use"),
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="they set up glibc's allocator"),
]


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_files(folder)

    def run(names, allocator, sabotage=""):
        command = [sys.executable, "-m", "tests.engine.measured", str(folder), sabotage, *names]
        options = {"env": os.environ | allocator, "cwd": Path(__file__).parents[2]}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    yield run
    shutil.rmtree(folder)


def beyond_forecast(measured):
    return {name: m for name, m in measured.items() if m["later"] > m["forecast"] + STAGING}


def beyond_budget(measured):
    # The heap is trimmed between tiles, so it may hold a little more for a moment.
    return {n: m for n, m in measured.items() if m["first"] > BUDGET + COMPILER or m["later"] > 1.4 * BUDGET}


@pytest.mark.parametrize(
    "names",
    [
        QUICK,
        pytest.param([name for name in (*PROGRAMS, *CHUNKED) if name not in QUICK], marks=pytest.mark.slow),
    ],
    ids=["each family", "the rest"],
)
def test_a_run_holds_no_more_than_its_plan_says(measure, names):
    measured = measure(names, RETURNING)
    assert beyond_forecast(measured) == {}
    assert all(m["later"] > m["forecast"] / 4 for m in measured.values()), measured  # they did use memory


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "large scatter",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gradient", "transpose", "external sort")),
    ],
)
def test_what_the_allocator_keeps_stays_within_the_budget(measure, name):
    assert beyond_budget(measure([name], HOARDING)) == {}


@pytest.mark.slow
def test_ignoring_workspaces_would_be_noticed(measure):
    assert set(beyond_forecast(measure(["fft", "eigh"], RETURNING, "ignore_workspaces"))) == {"fft", "eigh"}


@pytest.mark.slow
def test_never_trimming_would_be_noticed(measure):
    assert beyond_budget(measure(["large scatter"], HOARDING, "never_trim"))


def test_the_heap_is_trimmed_before_a_step_that_would_not_fit_beside_it(monkeypatch):
    held, trims = [0], []
    monkeypatch.setattr(resources, "resident", lambda: held[0])
    monkeypatch.setattr(resources.Trimmer, "now", lambda self: trims.append(held[0]))
    monitor = HeapMonitor(100 * MIB)
    small, keeping = (SimpleNamespace(memory=30 * MIB, resident=kept * MIB) for kept in (0, 60))
    held[0] = 70 * MIB
    monitor.enter(small)
    assert not trims
    for step in keeping, small, keeping:  # as in a loop
        monitor.enter(step)
    assert trims == [70 * MIB]
