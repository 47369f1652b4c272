"""The interpreter, dead-code elimination and partial evaluation, through every kind of nesting."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr, jaxprs_in_params

from outsize import OutsizeError
from outsize.extend import Interpreter, dce, partial_eval, trace

X, Y = np.float32([0.1, 0.2, 0.3]), np.float32([1, 2, 3])
TABLE = np.float32([4, 5, 6])

# Each applies a function from a pair to a pair, in some nested jaxpr.
NESTINGS = {
    "plain": lambda f, x, y: f(x, y),
    "jit": lambda f, x, y: jax.jit(f)(x, y),
    "remat": lambda f, x, y: jax.checkpoint(f)(x, y),
    "scan": lambda f, x, y: lax.scan(lambda c, _: (f(*c), None), (x, y), length=3)[0],
    "rows": lambda f, x, y: lax.scan(lambda c, r: (c + 1, f(r[0] + c, r[1])), 0.0, (x, y), reverse=True)[1],
    "cond": lambda f, x, y: lax.cond(TABLE[0] > 0, f, lambda x, y: (x, y), x, y),
    "while": lambda f, x, y: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(*c[1])), (0, (x, y)))[
        1
    ],
    "platform": lambda f, x, y: lax.platform_dependent(x, y, tpu=lambda x, y: (x, y), default=f),
}


def primitives(jaxpr):
    inner = [primitives(j) for eqn in jaxpr.eqns for j in jaxprs_in_params(eqn.params)]
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*inner)


def nested(nesting, first=jnp.sin):
    def f(x, y):
        a, b = NESTINGS[nesting](lambda x, y: (first(x), jnp.tanh(y) * x), x, y)
        return a, b + TABLE

    return f


class SinToCos(Interpreter):
    pass


@SinToCos.rule(lax.sin_p)
def _(interpreter, eqn, x):
    return jnp.cos(x)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_rules_reach_into_nested_jaxprs(nesting):
    results = SinToCos().run(trace(nested(nesting), X, Y).jaxpr, X, Y)
    np.testing.assert_allclose(results, nested(nesting, jnp.cos)(X, Y), rtol=1e-6)


def test_a_loop_whose_lanes_end_at_different_turns():
    def repeated(f):
        def loop(x, turns):
            return lax.while_loop(lambda c: c[0] < turns, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]

        return jax.vmap(loop)

    (result,) = SinToCos().run(trace(repeated(jnp.sin), X, Y).jaxpr, X, Y)
    np.testing.assert_allclose(result, repeated(jnp.cos)(X, Y), rtol=1e-6)


def test_rules_belong_to_one_subclass_and_its_children():
    class Child(SinToCos):
        pass

    Child.rule("cos")(lambda interpreter, eqn, x: x)
    assert (set(Interpreter.rules), set(SinToCos.rules), set(Child.rules)) == (set(), {"sin"}, {"sin", "cos"})


@pytest.mark.parametrize("nesting", ["plain", "jit", "remat", "scan", "rows", "cond"])
def test_dce_reaches_into_nested_jaxprs(nesting):
    pruned = dce(trace(nested(nesting), X, Y), [True, False])
    check_jaxpr(pruned.jaxpr.jaxpr)
    assert "tanh" not in primitives(pruned.jaxpr)
    assert not pruned.jaxpr.consts
    assert (pruned.debug_info.arg_names, pruned.debug_info.result_paths) == (("x", "y"), ("result[0]",))
    np.testing.assert_allclose(pruned(X, Y), nested(nesting)(X, Y)[:1], rtol=1e-6)


def test_dce_keeps_effects_and_the_constants_in_use():
    def f(x):
        jax.debug.callback(seen.append, x.sum())
        return x * Y, x + TABLE

    seen = []
    np.testing.assert_array_equal(dce(trace(f, X), (False, True))(Y), [Y + TABLE])
    jax.effects_barrier()
    assert seen == [6]


@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_halves_of_a_partial_evaluation_make_the_whole(nesting):
    program = trace(nested(nesting), X, Y)
    expected = nested(nesting)(X, Y)
    for unknown in itertools.product([False, True], repeat=2):
        split = partial_eval(program, unknown)
        check_jaxpr(split.known.jaxpr.jaxpr)
        check_jaxpr(split.unknown.jaxpr.jaxpr)
        first = split.known(*[x for x, flag in zip((X, Y), unknown) if not flag])
        count = len(first) - len(split.residuals)
        second = split.unknown(*first[count:], *itertools.compress((X, Y), unknown))
        results = [(second if flag else first).pop(0) for flag in split.unknown_outputs]
        np.testing.assert_allclose(results, expected, rtol=1e-6)
        assert split.unknown_outputs == (unknown[0], any(unknown))


def test_partial_evaluation_finds_the_fixed_point_of_a_scan():
    def f(a, b, c, d):
        return lax.scan(lambda s, _: ((s[0], s[0], s[1], jnp.sin(s[3])), None), (a, b, c, d), length=4)[0]

    split = partial_eval(trace(f, X, X, X, X), [True, False, False, False])
    assert split.unknown_outputs == (True, True, True, False)
    assert "sin" in primitives(split.known.jaxpr) - primitives(split.unknown.jaxpr)
    assert split.known.debug_info.arg_names == ("b", "c", "d")


def test_the_wrong_number_of_flags():
    program = trace(nested("plain"), X, Y)
    with pytest.raises(OutsizeError, match=r"used_outputs has 1 .* result\[0\], result\[1\]"):
        dce(program, [True])
    with pytest.raises(OutsizeError, match=r"unknown_inputs has 3 .* x, y"):
        partial_eval(program, [True] * 3)
