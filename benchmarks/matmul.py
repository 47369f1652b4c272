"""A product of square matrices that are each four times the budget."""

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from benchmarks import harness
from benchmarks.harness import MIB

SIDE, BUDGET = 8192, 64 * MIB


def side_by_side(where):
    matrices = [np.random.default_rng(seed).random((SIDE, SIDE), np.float32) for seed in (0, 1)]
    for name, matrix in zip("ab", matrices):
        np.save(where / f"{name}.npy", matrix)
    files, loaded = [oz.open(where / f"{name}.npy") for name in "ab"], jax.device_put(matrices)
    plain, tiled = jax.jit(jnp.matmul), oz.jit(jnp.matmul, budget=BUDGET)
    harness.require_agreement(tiled(*files).to_memmap(), plain(*loaded), "Outsize", 1e-5)
    rounds = [[harness.seconds(f) for f in (lambda: plain(*loaded), lambda: tiled(*files))] for _ in range(3)]
    return *np.min(rounds, 0), tiled.explain(*files).bytes_read


def matmul():
    with harness.folder() as where:
        plain, tiled, read = harness.apart(side_by_side, where)
    bound = 4 * 2 * SIDE**3 / (BUDGET / 4) ** 0.5
    return harness.table(
        ["In memory", "Outsize", "Ratio", "Read", "Relative to 2mnk/√M"],
        [
            f"{plain:.1f} s",
            f"{tiled:.1f} s",
            f"{tiled / plain:.2f}",
            f"{read / MIB:.0f} MiB",
            f"{read / bound:.2f}",
        ],
    )
