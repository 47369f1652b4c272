"""Resources never change the answer: programs against nested vmap, in values and gradients."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from outsize import UnsupportedError
from outsize.named import SerialLoop, xmap

RESOURCES = {
    "none": (None, {}),
    "loop": (None, {"i": SerialLoop(3)}),
    "loops": (None, {"i": (SerialLoop(2), SerialLoop(2)), "j": SerialLoop(3)}),
    "auto": (AxisType.Auto, {"i": "x", "j": "y"}),
    "explicit": (AxisType.Explicit, {"j": ("x", "y")}),
    "auto and loop": (AxisType.Auto, {"i": ("x", SerialLoop(2)), "j": "y"}),
    "explicit and loop": (AxisType.Explicit, {"i": "x", "j": (SerialLoop(3), "y")}),
}


def mesh_of(axis_type):
    if axis_type is None:
        return contextlib.nullcontext()
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2))


def rotate(x, name):
    size = lax.axis_size(name)
    return lax.ppermute(x, name, [(k, (k + 1) % size) for k in range(size)])


def gathered_max(x, name):
    """JAX cannot differentiate pmax, and under jit the gradient of its max can lose the winner."""
    rows = lax.all_gather(x, name)
    return jnp.sum(rows * jax.nn.one_hot(rows.argmax(0), len(rows), axis=0), 0)


def extremes(x, y, w, reference=False):
    pmax, pmin = (
        (gathered_max, lambda x, name: -gathered_max(-x, name)) if reference else (lax.pmax, lax.pmin)
    )
    a = y - pmax(jnp.sin(x) * w, "i")
    b = x * pmin(a, "j")
    return rotate(jnp.cos(b), "j") + x, lax.psum(b * y, "i")


def sums(x, y, w, reference=False):
    a = x * lax.psum(jnp.tanh(y * w), ("i", "j")) / 9
    b = lax.scan(lambda c, r: (jnp.sin(c * r) + lax.pmean(c, ("i", "j")), c[0]), a, y)[1]
    return jnp.cumsum(lax.all_gather(b, "i"), 0)[lax.axis_index("i")], lax.psum(a * y, "i")


def value_and_gradients(f, args):
    def loss(*args):
        results = f(*args)
        return sum(jnp.sin(x + 1).sum() for x in jax.tree.leaves(results)), results

    return jax.jit(jax.grad(loss, range(len(args)), has_aux=True))(*args)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4 * max(1, np.abs(b).max()))


@functools.cache
def nested_vmap_of(program):
    """Arguments, and what is expected of them."""
    i, j = (8, 14) if program is extremes else (12, 4)  # 14 leaves a short last chunk, which compiles apart
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape).astype(np.float32) for shape in [(j, 3, i), (j, 3), (3,)]]
    over_i = jax.vmap(functools.partial(program, reference=True), (1, None, None), (0, None), "i")
    return args, value_and_gradients(jax.vmap(over_i, (0, 0, None), (2, 0), "j"), args)


# Each collective meets a loop, a mesh and both together, and both types of mesh axis.
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "program, kind",
    [(extremes, kind) for kind in ("none", "loops", "auto", "explicit and loop")]
    + [(sums, kind) for kind in ("loop", "explicit", "auto and loop")],
)
def test_two_names_match_nested_vmap(program, kind):
    args, expected = nested_vmap_of(program)
    axis_type, resources = RESOURCES[kind]
    in_axes, out_axes = (["j", None, "i"], {0: "j"}, {}), ({0: "i", 2: "j"}, ["j", ...])
    with mesh_of(axis_type):
        actual = value_and_gradients(xmap(program, in_axes, out_axes, axis_resources=resources), args)
    assert_close(actual, expected)


@jax.custom_vjp
def summed_cotangent(x):
    return x


summed_cotangent.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "i"),))


@jax.custom_jvp
def steep_total(x):
    return lax.psum(x, "i")


steep_total.defjvp(lambda x, t: (steep_total(*x), 3 * lax.pmean(*t, "i")))


@jax.custom_vjp
def flip(x):
    return x


flip.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def centre(x):
    return x - lax.pmean(x, "i")


def standardise(x):
    centred = centre(x)
    return centred * lax.rsqrt(lax.pmean(centred**2, "i"))


PROGRAMS = {
    "standardise": lambda x: standardise(jnp.exp(x)),
    "jit": lambda x: jax.jit(centre)(x * x),
    "checkpoint": lambda x: jax.checkpoint(centre)(x * x),
    "cond": lambda x: lax.cond(lax.psum(x[0] ** 2, "i") > 0, centre, jnp.sin, x * x),
    "index in a varying cond": lambda x: lax.cond(x[0] > 0, lambda: x * lax.axis_index("i"), lambda: x),
    "carry that comes to vary": lambda x: lax.fori_loop(
        0, 3, lambda k, c: lax.pmean(c, "i") + k * x, jnp.ones(7)
    ),
    "inner gradient": jax.grad(lambda x: jnp.sin(lax.psum(x * x, "i")).sum()),
    "custom gradient": lambda x: flip(x * x) - lax.psum(flip(x), "i"),
    "collective in a custom gradient": lambda x: summed_cotangent(x * x),
    "collective in a custom call": lambda x: steep_total(x * x) * x,
    "all_to_all": lambda x: lax.all_to_all(x * x, "i", 0, 0),
    "psum_scatter": lambda x: x * lax.psum_scatter(x * x, "i"),
    "uniform operand": lambda x: x * lax.psum(jnp.ones(7), "i"),
    "undefined at zero": lambda x: lax.psum(jnp.log(x * x), "i") / x,
    "random": lambda x: x * jax.random.uniform(jax.random.key(lax.axis_index("i"))),
    "random by batch": lambda x: x * jax.random.uniform(jax.random.key(lax.axis_index("i"), impl="rbg")),
}
X = np.random.default_rng(0).normal(size=(7, 7)).astype(np.float32)


def looped(f, out_axes=("i", ...), chunks=3):
    return xmap(f, ["i", ...], out_axes, axis_resources={"i": SerialLoop(chunks)})


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_matches_vmap(name):
    expected = value_and_gradients(jax.vmap(PROGRAMS[name], axis_name="i"), [X])
    assert_close(value_and_gradients(looped(PROGRAMS[name]), [X]), expected)
    if "custom" in name:
        assert_close(value_and_gradients(looped(PROGRAMS[name], chunks=1), [X]), expected)


@pytest.mark.parametrize("chunks", [1, 2, 7, 100])
def test_any_number_of_chunks(chunks):
    assert_close(looped(standardise, chunks=chunks)(X), (X - X.mean(0)) / X.std(0))


def test_a_while_loop_that_all_elements_leave_together():
    def halve(x):
        return lax.while_loop(
            lambda c: lax.pmax(c[1].max(), "i") > 0.1, lambda c: (c[0] + 1, c[1] / 2), (0, x)
        )

    steps = int(np.ceil(np.log2(X.max() / 0.1)))
    assert_close(looped(halve, ({}, {0: "i"}))(X), (np.int32(steps), X / 2**steps))


@pytest.mark.parametrize("resources", [{}, {"i": SerialLoop(2)}, {"j": SerialLoop(2)}])
def test_a_while_loop_that_each_column_leaves_in_its_own_time(resources):
    def grow(x):
        return lax.while_loop(lambda c: lax.pmax(c, "i") < 50, lambda c: c + lax.pmin(c, "i"), x)

    x = np.int32([[1, 9, 50], [2, 7, 3], [4, 30, 1]])
    expected = x.copy()
    for column in expected.T:
        while column.max() < 50:
            column += column.min()
    np.testing.assert_array_equal(xmap(grow, ["i", "j"], ["i", "j"], axis_resources=resources)(x), expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.cond(x[0] > 0, lambda: lax.psum(x, "i"), lambda: x),
        lambda x: lax.while_loop(lambda c: c[0] < 5, lambda c: c + lax.psum(c * c, "i"), x),
    ],
)
def test_a_collective_under_a_varying_condition_is_refused(f):
    with pytest.raises(UnsupportedError, match=r"test_resources.py.* axis 'i'"):
        looped(f)(X)


@pytest.mark.parametrize("collective, reduce", [(lax.pmax, jnp.max), (lax.pmin, jnp.min)])
def test_ties_share_the_gradient_across_chunks(collective, reduce):
    x = np.float32([[2, 0], [2, 1], [0, 0], [2, 0], [1, 0], [0, 1], [2, 1]])
    expected = value_and_gradients(lambda x: reduce(2 * x, 0), [x])
    assert_close(value_and_gradients(looped(lambda x: collective(2 * x, "i"), {}), [x]), expected)


def test_a_computed_maximum_is_found_by_its_ratio(exact_division):
    x, a, b = np.random.default_rng(0).uniform(1, 2, (3, 9, 300)).astype(np.float32)

    def is_top(x):
        y = x * a[0] + b[0]
        return y / lax.pmax(y, "i") == 1

    y = x.astype(float) * a[0] + b[0]
    np.testing.assert_array_equal(looped(is_top, ["i", ...])(x), y == y.max(0))


@pytest.mark.parametrize(
    "x",
    [
        np.float32([-np.inf] * 5),
        np.float32([1, 2, np.nan, 4, 3]),
        np.float32([1, 2, 3, np.inf, np.nan]),
        np.int8([-100, -90, -100, -128, -95]),
        np.uint32([9, 2**32 - 1, 7, 8, 5]),
    ],
)
def test_reductions_at_the_ends_of_a_dtype(x):
    results = looped(lambda x: [f(x * 1, "i") for f in (lax.psum, lax.pmax, lax.pmin)], {})(x)
    np.testing.assert_array_equal(results, [x.sum(dtype=x.dtype), x.max(), x.min()], strict=True)


def test_a_narrow_sum_is_accumulated_in_float32():
    total = looped(lambda x: lax.psum(x * x, "i"), {}, chunks=1024)(jnp.ones(1024, jnp.bfloat16))
    assert (total, total.dtype) == (1024, jnp.bfloat16)


def test_a_narrow_gradient_is_accumulated_in_float32():
    def loss(w):
        return looped(lambda x: x * w * w, chunks=1024)(jnp.ones(1024, jnp.bfloat16)).sum()

    first, second = jax.jit(jax.value_and_grad(jax.grad(loss)))(jnp.bfloat16(3))
    assert (first, second, first.dtype) == (2 * 3 * 1024, 2 * 1024, jnp.bfloat16)


def test_a_narrow_sum_is_rounded_once():
    def total(x, in_axes, sizes):
        return xmap(lambda x: lax.psum(x, ("i", "j")), in_axes, {}, axis_sizes=sizes)(np.float16(x))

    assert total([[6e4, 6e4], [-6e4, -5.6e4]], ["i", "j"], {}) == 4000
    assert total(2.0**-10, {}, {"i": 2**17, "j": 1}) == 2**7  # a size that float16 cannot hold


def test_a_value_compared_with_its_own_maximum_is_computed_once():
    def winners(x):
        y = jnp.sin(x) * 1.7 + 0.3
        return lax.psum(y - lax.pmax(y, "i") == 0, "i")

    f = looped(winners, {}, chunks=7)
    assert str(jax.make_jaxpr(f)(X)).count(" sin ") == 1
    np.testing.assert_array_equal(f(X), np.ones(7))


def test_an_effect_happens_once_for_each_element():
    seen = []

    def f(x):
        jax.debug.callback(lambda k: seen.append(int(k)), lax.axis_index("i"))
        return standardise(x * x)

    looped(f)(X)
    jax.effects_barrier()
    assert sorted(seen) == list(range(7))


def test_independent_reductions_share_a_pass():
    def moments(x):
        return lax.psum(x**2, "i"), lax.pmax(x**3, "i"), x - lax.pmean(x, "i")

    assert str(jax.make_jaxpr(looped(moments, ({}, {}, {0: "i"})))(X)).count("scan[") == 1


def outer_product(x):
    return jnp.sin(jnp.outer(x, x))


def centred_sort(x):
    centred = outer_product(x) - lax.pmean(outer_product(x), "i")
    return jnp.sort(centred).sum(0).max()


def plain_sort(x):
    return jnp.sort(outer_product(x))[0].sum()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f, differentiate, size",
    [(plain_sort, False, 67), (plain_sort, True, 64), (centred_sort, False, 64), (centred_sort, True, 67)],
)
def test_a_loop_divides_the_memory(f, differentiate, size):
    def temporary_bytes(chunks):
        mapped = looped(f, chunks=chunks)
        run = jax.grad(lambda x: (mapped(x) ** 2).sum()) if differentiate else mapped
        x = jax.ShapeDtypeStruct((size, 128), np.float32)
        return jax.jit(run).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(1) / 5


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_axis_spreads_the_result_and_the_work(axis_type):
    x = np.ones((8, 64), np.float32)

    def temporary_bytes(resources):
        f = xmap(centred_sort, ["i", ...], ["i"], axis_resources=resources)
        return jax.jit(f).lower(x).compile().memory_analysis().temp_size_in_bytes

    with mesh_of(axis_type):
        result = xmap(jnp.sin, ["i", ...], [None, "i"], axis_resources={"i": ("x", "y")})(x)
        assert temporary_bytes({"i": ("x", "y")}) < temporary_bytes({}) / 2
    assert [shard.data.shape for shard in result.addressable_shards] == [(64, 2)] * 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("resource", ["x", SerialLoop(2)])
@pytest.mark.filterwarnings("ignore:xmap.*closes over arrays of an explicit mesh")
def test_sharded_arguments_and_closures(axis_type, resource):
    def loss(x, w):
        return xmap(lambda x: lax.psum(jnp.sin(x * w), "i"), ["i", ...], {}, axis_resources={"i": resource})(
            x
        )

    args = X[:6, :4], X[6, :4]
    expected = value_and_gradients(lambda x, w: jnp.sin(x * w).sum(0), args)
    with mesh_of(axis_type):
        sharded = jax.device_put(args, (jax.P("y", "x"), jax.P("y")))
        assert_close(loss(*sharded), expected[1])
        assert_close(value_and_gradients(loss, sharded), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_axis_that_does_not_divide_the_size_is_left_out(axis_type):
    f = xmap(standardise, ["i", ...], ["i", ...], axis_resources={"i": ("x", "y")})
    with mesh_of(axis_type), pytest.warns(UserWarning, match="size 6, which 4 devices do not divide"):
        result = f(X[:6])
    assert_close(result, (X[:6] - X[:6].mean(0)) / X[:6].std(0))
    assert result.addressable_shards[0].data.shape == (3, 7)


def test_replicated_work_is_not_silent():
    with mesh_of(AxisType.Explicit), pytest.warns(UserWarning, match=r"every device computes all of \['i'\]"):
        w = jax.device_put(X[0], jax.P())
        xmap(lambda x: x * w, ["i", ...], ["i", ...], axis_resources={"i": "x"})(X[:6])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_mesh_entered_with_a_with_statement():
    with jax.sharding.Mesh(np.array(jax.devices()), ("x",)):
        result = xmap(standardise, ["i", ...], ["i", ...], axis_resources={"i": "x"})(X[:4])
    assert_close(result, (X[:4] - X[:4].mean(0)) / X[:4].std(0))
    assert result.addressable_shards[0].data.shape == (1, 7)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["loops", "auto and loop", "explicit and loop"])
def test_nested_calls_with_resources_under_vmap(kind):
    axis_type, resources = RESOURCES[kind]

    def f(x):
        return x * x - lax.pmean(x * x, ("i", "j")) + lax.pmax(x * x, "i") * lax.axis_index("j")

    inner = xmap(f, ["j"], ["j"], axis_resources={"j": resources["j"]})
    outer = xmap(inner, ["i", ...], ["i", ...], axis_resources={"i": resources["i"]})
    x = np.random.default_rng(0).normal(size=(2, 14, 10)).astype(np.float32)  # both leave a short last chunk
    with mesh_of(axis_type):
        actual = jax.vmap(outer)(x)
    squares = x * x
    expected = squares - squares.mean((1, 2), keepdims=True) + squares.max(1, keepdims=True) * np.arange(10)
    assert_close(actual, expected.astype(np.float32))
