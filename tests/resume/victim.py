"""A process that is killed at a chosen moment of a resumable run."""

import os
import sys

import jax
import numpy as np
import psutil

import outsize as oz
from outsize.runtime.checkpoint import checkpointer
from tests.resume.programs import BUDGET

_CHANGES = "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "open"


def program(x):
    y = jax.lax.fori_loop(0, 2, lambda i, y: y - y.mean(0) / 2, x)
    return jax.numpy.cumsum(y, axis=0), y * 2, y + 1, y.sum(0)


def run(folder, resume=None):
    spaces = (folder / "sums.npy", folder / "twice.safetensors", "disk", None)
    return oz.jit(program, budget=BUDGET, out_spaces=spaces, resume=resume)(oz.open(folder.parent / "x.npy"))


def live(folder, patience, marker=None):
    """Die before the ``patience``-th change to the folder, counted from when ``marker`` exists."""

    def audit(event, arguments):
        nonlocal patience
        is_change = event in _CHANGES and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and str(folder) in str(arguments[0]) and (not marker or (folder / marker).exists()):
            patience -= 1
            if patience == 0:
                psutil.Process().kill()

    jax.config.update("jax_compilation_cache_dir", str(folder.parent / "kernels"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    oz.set_memory_budget(BUDGET, scratch_dir=folder / "scratch", allow_tmpfs=True)
    checkpointer.SAVE_INTERVAL = checkpointer.WORK_PER_SAVE = 0
    sys.addaudithook(audit)
    results = run(folder, folder / "state")
    oz.set_memory_budget("1GiB")
    np.savez(folder.parent / "results.npz", *map(np.asarray, results))
