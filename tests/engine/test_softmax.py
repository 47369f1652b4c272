"""Sums over a softmax, which share a read with its maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine.helpers import check, normal

BUDGET = "128KiB"


def awkward_columns():
    """Columns that are ordinary, far from zero, or hold infinities and NaNs in one tile or throughout."""
    x = 3 * normal(9_001, 10)
    x[:, 1] -= 1000
    x[:6000, 1] = -np.inf
    x[:, 2] = -np.inf
    x[7000, 3] = np.inf
    x[[5, 8000], 4] = np.inf
    x[4000, 5] = np.nan
    x[:, 6] += 1000
    return x


def mask_of(x):
    keep = normal(*x.shape, seed=1) > -0.5
    keep[:, 7] = False
    keep[:5000, 8] = False
    keep[4000, 5] = False
    return keep


def by_hand(x, w, keep):
    return jnp.exp(x - x.max(0)).sum(0)


def masked_by_hand(x, w, keep):
    peak = jnp.max(x, 0, where=keep, initial=-jnp.inf)
    return jnp.where(keep, jnp.exp(x - peak) * w, 0).sum(0)


def boltzmann_mean(x, w, keep):
    weights = jnp.exp(-0.5 * (x - x.min(0)))
    return (weights * w).sum(0) / weights.sum(0)


STATISTICS = {
    "logsumexp": lambda x, w, keep: jax.nn.logsumexp(x, 0) / 100,
    "signed": lambda x, w, keep: jax.scipy.special.logsumexp(x, 0, b=w * keep, return_sign=True),
    "where": lambda x, w, keep: jax.nn.logsumexp(x, 0, b=abs(w), where=keep, keepdims=True) / 100,
    "mean": lambda x, w, keep: (jax.nn.softmax(x, 0, where=keep) * w).sum(0),
    "product": lambda x, w, keep: jax.nn.softmax(x, 0, where=keep).T @ w[:, :3],
    "einsum": lambda x, w, keep: jnp.einsum("nd,nc->dc", w, jax.nn.softmax(x, 0)),
    "mapped": lambda x, w, keep: jax.vmap(lambda a, b: jax.nn.softmax(a) @ b, 1)(x, w),
    "by_hand": by_hand,
    "masked_by_hand": masked_by_hand,
    "boltzmann": boltzmann_mean,
    "temperature": lambda x, w, keep: jnp.exp((x - x.max(0)) / jnp.float32(2.5)).sum(0),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_of_a_softmax_take_one_read(name):
    x = awkward_columns()
    plan = check(STATISTICS[name], x, normal(*x.shape, seed=2), mask_of(x), budget=BUDGET)
    assert len(plan.passes) == 1, plan


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2), ("float16", 4e-3)])
@pytest.mark.parametrize("f", [jax.nn.softmax, jax.nn.log_softmax, jax.grad(jax.nn.logsumexp)])
def test_a_long_softmax_takes_two_reads(f, dtype, tolerance):
    x = (2 * normal(70_001)).astype(jnp.dtype(dtype))
    assert check(f, x, budget=BUDGET, tolerance=tolerance).bytes_read <= 2 * x.nbytes


@pytest.mark.slow
def test_weights_that_wait_for_the_softmax_stay_right():
    def entropy(x):
        return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum()

    x = normal(70_001)
    assert check(entropy, x, budget=BUDGET).bytes_read <= 2 * x.nbytes
