"""References and measures that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from outsize.scaled import autoscale
from outsize.scaled.array import is_scaled

ON_CPU = jax.default_backend() == "cpu"  # elsewhere, some narrow operands must be widened
F16, BF16, INT8 = jnp.float16, jnp.bfloat16, jnp.int8
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
E2M1, INT4, E8M0 = jnp.float4_e2m1fn, jnp.int4, jnp.float8_e8m0fnu
# The largest relative error of one rounding; for int8, relative to the largest value.
ROUNDING = {F16: 2.0**-11, BF16: 2.0**-8, E4M3: 2.0**-4, E5M2: 2.0**-3, INT8: 1 / 127}


def normal(*shape, size=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * size).astype(np.float32)


def meaning(x):
    """``data * scale`` in NumPy's float64."""
    if not is_scaled(x):
        return np.asarray(x)
    scale = np.asarray(x.scale, np.float64)
    if x.block and scale.ndim and scale.shape[x.axis] > 1:
        scale = np.take(scale, np.arange(x.shape[x.axis]) // x.block, x.axis)
    return np.asarray(x.data).astype(np.float64) * scale


def rounded(x, dtype, axis=None):
    """``x`` rounded by NumPy and ml_dtypes, under the least power of two that makes it fit."""
    x, is_integer = np.asarray(x, np.float64), jnp.issubdtype(dtype, jnp.integer)
    largest = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    magnitude = np.abs(x).max(axis, keepdims=True)
    scale = 2 ** np.ceil(np.log2(np.where(magnitude, magnitude, largest) / largest))
    data = np.rint(x / scale) if is_integer else (x / scale).astype(dtype).astype(np.float64)
    return (data * scale).astype(np.float32)


def decoded(tree):
    return jax.tree.map(lambda x: meaning(x).astype("f4") if is_scaled(x) else x, tree, is_leaf=is_scaled)


def error(got, want):
    """The largest relative error, in the 2-norm, of any leaf."""
    errors = []
    for a, b in zip(jax.tree.leaves(got, is_leaf=is_scaled), jax.tree.leaves(want), strict=True):
        a, b = meaning(a).astype(np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        errors.append(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))
    return np.max(errors)


def check(f, *args, within):
    """Compare ``autoscale(f)`` with ``f`` in float32, and return the former's result."""
    got = jax.jit(autoscale(f))(*args)
    assert error(got, jax.jit(f)(*decoded(args))) <= within
    return got


def equations(f, *args):
    """Every equation of ``f``, at any depth."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(f)(*args).jaxpr))


def operand_dtypes(name, f, *args):
    return [tuple(v.aval.dtype for v in e.invars) for e in equations(f, *args) if e.primitive.name == name]


def measures(f, *args):
    """Whether ``f`` looks for a largest magnitude."""
    return bool(operand_dtypes("reduce_max", f, *args))
