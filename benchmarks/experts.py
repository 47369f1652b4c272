"""Plain jax.numpy from files, in a quarter of their size, beside the tool that a specialist would take."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.linalg

import outsize as oz
from benchmarks import harness
from benchmarks.harness import MIB, Spread, weights

ROWS, COLUMNS, GROUPS, BATCH = 1_500_000, 192, 52, 200
PARTS = 16  # of the rows, for Numba's threads


class Job(NamedTuple):
    inputs: Callable  # from a random generator
    program: Callable
    tool: str
    specialist: Callable  # from the arrays in memory to a function that does the job


def table(rng):
    return rng.standard_normal((ROWS, COLUMNS), np.float32), rng.integers(0, 2, ROWS).astype(np.float32)


def noise(*shape, count=1):
    return lambda rng: [rng.standard_normal(shape, np.float32) for _ in range(count)]


def grouped_table(rng):
    return rng.random((ROWS, COLUMNS), np.float32), rng.integers(0, GROUPS, ROWS, np.int32)


def covariance(rng):
    places = np.sort(rng.random(11_000, np.float32))
    return [np.exp(-np.abs(places[:, None] - places)) + np.eye(len(places), dtype=np.float32)]


def calling(function):
    return lambda *arrays: lambda: function(*arrays)


def under_jit(program):
    return lambda *arrays: calling(jax.jit(program))(*jax.device_put(arrays))


def logistic_loops(x, y):
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def gradient(x, y, w):
        totals = np.zeros((PARTS, COLUMNS), np.float32)
        for part in numba.prange(PARTS):
            for row in range(part * ROWS // PARTS, (part + 1) * ROWS // PARTS):
                score = np.float32(0)
                for column in range(COLUMNS):
                    score += x[row, column] * w[column]
                error = np.float32(1 / (1 + np.exp(-score)) - y[row])
                for column in range(COLUMNS):
                    totals[part, column] += error * x[row, column]
        return totals.sum(0) / ROWS

    return calling(gradient)(x, y, weights(COLUMNS))


def group_loops(x, groups):
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def sums(x, groups):
        totals = np.zeros((PARTS, GROUPS, COLUMNS), np.float32)
        for part in numba.prange(PARTS):
            for row in range(part * ROWS // PARTS, (part + 1) * ROWS // PARTS):
                into = totals[part, groups[row]]
                for column in range(COLUMNS):
                    into[column] += x[row, column]
        return totals.sum(0)

    return calling(sums)(x, groups)


def diffusion(field):
    def step(field, _):
        around = sum(jnp.roll(field, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        return 0.6 * field + 0.1 * around, None

    return jax.lax.scan(step, field, length=20)[0]


def epoch(x, y):
    def step(w, rows):
        inputs, targets = x[rows], y[rows]
        return w - 0.05 * jax.grad(lambda w: jnp.mean((inputs @ w - targets) ** 2))(w), None

    batches = jax.random.permutation(jax.random.key(1), ROWS).reshape(-1, BATCH)
    return jax.lax.scan(step, weights(COLUMNS), batches)[0]


JOBS = {
    "Logistic gradient": Job(table, harness.logistic_gradient, "Numba", logistic_loops),
    "Sums by group": Job(grouped_table, lambda x, g: jax.ops.segment_sum(x, g, GROUPS), "Numba", group_loops),
    "Gram matrix": Job(noise(ROWS, COLUMNS), lambda x: x.T @ x, "BLAS", calling(lambda x: x.T @ x)),
    "Matrix product": Job(noise(6000, 6000, count=2), jnp.matmul, "BLAS", calling(np.matmul)),
    "Cholesky": Job(
        covariance,
        jnp.linalg.cholesky,
        "LAPACK",
        calling(lambda a: scipy.linalg.cholesky(a.T, check_finite=False).T),
    ),
    "Long FFT": Job(
        noise(10**8), jnp.fft.rfft, "SciPy", calling(lambda x: scipy.fft.rfft(x, workers=os.cpu_count()))
    ),
    "Sort": Job(noise(10**8), jnp.sort, "NumPy", calling(np.sort)),
    "Medians": Job(noise(10**7, 12), lambda x: jnp.median(x, 0), "NumPy", calling(lambda x: np.median(x, 0))),
    "Diffusion, 20 steps": Job(noise(10_000, 10_000), diffusion, "jax.jit", under_jit(diffusion)),
    "Shuffled SGD epoch": Job(table, epoch, "jax.jit", under_jit(epoch)),
}


def with_specialist(job, paths):
    return JOBS[job].specialist(*map(np.load, paths))


def with_outsize(job, paths):
    f = oz.jit(JOBS[job].program, budget=sum(path.stat().st_size for path in paths) // 4)
    return lambda: harness.readable(f(*map(oz.open, paths)))


def write_inputs(job, where):
    arrays = JOBS[job].inputs(np.random.default_rng(0))
    paths = [where / f"{i}.npy" for i in range(len(arrays))]
    for path, array in zip(paths, arrays):
        np.save(path, array)
    os.sync()
    return paths


def experts():
    rows, ratios = [], {}
    for name, job in JOBS.items():
        with harness.folder() as where:
            paths = harness.apart(write_inputs, name, where)
            size = sum(path.stat().st_size for path in paths)
            runs, _ = harness.contest({job.tool: with_specialist, "Outsize": with_outsize}, name, paths)
        ratios[name] = Spread.of(run["Outsize"] / run[job.tool] for run in runs)
        seconds = (f"{Spread.of(run[tool] for run in runs).median:.2f} s" for tool in (job.tool, "Outsize"))
        rows.append([name, f"{size / MIB:,.0f} MiB", job.tool, *seconds, f"{ratios[name]}"])
        print(*rows[-1], flush=True)
    draw(ratios)
    mean = harness.geometric_mean(ratio.median for ratio in ratios.values())
    header = ["Job", "Input", "Specialist", "Its time", "Outsize", "Ratio"]
    return harness.table(header, *rows, ["Geometric mean", "", "", "", "", f"{mean:.2f}"])


def draw(ratios):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    median, least, most = np.transpose(list(ratios.values()))
    labels = [f"{name} ({JOBS[name].tool})" for name in ratios]
    axes.errorbar(median, labels, xerr=[median - least, most - median], fmt="o", color="#1a73e8")
    axes.axvline(1, color="#9aa0a6")
    axes.set_xscale("log", base=2)
    axes.set_xlabel("Outsize's time over the specialist's: less is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    harness.save_chart(figure, "experts")
