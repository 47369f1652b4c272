import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from outsize.scaled import ScaledArray, as_scaled, autoscale
from tests.scaled.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    INT8,
    ROUNDING,
    check,
    decoded,
    error,
    is_scaled,
    meaning,
    measures,
    normal,
)

X = normal(6, 6)


def through_a_reference(x):
    reference = jax.new_ref(x)
    reference[0] = x[1] / 3
    return reference[...]


PROGRAMS = {
    "references": through_a_reference,
    "masks": lambda x: jax.nn.softmax(jnp.where(x > 0, x, jnp.finfo(x.dtype).min) + jnp.log(jnp.tri(6))),
    "cancellation": lambda x: (x - x) + 1e-30 * x,
    "linear algebra": lambda x: jnp.linalg.solve(x + 9 * jnp.eye(6), x),
    "complex": lambda x: jnp.abs(jnp.fft.fft(x)),
    "through integers": lambda x: jnp.linspace(1, 2, 6)[x.argmax(1)],
    "sort and scatter": lambda x: jnp.sort(x).at[jnp.array([1, 1])].add(lax.top_k(x, 6)[0][:2]),
    "random": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "casts": lambda x: jnp.tanh(x.astype(BF16)),
    "joins": lambda x: jnp.concatenate([x, jnp.pad(x, ((1, 0), (0, 0)), constant_values=1)]),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_without_matmuls_is_rounded_once(name):
    assert check(PROGRAMS[name], as_scaled(X, E4M3), within=ROUNDING[E4M3]).dtype == E4M3


def test_arguments_and_results_keep_their_structure():
    def f(x, plain, *, mode, axis=0):
        assert mode == "sum"
        return {"total": (x + plain).sum(axis), "rest": (x.argmax(), plain * 2, None, 3.0)}

    got = autoscale(f)(as_scaled(X, F16), X, mode="sum", axis=1)
    assert error(got, f(X, X, mode="sum", axis=1)) < 1e-3
    assert is_scaled(got["total"]) and not any(map(is_scaled, got["rest"]))
    assert inspect.signature(autoscale(f)) == inspect.signature(f)
    assert autoscale(lambda x: x)(X) is X


def test_a_result_has_the_widest_dtype_that_it_depends_on():
    args = [as_scaled(X, dtype) for dtype in (E5M2, E4M3, F16)]
    results = autoscale(lambda a, b, c: (a + 1, a + b, a * c[0, 0]))(*args)
    assert [x.dtype for x in results] == [E5M2, E4M3, F16]


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_a_single_number_is_not_rounded(dtype):
    f = jax.jit(autoscale(lambda x, y: x[0, 0] * 0 + y))
    for value in np.float32([-1.2345678e-20, 0, np.inf, np.nan]):
        np.testing.assert_array_equal(f(as_scaled(X, dtype), value).to_array(), value)


@pytest.mark.parametrize("dtype", ROUNDING)
def test_a_nan_never_becomes_a_number(dtype):
    x = as_scaled(np.float32([[-1, 1], [2, 4]]), dtype)
    logs, product = jax.jit(autoscale(lambda x: (jnp.log(x), (jnp.log(x) @ x).sum(1) > 0)))(x)
    assert np.isnan(meaning(logs)[0, 0]) and product.tolist() == [False, True]


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_scalar_factors_go_into_the_scale(dtype):
    def decay(x):
        for _ in range(15):
            x = x * 0.99
        return -x / 3

    x = as_scaled(X, dtype, block=4)
    check(decay, x, within=1e-6)
    assert not measures(autoscale(decay), x)


def test_a_scale_at_the_ends_of_its_range_shifts_the_data():
    f = jax.jit(autoscale(lambda x, a, b: x * a * b))
    x = np.float32([1, -2, 4, 0])
    for size, a, b in [
        (1e-30, 1e-7, 1),
        (1e-30, 1e30, 1e30),
        (1e30, 1e-30, -1e-30),
        (1, 0, 1),
        (1e30, 1e7, 1),
    ]:
        assert error(f(as_scaled(x * size, F16), a, b), x.astype(float) * size * a * b) < 1e-3
    overflowed = jax.jit(autoscale(lambda x: x * 1e30))(as_scaled(x * 1e30, E4M3))
    np.testing.assert_array_equal(overflowed.to_array(), [np.inf, -np.inf, np.inf, 0])


@pytest.mark.parametrize("f", [jax.nn.relu, jnp.abs, lambda x: jnp.minimum(0, -x), lambda x: x.min(0)])
def test_signs_and_extremes_are_exact_for_any_scale(f):
    check(f, ScaledArray(X.astype(E4M3), -0.3), within=1e-6)


def test_the_most_negative_int8_survives_a_change_of_sign():
    x = ScaledArray(np.int8([-128, 2]), 0.25)
    check(lambda x: (-x, jnp.abs(x)), x, within=0)


def test_a_result_keeps_the_rows_apart():
    x = as_scaled(X * np.float32(1e5) ** np.arange(-3, 3, dtype="f4")[:, None], F16, axis=1)
    got = jax.jit(autoscale(lambda x: jnp.cumsum(jnp.abs(x), 1)[:, :4]))(x)
    np.testing.assert_allclose(meaning(got), np.abs(meaning(x)).cumsum(1)[:, :4], rtol=1e-3)


def test_closures_and_nesting():
    table = as_scaled(normal(6, 6, size=1e-12, seed=1), F16)

    @jax.jit
    def outer(x, w):
        return autoscale(lambda x: autoscale(jnp.tanh)(x) * w @ table)(x)

    assert error(outer(as_scaled(X, F16), X), np.tanh(X) * X @ meaning(table)) < 3e-3


def test_vmap_and_collectives():
    def f(row):
        return jnp.tanh(row) @ X - lax.pmean(row, "rows")

    want = jax.vmap(f, axis_name="rows")(X)
    rows = as_scaled(X, F16, axis=1)
    assert error(jax.jit(jax.vmap(autoscale(f), axis_name="rows"))(rows), want) < 2e-3
    assert error(jax.jit(autoscale(jax.vmap(f, axis_name="rows")))(rows), want) < 2e-3


@pytest.mark.cpu_only("needs two devices")
def test_inside_shard_map():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    f = autoscale(lambda x: lax.psum(jnp.tanh(x).T @ x, "rows"))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec())
    assert error(jax.jit(mapped)(as_scaled(X, F16, axis=1)), np.tanh(X).T @ X) < 2e-3


def test_with_x64():
    with jax.enable_x64():
        x = as_scaled(X.astype(np.float64), F16, block=4)
        check(lambda x: (jax.nn.relu(-x * 3) @ np.eye(6), x[np.arange(2)] @ x), x, within=2e-3)


def test_adam_keeps_its_state_scaled():
    optimizer = optax.adam(0.02, eps=1e-30)

    def step(params, state):
        grads = jax.grad(lambda p: 1e-9 * jnp.square(jnp.tanh(X @ p["w"] + p["b"]) - 0.5).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    params = {"w": as_scaled(normal(6, 8) / 4, F16, block=4), "b": as_scaled(np.zeros(8, "f4"), F16)}
    exact = decoded(params), optimizer.init(decoded(params))
    ours = params, exact[1]
    narrow_step, exact_step = jax.jit(autoscale(step)), jax.jit(step)
    for _ in range(5):
        ours, exact = narrow_step(*ours), exact_step(*exact)
    adam = ours[1][0]
    assert adam.count.dtype == jnp.int32 and adam.count == 5
    assert jax.tree.structure(adam.nu) == jax.tree.structure(ours[0]) == jax.tree.structure(params)
    assert error(ours, exact) < 0.02
