"""Loops and branches whose course is known beforehand, or need not be waited for."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engine.test_loop_batching import IDS, W, X, descend, profile


@pytest.mark.sampled(1)
@pytest.mark.parametrize("stages", [3, 0, 5])
def test_a_stage_of_a_step_does_not_copy_the_others(stages):
    weights = np.tril(np.ones((5, 5), np.float32), -1) / 4

    def step(y):
        def stage(state):
            i, slopes = state
            at = y + jnp.tensordot(jnp.asarray(weights)[i], slopes, 1)
            return i + 1, slopes.at[i].set(at.mean() - jnp.tanh(at))

        _, slopes = lax.while_loop(lambda state: state[0] < stages, stage, (0, jnp.zeros((5, *y.shape))))
        return (y + slopes.sum(0)).sum(0)

    measured = profile(step, X, budget="1MiB")
    # One copy of all five slopes for each stage would be 5 * stages.
    assert measured.bytes_written <= 2 * stages * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("is_known", [True, False])
def test_a_while_loop_that_counts_is_batched_like_a_scan(is_known):
    def f(x):
        def step(state):
            return state[0] + 2, descend(state[1], x[jnp.asarray(IDS)[state[0] // 2]])

        end = 199 if is_known else 9 + jnp.argmax(x[0])
        return lax.while_loop(lambda state: state[0] < end, step, (0, W))

    assert ("while" in repr(profile(f, X).plan)) != is_known


def test_a_branch_that_is_known_is_not_driven():
    measured = profile(lambda x: lax.cond(jnp.int32(2) > 1, jnp.sin, jnp.cos, x * 2).sum(), X)
    assert (measured.bytes_read, measured.bytes_written) == (X.nbytes, 0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("threshold", [0.0, 99.0])
def test_a_gradient_in_a_branch_shares_the_read_of_the_loss(threshold):
    def f(x):
        errors = jnp.tanh(x @ W)
        return lax.cond((errors**2).mean() > threshold, lambda: W - errors @ x / len(x), lambda: W * 2)

    assert profile(f, X).bytes_read == X.nbytes


@pytest.mark.sampled(1)
@pytest.mark.parametrize("first", [np.nan, 1.0])
def test_a_total_shares_the_read_of_its_guard(first):
    def f(x):
        return (lax.select(jnp.isfinite(x).all(), x, jnp.full_like(x, 0.5)) ** 2).sum(0)

    x = X.copy()
    x[0, 0] = first
    assert profile(f, x).bytes_read == X.nbytes
