"""Reading and changing scales by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.errors import OutsizeError
from outsize.scaled import (
    ScaledArray,
    as_scaled,
    as_unscaled,
    autoscale,
    data_and_scale,
    debug_callback,
    rescale,
)
from tests.scaled.support import E2M1, E4M3, E8M0, F16, INT8, decoded, error, is_scaled, meaning, normal

X = normal(4, 6) * np.float32([[1e-3], [1], [1e3], [5]])


@pytest.mark.parametrize("layout", [{}, {"axis": 1}, {"block": 4}], ids=str)
def test_data_and_scale_are_those_that_are_held(layout):
    x = as_scaled(X, E4M3, **layout)
    data, scale = jax.jit(autoscale(lambda x: data_and_scale(x * -0.3, **layout)))(x)
    np.testing.assert_array_equal(data, -np.asarray(x.data, "f4"))
    np.testing.assert_array_equal(scale, x.scale * 0.3, strict=True)
    data, scale = data_and_scale(x)
    assert scale == x.scale.max()
    np.testing.assert_array_equal(data * scale, meaning(x))


def test_a_value_that_is_not_narrow_has_a_scale_of_one():
    x = as_scaled(X, F16)
    for data, scale in (data_and_scale(2 * decoded(x)), autoscale(lambda x: data_and_scale(x + x))(x)):
        assert scale == 1 and (data == 2 * meaning(x)).all()
    np.testing.assert_array_equal(rescale(X, to=8), X)


@pytest.mark.parametrize(
    ("change", "scale"),
    [
        ({"to": 0.3}, np.float32(0.3)),
        ({"to": np.float32([1, 2, 3, 4, 5, 6])}, np.float32([[1, 2, 3, 4, 5, 6]])),
        ({"to": np.float32([[1, 8]]), "block": 3}, np.float32([[1, 1, 1, 8, 8, 8]])),
        ({"by": 4}, 4 * as_scaled(X, F16).scale),
    ],
)
def test_rescale_rounds_the_data_at_the_new_scale(change, scale):
    x = as_scaled(X, F16)
    data = (decoded(x) / scale).astype(F16)
    for got in (rescale(x, **change), jax.jit(autoscale(lambda x: rescale(x, **change)))(x)):
        np.testing.assert_array_equal(got.data, data)
        np.testing.assert_array_equal(got.layout.spread(got.scale), scale)


def test_a_factor_keeps_the_blocks():
    x = as_scaled(X, E4M3, block=4, scale_dtype=E8M0)
    got = rescale(x, by=np.float32([[2], [4], [2], [1]]))
    np.testing.assert_array_equal(got.scale, np.asarray(x.scale, "f4") * [[2], [4], [2], [1]])
    np.testing.assert_array_equal(meaning(got), meaning(x))
    np.testing.assert_array_equal(meaning(rescale(x, by=np.float32([1, 2] * 3))), meaning(x))


@pytest.mark.parametrize("dtype", [F16, E4M3, INT8, E2M1])
def test_data_that_does_not_fit_never_clips(dtype):
    x = as_scaled(np.float32([[3, 1], [3, 1]]), dtype, axis=1)
    got = meaning(rescale(x, by=np.float32([[0.25], [1]])))
    assert not np.isfinite(got[0, 0]) and got[1].tolist() == [3, 1]


def test_rebalancing_by_a_statistic_of_each_example():
    def balance(row):
        data, _ = data_and_scale(row)
        return rescale(row, by=jnp.abs(data).max())

    x = as_scaled(X, F16, axis=1)
    got = jax.jit(autoscale(jax.vmap(balance)))(x)
    np.testing.assert_array_equal(np.abs(got.data).max(1), 1)
    np.testing.assert_allclose(meaning(got), meaning(x), rtol=1e-3)


def test_what_leaves_is_neither_rounded_nor_scaled():
    x, w = as_scaled(X, E4M3), normal(6, 3)
    plain, scaled = jax.jit(autoscale(lambda x: (as_unscaled({"a": jnp.sin(x)})["a"] @ w, x @ w)))(x)
    assert not is_scaled(plain) and is_scaled(scaled)
    assert error(plain, np.sin(meaning(x)) @ w) < 1e-6


def test_all_of_it_is_differentiable():
    def loss(w, x):
        data, scale = data_and_scale(rescale(rescale(x * w, to=0.125), by=2))
        debug_callback(lambda *_: None, data)
        return as_unscaled(jnp.square(data).sum() * scale**2 + jnp.sin(x * w).sum())

    x, w = as_scaled(normal(4, 6), F16), normal(6)
    want = jax.grad(lambda w, x: jnp.square(x * w).sum() + jnp.sin(x * w).sum())(w, decoded(x))
    assert error(jax.jit(jax.grad(autoscale(loss)))(w, x), want) < 2e-3
    assert error(jax.jit(jax.grad(loss))(w, decoded(x)), want) < 1e-6


def test_inside_the_derivative_of_the_data_is_one_over_the_scale():
    x = ScaledArray(np.ones(3, F16), 8.0)
    got = autoscale(jax.grad(lambda x: data_and_scale(rescale(x, by=2))[0] @ jnp.arange(3.0)))(x)
    np.testing.assert_array_equal(meaning(got), np.arange(3) / 16)


def test_a_callback_sees_scales():
    seen = []

    def f(x):
        def step(_, row):
            debug_callback(
                lambda *args, wide: seen.append((*args, wide)), 4 * row, 1.5, wide=row + 1, ordered=True
            )
            return None, row

        return lax.scan(step, None, x)[1]

    x = as_scaled(X, E4M3, axis=1)
    jax.jit(autoscale(f))(x)
    jax.effects_barrier()
    assert [float(row.scale) for row, *_ in seen] == (4 * x.scale[:, 0]).tolist()
    row, plain, wide = seen[2]
    assert (row.dtype, plain, wide.dtype, wide.scale) == (E4M3, 1.5, np.float32, 1)
    np.testing.assert_array_equal(meaning(row), 4 * meaning(x)[2])


def test_other_callbacks_and_scaled_arguments_are_as_they_were():
    seen, x = [], as_scaled(X, E4M3, axis=1)
    autoscale(lambda x: jax.debug.callback(seen.append, x))(x)
    jax.effects_barrier()
    autoscale(lambda x: debug_callback(seen.append, as_scaled(x, F16, axis=1)))(x)
    jax.effects_barrier()
    autoscale(jax.vmap(lambda row: debug_callback(seen.append, row)))(x)
    jax.effects_barrier()
    assert not is_scaled(seen[0]) and [held.dtype for held in seen[1:]] == [F16] + [E4M3] * 4
    np.testing.assert_array_equal([seen[0], meaning(seen[1])], [meaning(x)] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rescale(x), "one of to="),
        (lambda x: rescale(x, to=1, by=2), "one of to="),
        (lambda x: rescale(x, by=2, block=2), "Leave them out"),
        (lambda x: rescale(x, to=np.ones(4)), r"broadcast to \(4, 6\)"),
        (lambda x: data_and_scale({"x": x}), "not dict"),
        (lambda x: data_and_scale(x, axis=3), "from -2 to 1"),
    ],
)
def test_mistakes_say_what_is_allowed(call, message):
    with pytest.raises(OutsizeError, match=message):
        call(as_scaled(X, F16))
