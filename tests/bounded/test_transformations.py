"""BoundedArray, and JAX's transformations around and inside dynamic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.bounded import BoundedArray, compress, dynamic
from outsize.errors import OutsizeError
from tests.bounded.support import assert_close

X = np.array([2.0, -1.0, 4.0, 0.0, 1.0], "f4")
BATCH = np.stack([X, -X, -abs(X)])


@dynamic
def logs(x):
    return jnp.log(compress(x > 0, x))


def test_a_result_is_packed_and_padded_with_zeros():
    result = jax.jit(logs)(X)
    assert (result.shape, result.dtype, result.ndim) == ((3,), np.float32, 1)
    assert {axis: int(size) for axis, size in result.sizes.items()} == {0: 3}
    assert_close([result.data, result.to_array()], [np.log([2, 4, 1, 1, 1]), np.log([2, 4, 1])])


def test_it_is_traced_once_whatever_the_sizes():
    calls = []
    f = dynamic(lambda x: calls.append(1) or compress(x > 0, x))
    assert [f(row).shape for row in BATCH] == [(3,), (1,), (0,)]
    assert len(calls) == 1


def test_results_can_be_passed_in_again():
    pair = jax.jit(dynamic(lambda x: {"a": compress(x > 0, x), "b": compress(x > 0, -x)}))(X)
    combine = dynamic(lambda pair, *, scale: (pair["a"] - pair["b"]).mean() * scale)
    assert_close([combine(pair, scale=3), jax.jit(combine)(pair, scale=3)], [14, 14])
    with pytest.raises(OutsizeError, match=r"\['a'\].*\['b'\].*second is 1"):
        combine({"a": pair["a"], "b": logs(-X)}, scale=1)


def test_the_padding_of_an_argument_never_leaks():
    data = np.array([[1, 2, np.nan], [np.inf, 0, 0]], "f4")
    total = dynamic(lambda x: jnp.log(x).mean())
    assert_close(total(BoundedArray(data, (1, 2))), np.log(2) / 2)
    gradient = jax.grad(lambda data: total(BoundedArray(data, (1, 2))))(data)
    assert_close(gradient, np.array([[0.5, 0.25, 0], [0, 0, 0]]))


@pytest.mark.parametrize("shape", [(6,), (-1,), (2, 2), (1.5,)])
def test_a_shape_must_fit_the_data(shape):
    with pytest.raises(OutsizeError):
        BoundedArray(X, shape)


def test_leaves_may_be_anything():
    result = logs(X)
    for leaf in (None, object(), jax.ShapeDtypeStruct((), int)):
        assert jax.tree.structure(result).unflatten([leaf, leaf]).data is leaf
    abstract = jax.eval_shape(logs, X)
    assert (abstract.data.shape, abstract.sizes[0].shape) == ((5,), ())


def test_vmap_gives_each_example_its_own_size():
    expected = [np.log(row[row > 0]) for row in BATCH]
    ragged = jax.vmap(logs)(BATCH)
    assert_close(ragged.to_list(), expected)
    assert_close(jax.vmap(jax.vmap(logs))(BATCH[None]).to_list(), [expected])
    assert_close(jax.vmap(dynamic(jnp.sum))(ragged), np.array([each.sum() for each in expected]))
    for misuse in (BoundedArray.to_array, dynamic(jnp.sum)):
        with pytest.raises(OutsizeError, match="its own size"):
            misuse(ragged)


def test_vmap_inside():
    shared = dynamic(lambda x: jax.vmap(lambda row: compress(x[0] > 0, row), out_axes=1)(x))
    assert_close(shared(BATCH), BATCH[:, X > 0].T)
    own = dynamic(lambda x: jax.vmap(dynamic(lambda row: compress(row > 0, row).sum()))(x))
    assert_close(own(BATCH), np.array([7, 1, 0]))


def test_a_dynamic_function_is_a_helper_of_another():
    assert_close(dynamic(lambda x: dynamic(jnp.exp)(logs(x)) + compress(x > 0, x))(X), 2 * X[X > 0])


def test_forward_mode_around_and_inside():
    def f(x):
        return jnp.log(compress(x > 0, x))

    direction, expected = np.arange(5, dtype="f4"), np.array([0, 0.5, 4])
    value, tangent = jax.jvp(logs, (X,), (direction,))
    assert_close(BoundedArray(tangent.data, value.shape), expected)
    with pytest.raises(OutsizeError, match="does not know its sizes"):
        tangent.to_array()
    assert_close(jax.linearize(logs, X)[1](direction).data[:3], expected)
    assert_close(dynamic(lambda x, v: jax.jvp(f, (x,), (v,))[1])(X, direction), expected)
    assert_close(dynamic(lambda x, v: jax.linearize(f, x)[1](v))(X, direction), expected)


def test_second_derivatives():
    def f(w, x):
        return jnp.log(jax.nn.relu(compress(x > 0, x)) * w).mean()

    for hessian in (jax.hessian(dynamic(f), (0, 1)), dynamic(jax.hessian(f, (0, 1)))):
        (by_w, _), (_, by_x) = hessian(2.0, X)
        assert_close([by_w, by_x], [-0.25, np.diag([-1 / 12, 0, -1 / 48, 0, -1 / 3])])


def test_trimming_under_jit_says_what_to_do():
    with pytest.raises(OutsizeError, match=r"outside jax\.jit"):
        jax.jit(lambda x: logs(x).to_array())(X)


def test_with_64_bits():
    with jax.enable_x64():
        result = dynamic(lambda x: (kept := compress(x > 0, x))[jnp.argsort(kept)][1:] / kept.size)(
            X.astype("f8")
        )
        assert result.dtype == np.float64
        assert_close(result, np.array([2, 4]) / 3, 1e-12)


def test_strings_and_flags_stay_python_values():
    f = dynamic(lambda x, how, *, negate: getattr(jnp, how)(compress(x > 0, -x if negate else x)))
    assert_close([f(X, "sum", negate=True), f(X, "max", negate=False)], [-7, 4])


def test_a_shape_can_be_returned():
    assert_close(dynamic(lambda x: compress(x[0] > 0, x, axis=-1).shape)(BATCH), (3, 3))


@pytest.mark.slow
def test_no_tracer_outlives_its_trace():
    def loss(x):
        return lax.map(lambda row: jax.nn.relu(compress(row > 0, row)).sum(), x).sum()

    with jax.checking_leaks():
        assert_close(jax.grad(dynamic(loss))(BATCH), (BATCH > 0).astype("f4"))
