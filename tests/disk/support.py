import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz

BUDGET = 256 * 1024
LARGE = (3001, 24)  # more than the budget, and no multiple of a tile


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def disk(shape, seed=0):
    return oz.DiskArray.from_numpy(normal(shape, seed))


def values(x):
    return np.asarray(x.to_memmap() if isinstance(x, oz.DiskArray) else x)


def in_memory(f, *args):
    """What JAX gives with the mode off and every array loaded."""
    with jax.core.eval_context():
        return jax.jit(f)(*jax.tree.map(lambda x: jnp.asarray(values(x)), args))


def assert_close(got, expected, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = values(a), values(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).max(initial=0))


def check(f, *args):
    """``f`` on arrays of any kind, once it is seen to agree with in-memory JAX."""
    got = f(*args)
    assert_close(got, in_memory(f, *args))
    return got


def is_lazy(x):
    return "not computed" in repr(x)
