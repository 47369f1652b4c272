import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from outsize import OutsizeError
from outsize.extend import source_line, split_static, trace, transformation, transformation_with_aux

X = np.arange(3, dtype=np.float32)


def predict(params, x, *, shift=0.0):
    return {"y": x * params["w"] + shift, "rest": [x.sum()]}


@transformation
def times(f, factor, *args, **kwargs):
    return factor * f(*args, **kwargs)


@transformation_with_aux
def flattened(f, *args):
    return jax.tree.flatten(f(*args))


@transformation_with_aux
def noting_shape(f, x):
    return f(x), x.shape


def test_debug_info_names_the_function_arguments_and_results():
    info = trace(predict, {"w": 2.0}, X, shift=1.0).debug_info
    assert (info.func_name, info.func_filename) == ("predict", __file__)
    assert info.func_lineno == predict.__code__.co_firstlineno
    assert info.arg_names == ("params['w']", "x", "shift")
    assert info.result_paths == ("result['rest'][0]", "result['y']")


def test_a_program_is_callable_and_checks_its_arguments():
    program = trace(predict, {"w": 2.0}, X)
    np.testing.assert_array_equal(program({"w": 3.0}, X)["y"], 3 * X)
    with pytest.raises(OutsizeError, match=r"params\['w'\] as .*\[\], but was given .*\[3\]"):
        program({"w": X}, X)
    with pytest.raises(OutsizeError, match="structure"):
        program(2.0, X)


@pytest.mark.parametrize(
    "nest", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x)]
)
def test_a_program_keeps_custom_derivatives_beside_high_level_primitives(nest):
    flip = jax.custom_vjp(lambda x: x)
    flip.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    program = trace(lambda x: nest(lambda x: flip(x) * jnp.searchsorted(X, x))(x).sum(), X)
    assert not program.jaxpr.jaxpr.is_high
    np.testing.assert_array_equal(jax.grad(program)(X), -X)


def test_errors_name_the_argument_or_result():
    with pytest.raises(OutsizeError, match=r"params\['w'\] of predict is a str"):
        trace(predict, {"w": "two"}, X)
    with pytest.raises(OutsizeError, match=r"str at result\[1\]"):
        trace(lambda x: (x, "done"), X)
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"params\['w'\]"):
        trace(lambda params: 1 if params["w"] else 0, {"w": 1.0})


def test_every_kind_of_array_shares_one_trace():
    program = trace(jnp.sin, X)
    assert trace(jnp.sin, jnp.ones(3)) is program
    assert trace(jnp.sin, np.ones(3, np.float64)) is program
    assert trace(jnp.sin, jax.ShapeDtypeStruct((3,), np.float32)) is program
    jax.jit(lambda x: np.testing.assert_(trace(jnp.sin, x) is program))(X)
    assert trace(jnp.sin, 1.0) is not trace(jnp.sin, np.float32(1))


def test_symbolic_shapes():
    (n,) = jax.export.symbolic_shape("n")
    program = trace(lambda x: jnp.concatenate([x, x]), jax.ShapeDtypeStruct((n, 3), np.float32))
    assert program.jaxpr.out_avals[0].shape == (2 * n, 3)


