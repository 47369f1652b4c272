"""What the benchmarks share: fresh processes, timing, data and tables."""

import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

MIB = 2**20
BUDGET = 256 * MIB
ELEMENTS = 512_000_000  # 1.9 GiB of float32


def process():
    """A new process, so that no contender inherits another's state."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function, *args):
    with process() as pool:
        return pool.submit(function, *args).result()


def seconds(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())  # held, since deleting it is no part of the job
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def fastest(call, repeat=3):
    """The best time after a first call, which compiles and warms the page cache."""
    seconds(call)
    return min(seconds(call) for _ in range(repeat))


@contextlib.contextmanager
def folder():
    """On a disk, which the default temporary folder may not be."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR", "/var/tmp")) as name:
        yield Path(name)


def write_table(where, rows, columns):
    """x.npy, whose rows drift so that no two tiles are alike, and binary labels in y.npy."""
    pattern = np.random.default_rng(0).standard_normal((max(2**23 // columns, 1), columns), np.float32)
    with open(where / "x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, columns)}
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, rows, len(pattern)):
            (pattern[: rows - first] + np.float32(first / rows)).tofile(file)
    np.save(where / "y.npy", (np.arange(rows) % 3 == 0).astype(np.float32))
    os.sync()
    return where / "x.npy", where / "y.npy"


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32) / shape[0] ** 0.5


def logistic_gradient(x, y):
    def loss(w):
        scores = x @ w
        return jnp.mean(jnp.logaddexp(0, scores) - y * scores)

    return jax.grad(loss)(weights(x.shape[1]))


def require_agreement(got, want, what, tolerance=1e-2):
    if not np.linalg.norm(np.ravel(got) - np.ravel(want)) <= tolerance * np.linalg.norm(want):
        raise SystemExit(f"{what} gave another answer")


def geometric_mean(ratios):
    ratios = list(ratios)
    return math.prod(ratios) ** (1 / len(ratios))


def table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
