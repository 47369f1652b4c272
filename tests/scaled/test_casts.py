"""``cast_forward``, ``cast_backward``, and ``astype`` under ``autoscale``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.errors import OutsizeError
from outsize.scaled import ScaledArray, as_scaled, as_unscaled, autoscale, cast_backward, cast_forward
from tests.scaled.support import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    INT4,
    INT8,
    ON_CPU,
    check,
    decoded,
    error,
    meaning,
    normal,
    operand_dtypes,
    rounded,
)

X, W, G = normal(6, 8, size=1e-12), normal(8, 4, size=1e5), normal(6, 4, size=1e-9)
ROWS = X * np.float32(1e5) ** np.arange(6, dtype="f4")[:, None]


def pulled_back(f, x, cotangent):
    return jax.vjp(f, x)[1](cotangent)[0]


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, F16, E2M1, INT8, INT4])
def test_each_cast_rounds_one_direction_alone(dtype, axis):
    @jax.jit
    def both(x):
        casts = [lambda x, f=f: f(x, dtype, axis=axis) for f in (cast_forward, cast_backward)]
        return [(f(x), pulled_back(f, x, x)) for f in casts]

    want = rounded(ROWS, dtype, axis)
    np.testing.assert_array_equal(both(ROWS), [(want, ROWS), (ROWS, want)])


def test_a_plain_array_keeps_its_dtype_and_its_strays():
    x = np.float16([65504, 1000, -np.inf, np.nan])
    got = cast_forward(x, E4M3)
    assert got.dtype == F16
    np.testing.assert_array_equal(got, [65504, 1024, -np.inf, np.nan])


def test_blocks_and_pytrees():
    tree = {"x": normal(3, 40), "step": jnp.int32(3)}
    options = {"block": 32, "scale_dtype": E8M0}
    got = cast_forward(tree, E2M1, **options)
    assert got["step"] is tree["step"] and cast_backward(tree, E2M1)["step"] is tree["step"]
    np.testing.assert_array_equal(got["x"], meaning(as_scaled(tree["x"], E2M1, **options)))
    with pytest.raises(OutsizeError, match="cast_backward's dtype is float32"):
        cast_backward(X, jnp.float32)


def test_each_example_has_its_own_scale():
    def forward(x):
        return cast_forward(x, E4M3)

    def backward(x):
        return cast_backward(x, E4M3)

    want = rounded(ROWS, E4M3, 1)
    np.testing.assert_array_equal(jax.vmap(forward, 1, 1)(ROWS.T), want.T)
    np.testing.assert_array_equal(pulled_back(jax.vmap(backward), X, ROWS), want)
    np.testing.assert_array_equal(jax.vmap(lambda g: pulled_back(backward, X[0], g))(ROWS), want)
    held = as_scaled(ROWS, F16, axis=1)
    for f in (autoscale(jax.vmap(jax.jit(forward))), jax.vmap(autoscale(forward))):
        assert f(held).dtype == E4M3
        np.testing.assert_array_equal(meaning(f(held)), rounded(meaning(held), E4M3, 1))


def test_scaled_arrays():
    x = as_scaled(ROWS, F16, axis=1)
    got = cast_forward(x, E4M3)
    assert (got.dtype, got.scale.shape, cast_forward(x, E4M3, block=4).block) == (E4M3, (6, 1), 4)
    np.testing.assert_array_equal(meaning(got), rounded(meaning(x), E4M3, 1))
    np.testing.assert_array_equal(meaning(cast_backward(x, E5M2)), meaning(x))
    x, g = ScaledArray(normal(6, 8).astype(F16), 4.0), normal(6, 8, seed=1).astype(F16).astype("f4")
    cotangent = pulled_back(lambda x: cast_backward(x, E5M2).to_array(), x, g)
    np.testing.assert_array_equal(cotangent.data, 4 * rounded(g, E5M2))


def layer(x, w):
    return cast_backward(cast_forward(x, E4M3) @ cast_forward(w, E4M3), E5M2)


def loss(x, w, g, layer=layer):
    return (layer(x, w) * g).sum()


def recipe(x, w, g):
    x, w, g = rounded(x, E4M3), rounded(w, E4M3), rounded(g, E5M2)
    return g @ w.T, x.T @ g


def scanned(x, w):
    return lax.scan(lambda _, pair: (None, layer(*pair)), None, (x[None], w[None]))[1][0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layer", [layer, jax.checkpoint(layer), scanned], ids=["plain", "remat", "scan"])
def test_the_fp8_recipe(layer):
    gradient = jax.grad(lambda x, w, g: loss(x, w, g, layer), (0, 1))
    assert error(jax.jit(gradient)(X, W, G), recipe(X, W, G)) < 1e-6
    args = as_scaled(X, F16), W, G  # w and the cotangent are plain, and are cast all the same
    got = jax.jit(autoscale(gradient))(*args)
    assert got[1].dtype == F16 and error(got, recipe(*decoded(args))) < 1e-3
    dots = operand_dtypes("dot_general", autoscale(gradient), *args)
    assert not ON_CPU or sorted(map(str, dots)) == sorted(
        str(tuple(map(np.dtype, pair))) for pair in [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    )


def test_the_recipe_differentiated_from_outside():
    x = as_scaled(X, F16)
    got = jax.jit(jax.grad(lambda w: autoscale(loss)(x, w, G).to_array()))(W)
    assert error(got, recipe(meaning(x), W, G)[1]) < 1e-6


@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"block": 3, "scale_dtype": E8M0}], ids=str)
def test_a_scan_stacks_what_was_cast_with_each_steps_scales(layout):
    def f(x):
        return lax.scan(lambda _, step: (None, 3 * cast_forward(step, E4M3, **layout)), None, x)[1]

    x = as_scaled(ROWS.reshape(3, 2, 8), F16, axis=2)
    assert check(f, x, within=1e-6).dtype == E4M3


def test_second_derivatives():
    def f(x):
        return (cast_backward(cast_forward(x, E4M3), E5M2) ** 2).sum()

    np.testing.assert_array_equal(jax.hessian(f)(X[0]), 2 * np.eye(8))


def test_a_report_has_the_line_of_each_cast():
    def f(x):
        a = cast_forward(x, E4M3)
        return (a + cast_forward(2 * x, E4M3)).sum()

    report, first = autoscale(f).report(as_scaled(X, F16)), f.__code__.co_firstlineno
    assert [(point.role, point.dtype) for point in report] == [("cast operand", E4M3)] * 2
    assert all(f"test_casts.py:{first + i}:" in point.source for i, point in enumerate(report, 1))


@pytest.mark.parametrize("dtype", [F16, E4M3, E5M2, E2M1])
def test_astype_under_autoscale_keeps_the_scale(dtype):
    x = as_scaled(normal(6, 8, size=1e-20), BF16)
    got, back = jax.jit(autoscale(lambda x: (x.astype(dtype), (x + x).astype(dtype).astype("f4"))))(x)
    assert (got.dtype, back.dtype) == (dtype, BF16)
    np.testing.assert_array_equal(meaning(got), rounded(meaning(x), dtype))
    np.testing.assert_array_equal(meaning(back), 2 * meaning(got))


def branches(x, cast):
    h = cast(x)
    return lax.cond(h.max() > 0, lambda: h + h, lambda: jnp.zeros_like(h))


def lookup_gradient(x, cast):
    return jax.grad(lambda t: (cast(t)[jnp.array([1, 1, 4])].astype("f4") * x[:3]).sum())(x)


def saved_gradient(x, cast):
    f = jax.checkpoint(lambda h: jnp.sin(h + h), policy=jax.checkpoint_policies.everything_saveable)
    return jax.grad(lambda x: (f(cast(x)).astype("f4") ** 2).sum())(x)


NARROW_PROGRAMS = {
    "arithmetic": lambda x, cast: jnp.cumsum(jax.nn.relu(cast(x)) * 3 + jnp.tanh(cast(x)), 1).mean(0),
    "matmul": lambda x, cast: cast(x) @ cast(x).T @ cast(jnp.ones((6, 2))),
    "moves": lambda x, cast: jnp.sort(jnp.concatenate([jnp.pad(cast(x), 1)[2:], cast(jnp.zeros((1, 10)))])),
    "updates": lambda x, cast: cast(x).at[jnp.array([0, 2])].set(cast(x)[4:]).at[1].max(0),
    "loop": lambda x, cast: lax.scan(lambda c, r: (c + r, c), cast(jnp.zeros(8)), cast(x)),
    "branches": branches,
    "lookup gradient": lookup_gradient,
    "saved gradient": saved_gradient,
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", NARROW_PROGRAMS)
def test_what_is_computed_in_a_narrow_float_keeps_its_range(name):
    x, program = as_scaled(X, F16), NARROW_PROGRAMS[name]
    got = jax.jit(autoscale(lambda x: program(x, lambda a: a.astype(F16))))(x)
    assert error(got, jax.jit(lambda x: program(x, lambda a: a))(decoded(x))) < 2e-3


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_a_small_loss_does_not_underflow_in_a_narrow_backward_pass(wrap):
    def loss(x, dtype):
        return 1e-20 * wrap(lambda x: jnp.sin(x.astype(dtype)).mean().astype("f4"))(x)

    x = as_scaled(normal(6, 8), F16)
    got = jax.jit(autoscale(jax.grad(lambda x: loss(x, F16))))(x)
    assert error(got, jax.grad(loss)(decoded(x), "f4")) < 2e-3


def test_an_operation_that_needs_the_dtype_gets_it():
    x = as_scaled(normal(6, 8), F16)
    check(lambda x: lax.bitcast_convert_type(x.astype(F16), jnp.uint16), x, within=0)
    assert autoscale(lambda x: as_unscaled(x.astype(F16)))(x).dtype == F16


def test_as_scaled_inside_autoscale_rounds_as_it_does_outside():
    x = as_scaled(ROWS, F16, axis=1)
    got = jax.jit(autoscale(lambda x: as_unscaled(as_scaled(x, E4M3))))(x)
    np.testing.assert_array_equal(got, rounded(meaning(x), E4M3))
