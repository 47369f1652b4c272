import re

import jax
import numpy as np
import pytest

import outsize as oz
from outsize.planner.plan import ExternalStep


def on_disk(tree):
    return jax.tree.map(oz.DiskArray.from_numpy, tree)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_same(got, want, tolerance=1e-4, least_scale=1e-30):
    """Integers exactly; floats to rounding, relative to the largest element."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a), np.asarray(b)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            a, b = a.astype(np.complex128), b.astype(np.complex128)
            scale = np.abs(b[np.isfinite(b)]).max(initial=least_scale)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def is_tiled(plan):
    """Whether the work is done in parts, so that the plan tests more than `jax.jit` does."""
    return len(plan.passes) > 10 or any(
        re.match(r"(?!1 )\d+ tiles|.* rows", step.method)
        or (isinstance(step, ExternalStep) and step.bytes_read > plan.budget)
        or any(map(is_tiled, step.subplans))
        for step in plan.steps
    )


def check(f, *args, budget, tolerance=1e-4):
    """Run ``f`` on files and in memory, and return its plan."""
    jitted, files = oz.jit(f, budget=budget), on_disk(args)
    with jax.default_device("cpu"):  # a GPU orders NaNs and repeated updates as it likes
        want = jax.jit(f)(*args)
    assert_same(jitted(*files), want, tolerance)
    plan = jitted.explain(*files)
    assert is_tiled(plan), plan
    return plan


def suggested_budget(error):
    return re.search(r"A budget of (.+) would do", str(error))[1]


def slow(*values):
    """A set of parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
