"""A suite of programs from files under a small budget, beside jax.jit on the same arrays in memory.

A suite is a module with a dict ``WORKLOADS`` of functions from a scale to ``(f, args, positions)``,
where the arguments at ``positions`` go to files.
"""

import runpy
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import jax
import numpy as np

import outsize as oz
from benchmarks import harness
from benchmarks.harness import MIB

BUDGET, SCALE = 64 * MIB, 64
# At the full scale, these have intermediates that jax.jit cannot hold.
SMALLER = {"kernel_matvec": 5, "causal_attention": 5, "convnet_gradient": 32}


def stored(tree, where):
    """The same pytree of paths."""
    leaves, structure = jax.tree.flatten(tree)
    paths = [where / f"{id(a)}.{'safetensors' if a.dtype.name == 'bfloat16' else 'npy'}" for a in leaves]
    for path, leaf in zip(paths, leaves):
        oz.save(path, leaf)
    return structure.unflatten(paths)


def opened(args, open_path):
    return jax.tree.map(lambda leaf: open_path(leaf) if isinstance(leaf, Path) else leaf, args)


def from_files(suite, name, where):
    f, args, positions = runpy.run_path(suite)["WORKLOADS"][name](SMALLER.get(name, SCALE))
    args = [stored(arg, where) if i in positions else arg for i, arg in enumerate(args)]
    tiled, files = oz.jit(f, budget=BUDGET), opened(args, oz.open)
    return harness.fastest(lambda: tiled(*files), 1), args


def in_memory(suite, name, args):
    plain = jax.jit(runpy.run_path(suite)["WORKLOADS"][name](1)[0])
    loaded = jax.device_put(opened(args, lambda path: np.asarray(oz.open(path))))
    return harness.fastest(lambda: plain(*loaded), 1)


def workloads(suite):
    rows, ratios = [], []
    for name in runpy.run_path(suite)["WORKLOADS"]:
        with harness.folder() as where:
            tiled, args = harness.apart(from_files, suite, name, where)
            try:
                plain = harness.apart(in_memory, suite, name, args)
                ratios.append(tiled / plain)
                rows.append([f"`{name}`", f"{plain:.2f} s", f"{tiled:.2f} s", f"{tiled / plain:.2f}"])
            except (BrokenProcessPool, jax.errors.JaxRuntimeError):
                rows.append([f"`{name}`", "Out of memory", f"{tiled:.2f} s", ""])
        print(*rows[-1], flush=True)
    mean = ["Geometric mean", "", "", f"{harness.geometric_mean(ratios):.2f}"]
    return harness.table(["Program", "In memory", "Outsize", "Ratio"], *rows, mean)
