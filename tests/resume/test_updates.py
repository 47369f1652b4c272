"""Continuing loops that change their carries in place, or keep their data in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.resume.programs import BUDGET, assert_close, bits, data


def additions(x):
    """Adds twice if a turn is repeated on an array that it has already changed."""

    def step(i, a):
        return a.at[jnp.arange(3) * i + jnp.argmax(a[i])].add(1.0)

    return lax.fori_loop(0, 3, step, lax.fori_loop(0, 3, step, x * 2))


def batched_additions(x):
    rows = np.arange(203 * 4).reshape(203, 4) % 50
    return lax.scan(lambda a, at: (a.at[at].add(1.0), a[at[0], 0]), x, rows)


def descent(x):
    return lax.fori_loop(0, 4, lambda _, w: w - jnp.tanh(x @ w) @ x / len(x), jnp.ones(x.shape[1]))


@pytest.mark.slow
@pytest.mark.parametrize("patience", [2, 5])
@pytest.mark.parametrize("f", [additions, batched_additions, descent])
def test_a_loop_goes_on_from_any_save(f, patience, x, tmp_path, interrupter):
    resumable = oz.jit(f, budget=BUDGET, resume=tmp_path / "state")
    attempts = (interrupter.attempt(patience, resumable, x) for _ in range(500))
    result = next(result for result in attempts if result is not None)
    assert bits(result) == bits(oz.jit(f, budget=BUDGET)(x))
    assert_close(result, jax.jit(f)(data()))
