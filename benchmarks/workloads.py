"""A suite of programs from files under a small budget, beside jax.jit on the same arrays in memory.

A suite is a module with a dict ``WORKLOADS`` of functions from a scale to ``(f, args, positions)``,
where the arguments at ``positions`` go to files.
"""

import runpy

import jax

import outsize as oz
from benchmarks import harness
from benchmarks.harness import MIB

BUDGET, SCALE = 64 * MIB, 64
# At the full scale, these have intermediates that jax.jit cannot hold.
SMALLER = {"kernel_matvec": 5, "causal_attention": 5, "convnet_gradient": 32}


def stored(tree, where):
    """The same pytree of DiskArrays."""
    leaves, structure = jax.tree.flatten(tree)
    paths = [where / f"{id(a)}.{'safetensors' if a.dtype.name == 'bfloat16' else 'npy'}" for a in leaves]
    for path, leaf in zip(paths, leaves):
        oz.save(path, leaf)
    return structure.unflatten(map(oz.open, paths))


def side_by_side(suite, name, where):
    f, args, positions = runpy.run_path(suite)["WORKLOADS"][name](SMALLER.get(name, SCALE))
    files = [stored(arg, where) if i in positions else arg for i, arg in enumerate(args)]
    loaded, plain, tiled = jax.device_put(args), jax.jit(f), oz.jit(f, budget=BUDGET)
    del args
    return harness.fastest(lambda: plain(*loaded), 1), harness.fastest(lambda: tiled(*files), 1)


def workloads(suite, names=()):
    times = {}
    for name in names or runpy.run_path(suite)["WORKLOADS"]:
        with harness.folder() as where:
            times[name] = plain, tiled = harness.apart(side_by_side, suite, name, where)
        print(f"{name:24}{plain:7.2f}{tiled:7.2f}{tiled / plain:7.2f}", flush=True)
    rows = [[f"`{name}`", f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.2f}"] for name, (a, b) in times.items()]
    mean = harness.geometric_mean(b / a for a, b in times.values())
    return harness.table(
        ["Program", "In memory", "Outsize", "Ratio"], *rows, ["Geometric mean", "", "", f"{mean:.2f}"]
    )
