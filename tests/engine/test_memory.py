"""The hard budget, measured by the kernel in a process of its own."""

import subprocess
import sys

import jax
import numpy as np
import pytest

BUDGET = 32 * 2**20
COMPILER = (256 if jax.__version_info__ < (0, 12) else 192) * 2**20
SCRIPT = """
import sys
import jax, jax.numpy as jnp, outsize as oz
from outsize.engine.peak import PeakMemory

f = oz.jit(eval(sys.argv[2]), budget=int(sys.argv[3]))
jnp.ones(3).block_until_ready()
for _ in range(2):
    with PeakMemory() as peak:
        f(oz.open(sys.argv[1]))
    print(peak.growth)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "x.npy"
    x = np.lib.format.open_memmap(path, "w+", np.float32, (8, 100_000, 128))  # 391 MiB
    x[:] = np.random.default_rng(0).standard_normal(x.shape[1:], np.float32)
    del x
    yield path
    path.unlink()


@pytest.mark.parametrize(
    "program",
    [
        "lambda x: jax.grad(lambda w: jnp.tanh(x @ w).sum())(jnp.ones((128, 16)))",
        "lambda x: ((x - x.mean((0, 1))) / x.std((0, 1))).T",
        "lambda x: jnp.argsort(x[0].ravel())",
        "lambda x: jax.grad(lambda k: jnp.sin(jax.lax.conv(x[:2].reshape(-1, 4, 25, 32), k, (1, 1), 'SAME'))"
        ".sum())(jnp.ones((4, 4, 3, 3)))",
    ],
)
@pytest.mark.cpu_only("CUDA's libraries load on first use")
def test_resident_memory_stays_within_the_budget(path, program):
    command = [sys.executable, "-c", SCRIPT, str(path), program, str(BUDGET)]
    first, second = map(
        int, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )
    assert first <= BUDGET + COMPILER
    assert second <= BUDGET * 1.5  # nothing is compiled now, but the allocator holds a little back
