import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize import OutsizeError
from outsize.extend import trace
from outsize.named import SerialLoop, xmap
from outsize.named.variation import within

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
I, IJ = ["i", ...], ["i", "j", ...]  # noqa: E741


@pytest.mark.parametrize(
    "in_axes, out_axes, expected",
    [
        ({0: "i"}, {2: "i"}, X.transpose(1, 2, 0)),
        (["i", ...], [..., "i"], X.transpose(1, 2, 0)),
        ([None, "i", "j"], ["j", "i", None], X.transpose(2, 1, 0)),
        ({-1: "i", 0: "j"}, ("i", "j", ...), X.transpose(2, 0, 1)),
        ([["i", ...]], {-2: "i"}, X.transpose(1, 0, 2)),
        ([...], {}, X),
        (None, None, X),
    ],
)
def test_ways_to_name_axes(in_axes, out_axes, expected):
    np.testing.assert_array_equal(xmap(lambda x: x, in_axes, out_axes)(X), expected)


def test_pytree_prefixes_and_broadcasting_by_name():
    def f(params, x, scale):
        return {"each": (params["w"] * x + params["b"][0]) * scale, "rest": (params["b"][1], 1.0)}

    params = {"w": X[0, :, 0], "b": (X[0, 0], X[1, 0])}
    result = xmap(f, ({"w": ["i"], "b": ["j"]}, ["j"], []), {"each": ["i", "j"], "rest": ["j"]})(
        params, X[1, 1], 2
    )
    np.testing.assert_array_equal(result["each"], 2 * (np.outer(X[0, :, 0], X[1, 1]) + X[0, 0]))
    np.testing.assert_array_equal(result["rest"], [X[1, 0], np.ones(4)])


@pytest.mark.parametrize("resources", [None, {"i": SerialLoop(2), "j": SerialLoop(2)}])
class TestCollectives:
    def test_a_name_with_only_a_size(self, resources):
        f = xmap(
            lambda: lax.axis_index(("i", "j")), (), IJ, axis_sizes={"i": 2, "j": 3}, axis_resources=resources
        )
        np.testing.assert_array_equal(f(), np.arange(6).reshape(2, 3))

    @pytest.mark.parametrize("tiled", [False, True])
    def test_all_gather_over_two_names(self, resources, tiled):
        f = xmap(lambda x: lax.all_gather(2 * x, ("j", "i"), tiled=tiled), IJ, {}, axis_resources=resources)
        np.testing.assert_array_equal(f(X), 2 * X.transpose(1, 0, 2).reshape((24,) if tiled else (6, 4)))

    def test_ppermute_gives_zeros_where_nothing_is_sent(self, resources):
        f = xmap(lambda x: lax.ppermute(x, "j", [(0, 1), (1, 2)]), IJ, IJ, axis_resources=resources)
        np.testing.assert_array_equal(f(X), np.pad(X[:, :2], [(0, 0), (1, 0), (0, 0)]))

    def test_ppermute_over_two_names(self, resources):
        pairs = [(k, (k + 1) % 6) for k in range(6)]
        f = xmap(lambda x: lax.ppermute(x, ("i", "j"), pairs), IJ, IJ, axis_resources=resources)
        np.testing.assert_array_equal(f(X), np.roll(X.reshape(6, 4), 1, 0).reshape(X.shape))

    def test_an_empty_axis(self, resources):
        f = xmap(lambda x: lax.psum(x * x, "j"), IJ, I, axis_resources=resources)
        np.testing.assert_array_equal(f(X[:, :0]), np.zeros((2, 4)))

    def test_a_name_of_an_enclosing_vmap(self, resources):
        f = xmap(lambda x: lax.psum(x * x, ("outer", "j")), IJ, I, axis_resources=resources)
        np.testing.assert_array_equal(jax.vmap(f, axis_name="outer", out_axes=None)(X), (X * X).sum((0, 2)))

    def test_a_symbolic_size(self, resources):
        def export(mean):
            f = xmap(lambda x: x - mean(x * x, "j"), IJ, IJ, axis_resources=resources)
            shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n, 4"), np.float32)
            return jax.export.export(jax.jit(f))(shape)

        result = export(lambda x, name: lax.psum(x, name) / lax.psum(jnp.ones_like(x), name)).call(X)
        np.testing.assert_allclose(result, X - (X * X).mean(1, keepdims=True), rtol=1e-6)
        with pytest.raises(OutsizeError, match="symbolic"):
            export(lax.pmean)


