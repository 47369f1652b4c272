import jax
import numpy as np
import pytest

from outsize import OutsizeError
from outsize.extend import split_static, trace

X = np.arange(3, dtype=np.float32)


def power(x, n, y=1.0, *, mode=1):
    return x**n * y * mode


@pytest.mark.parametrize(
    "args, kwargs",
    [((X, 2), {}), ((X,), {"n": 2}), ((X, 2, 3.0), {"mode": 4}), ((), {"y": 2.0, "x": X, "n": 3})],
)
@pytest.mark.parametrize(
    "argnums, argnames",
    [(None, None), (1, None), (None, "n"), ([1, 2], None), (None, ["n", "mode"]), (1, "mode"), (2, "n")],
)
def test_the_same_arguments_are_static_as_under_jit(args, kwargs, argnums, argnames):
    reference = jax.jit(power, static_argnums=argnums, static_argnames=argnames).trace(*args, **kwargs)
    function, rest, named = split_static(power, args, kwargs, argnums, argnames)
    program = trace(function, *rest, **named)
    assert program.debug_info.arg_names == reference.jaxpr.jaxpr.debug_info.arg_names
    assert program.debug_info.func_name == "power"
    np.testing.assert_allclose(program(*rest, **named), power(*args, **kwargs))
    assert trace(split_static(power, args, kwargs, argnums, argnames)[0], *rest, **named) is program


def test_a_negative_position_counts_from_the_end():
    function, rest, _ = split_static(lambda *args: args[0] * len(args[-1]), (2, "abc"), {}, -1)
    assert (rest, function(*rest)) == ((2,), 6)


def test_equal_values_of_different_types_are_different_programs():
    def dtype(n):
        return trace(split_static(as_array, (n,), {}, 0)[0]).jaxpr.out_avals[0].dtype

    def as_array(n):
        return jax.numpy.asarray(n)

    assert [dtype(n) for n in (1, 1.0, True, (1,), (1.0,))] == [
        "int32",
        "float32",
        "bool",
        "int32",
        "float32",
    ]


@pytest.mark.parametrize(
    "args, argnums, argnames, message",
    [
        ((X, [2]), 1, None, "'n' of power is a list, which is not hashable"),
        ((X, 2), None, "x", "'x' of power is a ndarray"),
        ((X, 2), 3, None, "takes 3 positional arguments"),
        ((X, 2), None, "m", "'m', which power does not take"),
        ((X, 2), "n", None, "must be an integer"),
        ((X, 2), None, 1, "must be a string"),
    ],
)
def test_errors(args, argnums, argnames, message):
    with pytest.raises(OutsizeError, match=message):
        split_static(power, args, {}, argnums, argnames)
