"""What only a real GPU can show."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.engine.helpers import on_disk
from tests.scaled.support import BF16, E4M3, E5M2, F16, INT8, ROUNDING, meaning, normal

pytestmark = pytest.mark.gpu_only("needs a GPU")
BUDGET = 256 * 2**20
# Kernels are compiled in a first process, since the allocator's peak cannot be reset.
SCRIPT = """
import sys
import jax, jax.numpy as jnp, numpy as np, outsize as oz

jax.config.update("jax_compilation_cache_dir", sys.argv[3])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = np.tile(np.random.default_rng(0).standard_normal((2**12, 2**10), np.float32), (64, 1))  # 1 GiB
oz.jit(eval(sys.argv[1]), budget="4GiB", device_budget=int(sys.argv[2]), out_spaces="host")(x)
print(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
"""


@pytest.mark.parametrize(
    "program",
    [
        "lambda x: jax.grad(lambda w: jnp.tanh(x @ w).sum())(jnp.ones((1024, 512)))",
        "lambda x: (x - x.mean(0)) / x.std(0)",
        "lambda x: jnp.exp(-x[:30000] @ x[-30000:].T / 1024).sum(1)",
    ],
)
def test_the_device_budget_holds(program, tmp_path):
    command = [sys.executable, "-c", SCRIPT, program, str(BUDGET), str(tmp_path)]
    compiling, running = (int(subprocess.check_output(command)) for _ in range(2))
    print(f"Peak with the compiler's trials: {compiling >> 20} MiB; without: {running >> 20} MiB")
    assert running <= BUDGET


@pytest.mark.parametrize(
    ("left", "right"), [(E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2), (INT8, INT8), (F16, F16), (INT8, BF16)]
)
@pytest.mark.parametrize(
    "sizes", [(1, 64, 64), (64, 2, 64), (32, 32, 32), (33, 47, 35), (2, 64, 64, 64)], ids=str
)
def test_scaled_products_of_thin_and_odd_shapes(left, right, sizes):
    *batch, m, k, n = sizes
    x, y = oz.as_scaled(normal(*batch, m, k), left), oz.as_scaled(normal(*batch, k, n, seed=1), right)
    got = jax.jit(oz.autoscale(jnp.matmul))(x, y)
    want, one_rounding = meaning(x) @ meaning(y), max(ROUNDING[left], ROUNDING[right])
    assert np.abs(meaning(got) - want).max() <= 1.1 * one_rounding * np.abs(want).max()


def test_the_last_thin_tile_of_a_float16_product_does_not_overflow():
    x = np.full((4097, 64), 300, np.float16)
    gram = oz.jit(lambda x: jnp.matmul(x.T, x, preferred_element_type=np.float32), budget="256KiB")
    np.testing.assert_allclose(gram(on_disk(x)), 4097 * 300.0**2, rtol=1e-5)