def test_the_result_has_only_ordinary_operations():
    def f(x):
        y = jax.checkpoint(lambda x: x - lax.pmax(x, "i"))(jax.jit(lambda x: lax.pmean(x, "j"))(x))
        y = lax.fori_loop(0, 2, lambda _, y: y + lax.pmin(y, "i"), y)
        return lax.all_gather(y * lax.axis_index("i"), "i")

    jaxpr = trace(xmap(f, IJ, {}), X).jaxpr
    names = {inner.primitive.name for eqn in jaxpr.eqns for inner in within(eqn)}
    assert {"reduce_sum", "reduce_max", "reduce_min", "remat2"} <= names
    assert not names & {"psum", "pmax", "pmin", "all_gather", "axis_index"}
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["jit"]


def test_a_function_is_traced_once():
    calls = []

    def f(x):
        calls.append(x.shape)
        return lax.psum(x * x, "i")

    for _ in range(2):
        xmap(f, I, {}, axis_resources={"i": SerialLoop(2)})(X)
        jax.grad(lambda x: xmap(f, I, {})(x).sum())(X)
    assert calls == [(3, 4)]


def test_second_derivatives_of_a_closure():
    def loss(w):
        return xmap(lambda x: lax.pmax(x * w**3, "i"), ["i"], [], axis_resources={"i": SerialLoop(3)})(
            X[0, 0]
        )

    assert jax.jit(jax.hessian(loss))(2.0) == 3 * 6 * 2


def pair(params, x):
    return {"y": params["w"] + x}


@pytest.mark.parametrize(
    "in_axes, out_axes, options, message",
    [
        (({0: "i"}, {1: "i"}), I, {}, r"'i' has size 2 in axis 0 of argument params\['w'\], but size 3 .* x"),
        (I, I, {"axis_sizes": {"i": 5}}, r"'i' has size 2 .*params\['w'\], but size 5 in axis_sizes"),
        (I, I, {"axis_sizes": {"k": -1}}, "'k': -1"),
        ((I, ["i", "i", ...]), I, {}, "in_axes repeats the name 'i' for x"),
        (I, {0: "i", 1: "i"}, {}, r"out_axes repeats the name 'i' for result\['y'\]"),
        ({2: "i", -1: "j"}, I, {}, "two names"),
        ((I, ["i", None]), I, {}, r"argument x has rank 3, .* rank 2\. End the list"),
        ({3: "i"}, I, {}, "rank 4 or more"),
        (I, ["i"], {}, r"result\['y'\] has rank 3"),
        (IJ, I, {}, r"result\['y'\] of pair .* varies along the axis 'j'"),
        (IJ, I, {"axis_resources": {"j": SerialLoop(2)}}, "varies along the axis 'j'"),
        (I, IJ, {}, "'j', whose size is unknown"),
        ((I, I, I), I, {}, "in_axes .* not a prefix"),
        (I, {"z": I}, {}, "out_axes .* not a prefix"),
        ((I, 0), I, {}, r"in_axes\[1\] is 0"),
        ([..., "i", ...], I, {}, "one ellipsis"),
        (I, I, {"axis_resources": {"k": SerialLoop(2)}}, "'k', which is in neither"),
        (I, I, {"axis_resources": {"i": "x"}}, "'i' the unknown resource 'x': no mesh"),
        (I, I, {"axis_resources": {"i": 4}}, "'i' the unknown resource 4"),
        (I, I, {"axis_resources": {"i": ("x", "x")}}, "repeat a mesh axis"),
    ],
)
def test_errors_name_the_axis_and_the_argument(in_axes, out_axes, options, message):
    with pytest.raises(OutsizeError, match=message):
        xmap(pair, in_axes, out_axes, **options)({"w": X}, X)


@pytest.mark.parametrize(
    "resources, message",
    [({"i": "z"}, r"unknown resource 'z': .*\['x'\]"), ({"i": "x", "j": "x"}, "'i' and 'j' of x both use")],
)
def test_errors_under_a_mesh(resources, message):
    with jax.set_mesh(jax.make_mesh((4,), ("x",))), pytest.raises(OutsizeError, match=message):
        xmap(lambda x: x, IJ, IJ, axis_resources=resources)(X)


@pytest.mark.parametrize(
    "f, message",
    [
        (xmap(lambda row: row, I, I), "argument row repeats the name 'i' of an enclosing map"),
        (lambda x: lax.ppermute(x, "i", [(0, 1), (1, 1)]), "repeats a source or a destination"),
        (lambda x: lax.psum(x, "i", axis_index_groups=[[0], [1]]), "axis_index_groups"),
        (lambda x: xmap(jnp.sin, {}, {})(x=x), "by position"),
        (lambda x: SerialLoop(0), "positive integer"),
    ],
)
def test_errors_inside_the_function(f, message):
    with pytest.raises(OutsizeError, match=message):
        xmap(f, I, I)(X)
