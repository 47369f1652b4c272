import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import wine

wine.complete()

# A shell's background job ignores SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# JAX_PLATFORMS=cuda,cpu runs the tests on a GPU. Processes share it, and compare with float32's precision.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
if os.environ["JAX_PLATFORMS"] != "cpu":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update(
        "jax_default_matmul_precision", os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    )

# The tests compile thousands of tiny kernels. This skips LLVM's optimiser, and none of XLA's own passes.
jax.config.update("jax_disable_most_optimizations", True)

# Kernels are kept on disk, for the other workers, the processes that tests start, and the next run.
for name, value in {
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0.0,
}.items():
    jax.config.update(name, type(value)(os.environ.setdefault(name.upper(), str(value))))

# Meshes and the device path are tested on simulated devices.
jax.config.update("jax_num_cpu_devices", 4)

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: (
        _compilations.append(event) if event.endswith("backend_compile_duration") else None
    )
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, leave n cases, evenly spread, and mark the others as slow."""
    cases = {}
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            cases.setdefault((item.function, *mark.args), []).append(item)
    for (_, count), group in cases.items():
        quick = {i * len(group) // count for i in range(count)}
        for i in set(range(len(group))) - quick:
            group[i].add_marker("slow")


def pytest_runtest_setup(item):
    for name, applies in {"linux_only": sys.platform == "linux", "posix_only": os.name == "posix"}.items():
        if (mark := item.get_closest_marker(name)) and not applies:
            pytest.skip(*mark.args)
    for platform in ("cpu", "gpu"):
        if (mark := item.get_closest_marker(f"{platform}_only")) and jax.default_backend() != platform:
            pytest.skip(*mark.args)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles something."""
    _compilations.clear()
    return _compilations


@pytest.fixture
def exact_division(optimised):
    """On a GPU and in JAX 0.10.2, even `jax.jit` does not always find that y / y is 1."""
    y = np.linspace(1, 2, 600, dtype=np.float32).reshape(2, 300)
    if not (jax.jit(jax.numpy.divide)(y, y[1])[1] == 1).all():
        pytest.skip("jax.jit divides inexactly here")


@pytest.fixture
def optimised():
    """For long runs, and for exact ties: without the optimiser, even `jax.jit` rounds one value two ways."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
