"""Gradients over files that are not in the page cache, and over ten times the data."""

import contextlib
import os
import statistics
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import outsize as oz
from benchmarks import harness
from benchmarks.harness import BUDGET, ELEMENTS, MIB, logistic_gradient
from outsize.system.peak import PeakMemory

COLUMNS, ROUNDS, LIMIT = 256, 5, 768 * MIB


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(*paths):
    buffer = bytearray(MIB)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def cold_seconds(contenders, rounds=ROUNDS):
    """The median time of each function of its files. They take turns, since a disk's rate drifts."""
    runs = [[] for _ in contenders]
    for turn in range(rounds + 1):
        for (function, paths), times in zip(contenders, runs):
            evict(*paths)
            elapsed = harness.seconds(lambda function=function, paths=paths: function(*paths))
            times += [elapsed] * bool(turn)
    return [statistics.median(times) for times in runs]


def on_files(f):
    jitted = oz.jit(f, budget=BUDGET)
    return lambda *paths: jitted(*map(oz.open, paths))


def rates(paths, rounds):
    times = cold_seconds([(read_through, paths), (on_files(logistic_gradient), paths)], rounds)
    size = sum(path.stat().st_size for path in paths)
    return [
        f"{size / 2**30:.1f} GiB",
        *(f"{size / t / 1e9:.2f} GB/s" for t in times),
        f"{times[0] / times[1]:.0%}",
    ]


@contextlib.contextmanager
def limited_group():
    """A control group below this process's whose memory, page cache included, is limited. Needs root."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {names: path.lstrip("/") for _, names, path in entries}
    tree, setting = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path("/sys/fs/cgroup", tree, own[tree], f"outsize-bench-{os.getpid()}")
    group.mkdir()
    try:
        (group / setting).write_text(str(LIMIT))
        yield group
    finally:
        group.rmdir()


def rates_within(group, paths):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    return rates(paths, 3)


def cold():
    with harness.folder() as where:
        paths = harness.write_table(where, ELEMENTS // COLUMNS, COLUMNS)
        rows = [["None", *harness.apart(rates, paths, ROUNDS)]]
        paths = harness.write_table(where, 8 * LIMIT // 4 // COLUMNS, COLUMNS)
        try:
            with limited_group() as group:
                rows.append([f"{LIMIT // MIB} MiB", *harness.apart(rates_within, group, paths)])
        except OSError as error:
            rows.append([f"Not run: {error.strerror}", *[""] * 4])
    return harness.table(["Memory limit", "Data", "Plain read", "Gradient", "Share"], *rows)


def narrow_times(paths):
    x, y = paths
    contenders = [(on_files(logistic_gradient), paths)]
    want = contenders[0][0](x, y)
    for dtype in (jnp.float8_e4m3fn, jnp.int8):
        with oz.memory_budget(BUDGET):
            oz.save(copy := x.with_name(f"{np.dtype(dtype)}.safetensors"), oz.as_scaled(oz.open(x), dtype))
        contenders.append(
            (on_files(lambda x, y: oz.autoscale(logistic_gradient)(x, y).to_array()), (copy, y))
        )
        harness.require_agreement(contenders[-1][0](copy, y), want, copy.stem, tolerance=0.05)
    return cold_seconds(contenders)


def narrow():
    with harness.folder() as where:
        times = harness.apart(narrow_times, harness.write_table(where, ELEMENTS // COLUMNS, COLUMNS))
    names = "`float32`", "`float8_e4m3fn`", "`int8`"
    rows = [[name, f"{t:.2f} s", f"{times[0] / t:.1f}"] for name, t in zip(names, times)]
    return harness.table(["Stored as", "Time", "Times as fast"], *rows)


def time_and_memory(paths):
    run = on_files(logistic_gradient)
    with PeakMemory() as peak:
        time = harness.fastest(lambda: run(*paths), 5)
    return time, peak.growth


def scaling():
    rows = []
    for elements in (ELEMENTS // 2, ELEMENTS * 5):
        with harness.folder() as where:
            time, growth = harness.apart(
                time_and_memory, harness.write_table(where, elements // COLUMNS, COLUMNS)
            )
        rows.append((elements * 4 / 2**30, time, growth / MIB))
    cells = [
        [f"{size:.2f} GiB", f"{t:.2f} s", f"{t / rows[0][1]:.1f}", f"{mib:.0f} MiB"] for size, t, mib in rows
    ]
    return harness.table(["Data", "Time", "Relative", "Memory grew by"], *cells)
