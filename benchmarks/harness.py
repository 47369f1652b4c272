"""What the benchmarks share: fresh processes, timing, data and tables."""

import contextlib
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from outsize.system.peak import PeakMemory

MIB = 2**20
BUDGET = 256 * MIB
ELEMENTS = 512_000_000  # 1.9 GiB of float32
RUNS = 5
LONG = 5  # seconds
DOCS = Path(__file__).parents[1] / "docs"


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


class Spread(NamedTuple):
    """Repeated measurements of one thing."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values):
        values = list(values)
        return cls(statistics.median(values), min(values), max(values))

    def __format__(self, unit):
        return f"{self.median:.2f}{unit} ({self.least:.2f} to {self.most:.2f})"


_ready = []  # in a contender's own process, its job
_times = []  # and the seconds of its calls


def _warm_up(prepare, *args):
    """A sample of the answer, and how far memory grew."""
    _ready.append(prepare(*args))
    with PeakMemory() as peak:
        sample = np.array(_ready[0]()[-4:])
        _times.append(seconds(_ready[0]))
        if _times[0] < 1:  # the allocator may hold more on a later call
            _ready[0]()
    return sample, peak.growth


def _run():
    """Two calls in a row, of which the second counts.

    A virtual machine soon hands free memory back to its host, and the call that fetches it again pays
    for the wait between turns. That is lost in a long call.
    """
    os.sync()  # or the kernel slows this contender's writes for what the last one left unwritten
    _times.append(seconds(_ready[0]))
    return _times[-1] if min(_times) > LONG else seconds(_ready[0])


def contest(contenders, *args):
    """The seconds of each contender's runs, and how far its memory grew.

    A contender is a function from `args` to a job, and the first one's answer is taken as right.
    They take turns, since a machine's speed drifts.
    """
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(process()) for name in contenders}
        first = {
            name: pool.submit(_warm_up, contenders[name], *args).result() for name, pool in pools.items()
        }
        for name, (sample, _) in first.items():
            require_agreement(sample, next(iter(first.values()))[0], name)
        runs = [{name: pool.submit(_run).result() for name, pool in pools.items()} for _ in range(RUNS)]
    return runs, {name: growth for name, (_, growth) in first.items()}


def save_chart(figure, name):
    import matplotlib

    # With a fixed salt and no date, the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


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


def readable(result):
    return result.to_memmap() if isinstance(result, oz.DiskArray) else result


def require_agreement(got, want, what, tolerance=1e-2):
    if not np.linalg.norm(np.ravel(got) - np.ravel(want)) <= tolerance * np.linalg.norm(want):
        raise SystemExit(f"{what} gave another answer")


def geometric_mean(ratios):
    ratios = list(ratios)
    return math.prod(ratios) ** (1 / len(ratios))


def table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
