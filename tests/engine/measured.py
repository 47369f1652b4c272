"""Runs programs in a process of its own, and prints how far its resident memory grew for each.

python -m tests.engine.measured FOLDER SABOTAGE PROGRAM...
"""

import ctypes
import gc
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import outsize as oz
from outsize.system.peak import PeakMemory
from outsize.system.resources import Trimmer
from outsize.tiling.rules import Tiling

BUDGET = 48 * 2**20
SHAPE = (2**18, 128)  # 128 MiB
PRIME = 100_003


def rows(x, length, count):
    return x.ravel()[: length * count].reshape(count, length)


def labels(x, count):
    return (jnp.abs(x) * 1e6).astype(int) % count


def convolved(x):
    images = x[: 2**16].reshape(-1, 4, 32, 32)
    return jax.grad(lambda k: jnp.sin(lax.conv(images, k, (1, 1), "SAME")).sum())(jnp.ones((4, 4, 3, 3)))


def relaxed(x):
    return lax.fori_loop(0, 3, lambda _, u: jnp.tanh(u - u.mean(0)), x).max()


PROGRAMS = {
    "gradient": lambda x: jax.grad(lambda w: jnp.tanh(x @ w).sum())(jnp.ones((128, 16))),
    "transpose": lambda x: ((x - x.mean(0)) / x.std(0)).T,
    "convolution": convolved,
    "fft": lambda x: jnp.abs(jnp.fft.fft(rows(x, 2**19, 8))).max(1),
    "fft of prime length": lambda x: jnp.abs(jnp.fft.fft(rows(x, PRIME, 20))).max(1),
    "eigh": lambda x: jnp.linalg.eigh(rows(x, 1100**2, 2).reshape(-1, 1100, 1100))[1][:, 0, :3],
    "svd": lambda x: jnp.linalg.svd(rows(x, 800**2, 3).reshape(-1, 800, 800))[0][:, 0, :3],
    "tall qr": lambda x: jnp.linalg.qr(x[: 2**16, :64] + 1)[0],
    "sort of rows": lambda x: jnp.argsort(rows(x, 2**19, 4))[:, :3],
    "external sort": lambda x: jnp.argsort(x[: 2**16].ravel()),
    "top k": lambda x: lax.top_k(x[: 2**16].ravel(), 10),
    "small scatter": lambda x: jax.ops.segment_sum(x, labels(x[:, 0], 1000), 1000),
    "large scatter": lambda x: jnp.zeros_like(x).at[labels(x[:, 0], len(x))].add(x),
    "large gather": lambda x: x[labels(x[:, 0], len(x))],
    "scan": lambda x: lax.scan(lambda c, row: (0.5 * c + row, c), jnp.zeros(128), x)[1],
    "large carry": relaxed,
}
CHUNKED = ["x.zarr", "x.h5"]


def write_files(folder):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    np.save(folder / "x.npy", x)
    for name in CHUNKED:
        oz.save(folder / name, {"x": x}, chunks=(2**13, 128))


def ignore_workspaces():
    Tiling.workspace = property(lambda self: 0, lambda self, value: None)


def never_trim():
    Trimmer.now = lambda self: None


def measure(folder, name):
    x = oz.open(folder / name, "x") if name in CHUNKED else oz.open(folder / "x.npy")
    f = oz.jit(PROGRAMS.get(name, lambda x: (x - x.mean(0)).max(1)), budget=BUDGET)

    def growth(calls):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        with PeakMemory() as peak:
            for _ in range(calls):
                f(x)
        return peak.growth

    first, later, forecast = growth(1), growth(2), f.explain(x).peak_memory  # only the first call compiles
    # Once in a process, each of XLA's threads grows a heap whose top `malloc_trim` cannot return.
    return {"forecast": forecast, "first": first, "later": later if later <= forecast else growth(2)}


if __name__ == "__main__":
    folder, sabotage, *names = sys.argv[1:]
    if sabotage:
        globals()[sabotage]()
    jnp.ones(3).block_until_ready()
    print(json.dumps({name: measure(Path(folder), name) for name in names}))
