"""Five jobs on a cached file, beside in-memory jax.jit, Dask and Cubed."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from benchmarks import harness
from benchmarks.harness import BUDGET, ELEMENTS, MIB, Spread, weights

CHUNK = 2**23  # elements; 32 MiB
HIDDEN, GRAM = 64, 256


def mlp_gradient(x, y):
    def loss(w):
        return jnp.mean((jnp.tanh(x @ w) @ weights(HIDDEN) - y) ** 2)

    return jax.grad(loss)(weights(x.shape[1], HIDDEN))


def gram(x, y):
    part = x[:, : min(GRAM, x.shape[1])]
    return part.T @ part / x.shape[0]


def logistic_by_hand(xp, x, y, constant):
    return (1 / (1 + xp.exp(-(x @ constant(weights(x.shape[1]))))) - y) @ x / x.shape[0]


def mlp_by_hand(xp, x, y, constant):
    hidden, outer = xp.tanh(x @ constant(weights(x.shape[1], HIDDEN))), constant(weights(HIDDEN))
    error = (hidden @ outer - y) * (2 / x.shape[0])
    return x.T @ (error[:, None] * outer * (1 - hidden * hidden))


# Each job in JAX, and for a library with no autodiff.
JOBS = {
    "Logistic gradient": (harness.logistic_gradient, logistic_by_hand),
    "MLP gradient": (mlp_gradient, mlp_by_hand),
    "Variance": (lambda x, y: x.var(0), lambda xp, x, y, _: xp.var(x, axis=0)),
    "Standardise": (
        lambda x, y: (x - x.mean(0)) / x.std(0),
        lambda xp, x, y, _: (x - xp.mean(x, axis=0)) / xp.std(x, axis=0),
    ),
    "Gram matrix": (gram, lambda xp, x, y, _: gram(x, y)),
}


def in_memory(job, paths):
    f, arrays = jax.jit(JOBS[job][0]), [jax.device_put(np.load(path)) for path in paths]
    return lambda: f(*arrays)


def with_outsize(job, paths):
    f = oz.jit(JOBS[job][0], budget=BUDGET)
    return lambda: harness.readable(f(*map(oz.open, paths)))


class Mapped:
    """A file that each task maps for itself, so that Dask neither copies nor keeps its pages."""

    def __init__(self, path):
        like = np.load(path, mmap_mode="r")
        self.path, self.shape, self.dtype, self.ndim = path, like.shape, like.dtype, like.ndim

    def __getitem__(self, index):
        return np.asarray(np.load(self.path, mmap_mode="r")[index])

    def __setitem__(self, index, block):
        np.load(self.path, mmap_mode="r+")[index] = block


def with_dask(job, paths):
    import dask.array as da

    def run():
        x, y = map(Mapped, paths)
        x, y = (da.from_array(a, (CHUNK // x.shape[1], -1)[: a.ndim], name=False) for a in (x, y))
        result = JOBS[job][1](da, x, y, np.asarray)
        if result.shape != x.shape:
            return result.compute()
        target = paths[0].with_name("dask.npy")
        np.lib.format.open_memmap(target, "w+", result.dtype, result.shape)
        da.store(result, Mapped(target), lock=False)
        return np.load(target, mmap_mode="r")

    return run


def with_cubed(job, paths):
    import cubed
    import zarr

    spec = cubed.Spec(work_dir=str(paths[0].with_name("cubed")), allowed_mem=2 * BUDGET)
    stores, rows = [path.with_suffix(".zarr") for path in paths], CHUNK // Mapped(paths[0]).shape[1]
    for array, store in zip(map(Mapped, paths), stores):  # its own format, uncompressed
        if not store.exists():
            chunks = (rows, *array.shape[1:])
            copy = zarr.create_array(store, shape=array.shape, dtype="f4", chunks=chunks, compressors=None)
            for first in range(0, array.shape[0], rows):
                copy[first : first + rows] = array[first : first + rows]

    def run():
        x, y = (cubed.from_zarr(store, spec=spec) for store in stores)
        result = JOBS[job][1](cubed, x, y, lambda a: cubed.asarray(a, spec=spec))
        if result.shape != x.shape:
            return result.compute()
        shutil.rmtree(target := paths[0].with_name("cubed.zarr"), ignore_errors=True)
        cubed.to_zarr(result, target)
        return zarr.open_array(target)

    return run


JAX, OUTSIZE = "jax.jit, in memory", "Outsize"
TOOLS = {JAX: in_memory, OUTSIZE: with_outsize, "Dask": with_dask, "Cubed": with_cubed}


def times(columns, tools):
    """For each job the seconds of each run and tool; and the most that Outsize's memory grew."""
    runs, most = {}, 0
    with harness.folder() as where:
        paths = harness.write_table(where, ELEMENTS // columns, columns)
        for job in JOBS:
            runs[job], growth = harness.contest({tool: TOOLS[tool] for tool in tools}, job, paths)
            most = max(most, growth[OUTSIZE])
            print(job, *(f"{tool}: {seconds(runs[job], tool): s}" for tool in tools), flush=True)
    return runs, most


def seconds(runs, tool):
    return Spread.of(run[tool] for run in runs)


def relative(jobs, tool, base):
    """The geometric mean over the jobs, of each run."""
    return Spread.of(harness.geometric_mean(job[tool] / job[base] for job in run) for run in zip(*jobs))


def race():
    runs, growth = times(256, list(TOOLS))
    draw({job: {tool: seconds(runs[job], tool).median for tool in TOOLS} for job in JOBS})
    rows = [[job, *(f"{seconds(runs[job], tool): s}" for tool in TOOLS)] for job in JOBS]
    means = ["1" if tool == OUTSIZE else f"{relative(runs.values(), tool, OUTSIZE)}" for tool in TOOLS]
    return (
        f"{harness.table(['Job', *TOOLS], *rows, ['Geometric mean, relative to Outsize', *means])}\n\n"
        f"Outsize took {relative(runs.values(), OUTSIZE, JAX)} of `jax.jit`'s time. "
        f"Its memory grew by at most {growth / MIB:.0f} MiB, the compiler's included."
    )


def shapes():
    rows = []
    for columns in (8, 1000, 16_384):
        jobs = list(times(columns, [JAX, OUTSIZE])[0].values())
        each = (f"{relative([job], OUTSIZE, JAX).median:.2f}" for job in jobs)
        rows.append([f"{columns:,}", *each, f"{relative(jobs, OUTSIZE, JAX)}"])
    return harness.table(["Columns", *JOBS, "Geometric mean"], *rows)


def draw(medians):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes, colours = figure.subplots(), ["#9aa0a6", "#1a73e8", "#f4a261", "#8ab17d"]
    for i, (tool, colour) in enumerate(zip(TOOLS, colours)):
        heights = [row[tool] for row in medians.values()]
        bars = axes.bar(np.arange(len(medians)) + (i - 1.5) * 0.21, heights, 0.2, label=tool, color=colour)
        axes.bar_label(bars, fmt="%.2g", fontsize=8)
    axes.set_xticks(range(len(medians)), medians)
    axes.set(yscale="log", ylabel="Seconds for 1.9 GiB (log scale)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    harness.save_chart(figure, "race")
