"""Updates of parts of a large array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import check, normal, on_disk


def rows_added(x):
    for i in range(40):
        x = x.at[7 * i].add(1.0)
    return x


def overlapping(x):
    for i in range(12):
        x = x.at[3 * i : 3 * i + 9, i:].set(x[i : i + 9, i:] * 2)
    return x


def clamped(x):
    for start in (-5, 10**6, 17, 18, 16):
        x = lax.dynamic_update_slice(x, x[:4, :50] + start % 7, (jnp.int32(start), jnp.int32(start)))
    return x, x.sum(0)


def both_versions(x):
    old = x.at[1].set(1).at[2].set(2).at[3].set(3)
    return old, old.at[2].add(5).at[900].set(old[1])


@pytest.mark.slow
@pytest.mark.parametrize("f", [rows_added, overlapping, clamped, both_versions])
def test_a_chain_of_updates_matches_jax(f):
    check(f, normal(1000, 100), budget="128KiB")


@pytest.mark.slow
def test_the_gradient_of_a_chain_of_updates_matches_jax():
    check(jax.grad(lambda x: jnp.sin(overlapping(x)).sum()), normal(1000, 100) / 1000, budget="128KiB")


def test_a_chain_of_updates_is_one_copy():
    plan = oz.jit(rows_added, budget="1GiB").explain(jax.ShapeDtypeStruct((10**6, 1000), "float32"))
    assert plan.bytes_read + plan.bytes_written < 2.01 * 4e9


def test_the_plan_counts_the_copy_of_a_carry():
    def swept(u):
        return lax.fori_loop(0, 5, lambda i, u: u.at[i].add(u[i + 1]), u)

    x = normal(2000, 100)
    measured = oz.jit(swept, budget="128KiB").profile(on_disk(x))
    np.testing.assert_allclose(measured.result, jax.jit(swept)(x))
    assert measured.plan.bytes_written == measured.bytes_written >= x.nbytes
