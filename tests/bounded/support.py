"""Seeded inputs, and references that use NumPy alone."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from outsize.bounded import BoundedArray, compress, dynamic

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


def agree_with_numpy(program, reference, least=0, gradients=("outside", "inside")):
    """Compare ``program(rows, w)`` on filtered rows with ``reference`` on trimmed ones, at every size."""

    def filtered(mask, table, w):
        return program(compress(mask, table), w)

    def weighted(xp, result):
        # Weights that differ, so that a gradient which reaches the wrong entry shows.
        return (xp.sin(result).ravel() * (1 + xp.arange(result.size) % 3)).sum()

    def loss(*args):
        return weighted(jnp, filtered(*args))

    derivatives = {"outside": jax.grad(dynamic(loss), (1, 2)), "inside": dynamic(jax.grad(loss, (1, 2)))}
    run = jax.jit(lambda *args: (dynamic(filtered)(*args), [derivatives[key](*args) for key in gradients]))
    for seed, mask in enumerate(masks(least)):
        table, w = poisoned(mask, seed), 1.25
        rows = table[mask].astype(np.float64)
        value, found = run(mask, table, w)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Means of nothing.
            expected = np.asarray(reference(rows, w))
            assert_close(value, expected)
            if not gradients or not np.isfinite(expected).all():
                continue
            by_table = np.zeros(table.shape)
            by_table[mask] = differences(lambda r, w=w: weighted(np, np.asarray(reference(r, w))), rows)
            by_w = differences(lambda v, rows=rows: weighted(np, np.asarray(reference(rows, v))), w)
        for gradient in found:
            assert_close(gradient, (by_table, by_w), 2e-3)
