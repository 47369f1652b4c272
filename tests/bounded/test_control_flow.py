"""Loops, branches, remat and custom derivatives over arrays of dynamic size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.bounded import compress, dynamic
from outsize.errors import OutsizeError, UnsupportedError
from tests.bounded.support import agree_with_numpy, assert_close

X = np.array([2.0, -1.0, 4.0, 0.0, 1.0], "f4")


def test_scan_along_a_dynamic_axis():
    def reference(x, w):
        carry, outputs = 1.0, np.zeros(x.shape)
        for i in reversed(range(len(x))):
            carry, outputs[i] = carry / w + np.log(x[i]).sum(), x[i] * carry
        return outputs + carry

    def program(x, w):
        carry, outputs = lax.scan(lambda c, row: (c / w + jnp.log(row).sum(), row * c), 1.0, x, reverse=True)
        return outputs + carry

    agree_with_numpy(program, reference)


@pytest.mark.slow
def test_scan_with_a_dynamic_carry():
    def program(x, w):
        return lax.fori_loop(0, 2, lambda _, c: jnp.sort(jnp.log(c + w) + x[:, 0]), x[:, 1])

    agree_with_numpy(
        program, lambda x, w: np.sort(np.log(np.sort(np.log(x[:, 1] + w) + x[:, 0]) + w) + x[:, 0])
    )


def test_a_filter_at_each_step():
    def program(x, w):
        return lax.map(lambda row: jnp.log(compress(row >= row[0], row * w)).mean(), x)

    agree_with_numpy(program, lambda x, w: [np.log(row[row >= row[0]] * w).mean() for row in x])


def test_while():
    def reference(x, w):
        while 0 < x.sum() < 40:
            x = x[::-1] * w + x.mean()
        return x

    def program(x, w):
        return lax.while_loop(lambda c: (c.sum() > 0) & (c.sum() < 40), lambda c: c[::-1] * w + c.mean(), x)

    agree_with_numpy(program, reference, gradients=())


def test_while_for_each_entry_ignores_the_padding():
    # On the zeros and negatives that are filtered out, it would never end.
    doubled = jax.vmap(lambda x: lax.while_loop(lambda c: c < 3, lambda c: 2 * c, x))
    assert_close(dynamic(lambda x: doubled(compress(x > 0, x) * 0.75))(X), np.array([3, 3, 3]))


def test_cond_guards_an_empty_selection():
    def program(x, w):
        return lax.cond(jnp.asarray(x.shape[0]) > 0, lambda: x * x.max() * w, lambda: x)

    agree_with_numpy(program, lambda x, w: x * x.max() * w if len(x) else x)


def test_a_filter_in_each_branch():
    def program(x, w):
        big, small = lambda: compress(x[:, 0] > 1, x * w).sum(0), lambda: compress(x[:, 1] < 1, x).sum(0) / w
        return lax.cond(x.sum() > 12, big, small)

    agree_with_numpy(
        program, lambda x, w: x[x[:, 0] > 1].sum(0) * w if x.sum() > 12 else x[x[:, 1] < 1].sum(0) / w
    )


def test_a_size_outlives_the_branch_that_first_used_its_mask():
    @dynamic
    def f(flag, x):
        mask = x > 0
        return lax.cond(flag, lambda: compress(mask, x).sum(), lambda: 1.0) * compress(mask, x)

    assert_close([f(True, X), f(False, X)], [7 * X[X > 0], X[X > 0]])


def test_remat_makes_a_size():
    def program(x, w):
        return jax.checkpoint(lambda x: jnp.log(compress(x[:, 0] > 1, x * w)) ** 2)(x)

    agree_with_numpy(program, lambda x, w: np.log(x[x[:, 0] > 1] * w) ** 2)


def test_library_functions_with_custom_derivatives():
    agree_with_numpy(
        lambda x, w: jax.nn.relu(x - w) + jnp.logaddexp(x, w),
        lambda x, w: np.maximum(x - w, 0) + np.logaddexp(x, w),
    )


@jax.custom_jvp
def with_jvp(x):
    return jnp.round(x)


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), tangents[0] / primals[0] + tangents[0].mean()))


@jax.custom_vjp
def with_vjp(x):
    return jnp.round(x)


with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, g: (g / x + g.mean(),))


@pytest.mark.parametrize("f", [with_jvp, with_vjp], ids=["jvp", "vjp"])
def test_a_custom_derivative_sees_the_true_array(f):
    def loss(x):
        return (f(compress(x > 0, x)) ** 2).sum()

    expected = np.where(X > 0, 2 + 2 * X[X > 0].mean(), 0)
    assert_close(jax.grad(dynamic(loss))(X), expected)
    assert_close(dynamic(jax.grad(loss))(X), expected)
    assert_close(jax.vmap(jax.grad(dynamic(loss)))(np.stack([X, -abs(X)])), np.stack([expected, 0 * X]))


def test_a_check_in_a_branch_not_taken_is_silent_under_vmap():
    @dynamic
    def top(x):
        return lax.cond((x > 0).any(), lambda: compress(x > 0, x).max(), lambda: -1.0)

    assert_close(jax.vmap(top)(np.stack([X, -abs(X)])), np.array([4, -1]))


def test_a_failed_check_ends_a_loop():
    @dynamic
    def forever(x):
        kept = compress(x > 0, x)
        return lax.while_loop(lambda i: kept[i] != 99, lambda i: i + 1, 0)

    with pytest.raises(IndexError, match="true size is 3"):
        forever(X)


def test_ragged_results_of_a_loop_are_refused():
    with pytest.raises(UnsupportedError, match="differs at each step"):
        dynamic(lambda x: lax.map(lambda t: compress(x > t, x), jnp.arange(2.0)).sum())(X)


def test_a_carry_cannot_shrink():
    with pytest.raises(OutsizeError, match="combined with another"):
        dynamic(lambda x: lax.fori_loop(0, 2, lambda i, c: compress(c > i, c), compress(x > 0, x)))(X)