def test_high_level_primitives_are_expanded():
    def names(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            for inner in jaxprs_in_params(eqn.params):
                yield from names(inner)

    def outer(table):
        program = trace(lambda x: jnp.searchsorted(table, x) + jnp.nonzero(x, size=3)[0], X)
        assert not any("hi_primitive" in name for name in names(program.jaxpr))
        assert program.debug_info.arg_names == ("x",)
        assert any(__file__ in source_line(eqn) for eqn in program.jaxpr.eqns)
        return program(X)

    np.testing.assert_array_equal(jax.jit(outer)(X), np.searchsorted(X, X) + np.array([1, 2, 0]))


def test_the_cache_follows_the_configuration_and_clear_caches():
    def f(x):
        return x + jnp.zeros(())

    program = trace(f, X)
    with jax.enable_x64(True):
        assert trace(f, X).jaxpr.out_avals[0].dtype == np.float64
    assert trace(f, X) is program
    jax.clear_caches()
    assert trace(f, X) is not program


def test_the_cache_does_not_keep_a_function_alive():
    def f(x):
        return jax.nn.relu(x)

    references = weakref.ref(f), weakref.ref(trace(times(f, 2), X))
    del f
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_an_unhashable_callable_is_traced():
    class Model(list):
        def __call__(self, x):
            return x * self[0]

    assert trace(Model([2.0]), 1.0)(3.0) == 6


@pytest.mark.parametrize("outer", [jax.jit, jax.vmap, lambda f: lambda x: jax.jvp(f, (x,), (x,))[1]])
def test_a_tracer_of_a_finished_trace_is_never_handed_back(outer):
    cell = []

    def scale(x):
        return x * cell[-1]

    def call(w):
        cell.append(w)
        program = trace(scale, 1.0)
        assert any(const is w for const in program.jaxpr.consts)
        assert trace(scale, 1.0) is program
        return program(2.0)

    for w in (X, X + 1):
        np.testing.assert_array_equal(outer(lambda w: call(w))(w), 2 * w)


def test_a_long_lived_tracer_is_a_cache_hit():
    class Lasting(jax.core.Tracer):
        aval = jax.core.ShapedArray((3,), np.dtype("float32"))

        def __init__(self):
            self._trace = jax.core.Trace()

    lasting = Lasting()

    def f(x):
        return jax.lax.add(x, lasting)

    assert trace(f, X).jaxpr.consts[0] is lasting
    assert trace(f, X) is trace(f, X)


def test_transformations_stack_and_compare_equal():
    assert times(times(jnp.sum, 2), 5)(X) == 30
    assert trace(times(times(jnp.sum, 2), 5), X) is trace(times(times(jnp.sum, 2), 5), X)
    assert len({times(jnp.sum, 1), times(jnp.sum, 1), times(jnp.sum, 1.0), times(jnp.max, 1)}) == 3
    assert trace(times(lambda rows: rows, 2), X).debug_info.arg_names == ("rows",)
    with pytest.raises(OutsizeError, match="'factor' of times is a list"):
        times(jnp.sum, [2])


def test_a_rule_that_traces_its_function_hits_the_cache():
    traced = transformation(trace)
    assert traced(jnp.sum)(X) is trace(jnp.sum, X)
    assert traced(times(jnp.sum, 2))(X) is trace(times(jnp.sum, 2), X)


def test_an_auxiliary_output_is_an_error_before_the_call_and_is_restored_on_a_hit():
    first, first_tree = flattened(predict)
    second, second_tree = flattened(predict)
    program = trace(first, {"w": 2.0}, X)
    with pytest.raises(OutsizeError, match=r"flattened\(predict\) was read before"):
        second_tree()
    assert trace(second, {"w": 2.0}, X) is program
    assert first_tree() == second_tree() == jax.tree.structure(predict({"w": 2.0}, X))


def test_a_later_call_does_not_change_a_cached_auxiliary_output():
    f, shape = noting_shape(jnp.cos)
    for size in (2, 5, 2):
        trace(times(f, 2), np.ones(size))
        assert shape() == (size,)
        f(np.ones(7))
        assert shape() == (7,)


def test_an_auxiliary_output_that_no_call_reached():
    skipped = transformation(lambda f, x: x)
    for _ in range(2):
        f, shape = noting_shape(jnp.cos)
        trace(skipped(f), X)
        with pytest.raises(OutsizeError, match="read before"):
            shape()


def test_a_miss_says_which_argument_changed(caplog):
    def f(params, n):
        return params["w"] * n

    def miss(w, n):
        caplog.clear()
        function, args, _ = split_static(f, ({"w": w, "b": X}, n), {}, 1)
        with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING):
            trace(function, *args)
        return "".join(record.getMessage() for record in caplog.records if record.name == "outsize")

    assert "no earlier trace" in miss(X, 2)
    assert miss(X, 2) == ""
    assert miss(X[:2], 2).endswith(": argument params['w'] was float32[3] and is now float32[2]")
    assert miss(X, 3).endswith(": static argument 'n' was 2 and is now 3")
    with jax.default_matmul_precision("highest"):
        assert "configuration" in miss(X, 2)
