"""Mutable arrays, typed keys and batched loops inside a function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import assert_same, check, normal, on_disk


def indexed(x):
    total = jax.new_ref(jnp.zeros((6, 3)))
    total[1:3, 0] += x.sum()
    total[jnp.array([0, 4])] = x[:2]
    total[jax.ds(x.argmax() % 4, 2), 1] = x.max(0)[:2]
    jax.ref.addupdate(total, 5, x.mean(0))
    total.at[::2][1, 2] = x.min()
    return total.at[0][1], jax.ref.freeze(total)


def in_control_flow(x):
    total, turns = jax.new_ref(jnp.zeros((4, 3))), jax.new_ref(jnp.int32(0))

    def add(i, _):
        total[i] += (x * i).sum(0)

    def double(left):
        total[...] *= 2
        turns[...] += 1
        return left - 1

    lax.fori_loop(0, 4, add, None)
    lax.while_loop(lambda left: (left > 0) & (turns[...] < 3), double, 5)
    lax.cond(x.sum() > 0, lambda: add(1, None), lambda: jax.jit(add)(2, None))
    return total[...], turns[...]


def in_a_body(x):
    def turn(_, y):
        mean = jax.new_ref(y.mean(0))
        mean[0] = 0.0
        return y - mean[...]

    return lax.fori_loop(0, 2, turn, x)


def large(x):
    y = jax.new_ref(x)
    y[5] = y[6] + 1
    y[...] *= 2
    return y[...]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("f", [indexed, in_a_body, large])
def test_a_function_may_make_references(f):
    check(f, normal(6000, 3), budget=32768)


def test_references_in_control_flow():
    # jax.jit of JAX 0.10 misses that the loop's condition reads a reference, so NumPy is the reference.
    x = normal(6000, 3)
    want = 8 * np.arange(4)[:, None] * x.sum(0)
    row = 1 if x.sum() > 0 else 2
    want[row] += row * x.sum(0)
    total, turns = oz.jit(in_control_flow, budget=32768)(on_disk(x))
    np.testing.assert_allclose(total, want, rtol=1e-4)
    assert turns == 3


def test_references_under_plain_jit():
    x = normal(6000, 3)
    with oz.memory_budget(32768):
        assert_same(jax.jit(indexed)(on_disk(x)), jax.jit(indexed)(x))


def test_a_reference_from_outside_is_refused():
    total = jax.new_ref(jnp.zeros(3))
    with pytest.raises(oz.UnsupportedError, match="Only arrays"):
        oz.jit(lambda x: x.sum(0) + total[...], budget=32768)(on_disk(normal(6000, 3)))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_come_back_from_a_call_on_a_disk_array(impl):
    step = jax.jit(lambda key, x: (key, jax.random.split(key, 3), x.sum(0)))
    key, x = jax.random.key(0, impl=impl), normal(6000, 3)
    with oz.memory_budget(32768):
        same, split, _ = step(key, on_disk(x))
    assert same == key and (split == jax.random.split(key, 3)).all()


def halved(row):
    return lax.while_loop(
        lambda state: state[1].max() > 1, lambda state: (state[0] + 1, state[1] / 2), (0, row)
    )


@pytest.mark.parametrize("f", [jax.vmap(halved), jax.vmap(jax.vmap(halved))])
def test_each_lane_of_a_mapped_while_loop_ends_in_its_own_time(f):
    check(f, np.abs(normal(3000, 2, 2)) * 20, budget=32768, tolerance=0)


@pytest.mark.slow
def test_a_mapped_solver_shares_a_large_matrix():
    a = normal(150, 150) / 60
    solve = jax.vmap(lambda a, b: jax.scipy.sparse.linalg.cg(a, b)[0], (None, 0))
    check(solve, a + a.T + np.eye(150, dtype=np.float32), normal(3, 150), budget=65536)
