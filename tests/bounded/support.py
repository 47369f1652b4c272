"""Seeded inputs, and references that use NumPy alone."""

import jax
import numpy as np

from outsize.bounded import BoundedArray

ROWS = 7


def masks(least=0):
    """One mask that keeps each number of rows from ``least`` up, in seeded random places."""
    rng = np.random.default_rng(0)
    return [rng.permutation(ROWS) < kept for kept in range(least, ROWS + 1)]


def poisoned(mask, seed, columns=3):
    """Positive rows where ``mask`` holds, and elsewhere values that would show if they leaked."""
    rng = np.random.default_rng(seed)
    good = rng.uniform(0.5, 2.0, (len(mask), columns))
    bad = rng.choice([np.nan, np.inf, -np.inf, 0.0, -1e30], good.shape)
    return np.where(mask[:, None], good, bad).astype(np.float32)


def trimmed(tree):
    """The leaves of a result, without padding."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, BoundedArray))
    return [np.asarray(leaf) for leaf in leaves]


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = trimmed(actual), trimmed(expected)
    assert [a.shape for a in actual] == [e.shape for e in expected]
    for a, e in zip(actual, expected):
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)


def differences(f, x, step=1e-6):
    """The gradient of a NumPy function, by central differences in float64."""
    x, gradient = np.asarray(x, np.float64), np.zeros(np.shape(x))
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = step
        gradient[index] = (f(x + nudge) - f(x - nudge)) / (2 * step)
    return gradient


def primitives_of(f, *args):
    """The names of the primitives that ``f`` traces to, at any depth."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from names(inner)

    return set(names(jax.make_jaxpr(f)(*args)))
