"""Pinned host memory: in fused regions, in their lowering for CUDA, and given to `jit` and `save`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.fused import fused as jax_fused

import outsize as oz
from tests.disk.support import BUDGET, LARGE, assert_close, disk, normal, values

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
X, Y = normal((4, 3)), normal((4, 3), 1)


def pinned(x):
    return jax.device_put(jnp.asarray(x), HOST)


def plain(x, y):
    return jnp.sin(x) + y * np.arange(3), x * y


def of(i, f):
    return lambda x, y: (f(x, y)[i] ** 2).sum()


# Each with the spaces of its results, for arguments on the host and on the device.
TRANSFORMATIONS = {
    "call": (lambda f: f, [HOST, DEVICE]),
    "jvp": (lambda f: lambda x, y: jax.jvp(f, (x, y), (x, y)), [HOST, DEVICE] * 2),
    "linearize": (lambda f: lambda x, y: jax.linearize(f, x, y)[1](x, y), [HOST, DEVICE]),
    "vjp": (lambda f: lambda x, y: jax.vjp(f, x, y)[1](f(x, y)), [HOST, DEVICE]),
    "grad": (lambda f: jax.grad(of(1, f), (0, 1)), [HOST, DEVICE]),
    "vmap": (jax.vmap, [HOST, DEVICE]),
    "vmap of grad": (lambda f: jax.vmap(jax.grad(of(1, f), (1, 0))), [DEVICE, HOST]),
}
each_transformation = pytest.mark.parametrize(
    ("transform", "spaces"), TRANSFORMATIONS.values(), ids=TRANSFORMATIONS
)
each_lowering = pytest.mark.parametrize("custom_call", [False, True])


def region(f=plain, custom_call=False):
    return oz.fused(out_spaces=(HOST, DEVICE), custom_call=custom_call)(f)


def kinds(tree):
    return [x.sharding.memory_kind if isinstance(x, jax.Array) else "numpy" for x in jax.tree.leaves(tree)]


@pytest.mark.sampled(9)
@each_lowering
@each_transformation
def test_results_are_typed_and_placed(transform, spaces, custom_call):
    f, x, y = transform(region(custom_call=custom_call)), pinned(X), jnp.asarray(Y)
    assert [aval.memory_space for aval in jax.make_jaxpr(f)(x, y).out_avals] == spaces
    got = jax.jit(f)(x, y)
    assert kinds(got) == ["pinned_host" if space is HOST else "device" for space in spaces]
    assert_close(got, transform(plain)(X, Y))


@pytest.mark.sampled(8)
@each_lowering
@each_transformation
def test_the_engine_takes_all_three_spaces(transform, spaces, custom_call):
    f, x, y = transform(region(custom_call=custom_call)), pinned(X), oz.DiskArray.from_numpy(Y)
    expected = transform(plain)(X, Y)
    assert_close(oz.jit(f, budget=BUDGET)(x, y), expected)
    assert_close(f(x, jnp.asarray(Y)), expected)
    with oz.memory_budget(BUDGET):
        assert_close(f(x, y), expected)


def test_a_result_goes_to_the_host_though_no_argument_is_there():
    assert kinds(jax.jit(region())(X, Y)) == ["pinned_host", "device"]


def test_eager_results_are_numpy_arrays_that_mix_with_any_other():
    x, y = pinned(X), jnp.asarray(Y)
    assert kinds(region()(x, y)) == ["numpy", "device"]

    def gradient(f):
        return jax.grad(lambda x, y: (f(x, y)[0] * y).sum(), (0, 1))

    with oz.memory_budget(BUDGET):
        assert kinds(jax.jvp(region(), (x, y), (x, y))) == ["numpy", "device"] * 2
        in_mode = gradient(region())(x, y)
    for got in in_mode, gradient(region())(x, y):
        assert kinds(got) == ["pinned_host", "device"]
        assert_close(got, gradient(plain)(X, Y))


def test_the_name_host_gives_no_type():
    double = oz.fused(out_spaces="host")(lambda x: 2 * x)
    assert_close(jax.jit(lambda x, y: double(x) + y)(X, Y), 2 * X + Y)


def test_oz_jit_lets_a_result_on_the_host_mix_with_others():
    ours = jax.jit(region())

    def step(f):
        return jax.value_and_grad(lambda x, y: (f(x, y)[0] * y).sum())

    assert_close(oz.jit(step(ours))(X, Y), step(plain)(X, Y))
    assert_close(oz.jit(step(ours))(X, oz.DiskArray.from_numpy(Y)), step(plain)(X, Y))
    assert kinds(ours(X, Y)) == ["pinned_host", "device"]  # its cached trace is another


def test_a_region_on_scaled_arrays():
    got = oz.autoscale(region())(oz.as_scaled(X, jnp.float16), Y)
    assert_close(oz.as_unscaled(got), plain(X, Y), 2e-3)


def test_a_pinned_result_of_a_call_on_disk_mixes_with_other_disk_arrays():
    x = oz.DiskArray.from_numpy(X)
    with oz.memory_budget(BUDGET):
        lazy = jax.jit(lambda x: jax.device_put(x, HOST) * 2)(x)
        assert isinstance(lazy, oz.DiskArray)
        assert_close(lazy + x, 3 * X)


def custom_calls(f, platform="cuda"):
    lowered = jax.jit(f).trace(pinned(X), jnp.asarray(Y)).lower(lowering_platforms=(platform,))
    return [line for line in lowered.as_text().splitlines() if "custom_call @fused" in line], lowered


def test_the_custom_call_is_that_of_jax():
    def f(x, y):
        return x + y, x * y

    def described(f):
        _, lowered = custom_calls(f)
        (line,) = (x for x in lowered.as_text("hlo").splitlines() if 'custom_call_target="fused"' in x)
        name = re.search(r"called_computations = \[(@\w+)\]", lowered.as_text())[1]
        body = lowered.as_text().split(f"func.func private {name}(")[1].split("return")[0]
        attributes = line.split("custom_call_target")[1]
        return re.sub(r"called_computations={.*?}", "", attributes), re.findall(r"stablehlo\.\w+", body)

    attributes, body = described(region(f, custom_call=True))
    assert (attributes, body) == described(jax_fused(out_spaces=(HOST, DEVICE))(f))
    assert all(part in attributes for part in ("MUST_FUSE = true", "inlineable = false", "out_spaces"))
    assert body == ["stablehlo.add", "stablehlo.multiply"]


@each_transformation
def test_derivatives_and_batches_are_custom_calls_too(transform, spaces):
    calls, lowered = custom_calls(transform(region(custom_call=True)))
    last = re.findall(r"MemorySpace\.(\w+)", calls[-1])
    assert sorted(last) == sorted(space.name for space in spaces[:2])
    main = lowered.as_text().split("func.func")[1]
    assert "stablehlo.sine" not in main and "stablehlo.cosine" not in main


def test_the_custom_call_is_opt_in_and_for_cuda_alone():
    assert not custom_calls(region())[0]
    assert not custom_calls(region(custom_call=True), "cpu")[0]


def test_a_custom_call_with_loops_closures_integers_and_custom_rules():
    @jax.custom_vjp
    def halved_back(x):
        return x

    halved_back.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def loss(wrap):
        def f(x, y):
            def body(x, n):
                total = jax.lax.scan(lambda c, row: (jax.nn.relu(c + row), None), y[0], halved_back(x))[0]
                return total * n * y, x.argmax()

            out, where = wrap(body)(x, 3)
            return (out**2).sum() * where

        return jax.jit(jax.value_and_grad(f, (0, 1)))

    ours = loss(oz.fused(out_spaces=DEVICE, custom_call=True))
    assert_close(ours(X, Y), loss(lambda f: f)(X, Y))
    assert len(custom_calls(ours)[0]) == 2


def test_a_custom_call_has_second_derivatives_and_keeps_only_its_inputs():
    f = oz.fused(out_spaces=DEVICE, custom_call=True)(plain)
    assert_close(jax.jit(jax.hessian(of(0, f)))(X, Y), jax.hessian(of(0, plain))(X, Y))
    kept = [x for x in jax.tree.leaves(jax.vjp(f, X, Y)[1]) if x.shape == X.shape]
    assert kept and all(np.array_equal(x, X) or np.array_equal(x, Y) for x in kept)


def test_a_custom_call_cannot_print():
    with pytest.raises(oz.UnsupportedError, match="effects"):
        oz.fused(out_spaces=None, custom_call=True)(lambda x: jax.debug.print("{}", x) or x)(X)


@pytest.mark.parametrize("shape", [(4, 3), LARGE])
def test_jit_streams_pinned_arrays_and_mixes_them_with_others(shape):
    x, y = normal(shape), normal(shape, 1)
    traces = []
    f = oz.jit(lambda x, y: traces.append(1) or (x * y).sum(0), budget=BUDGET)
    for other in pinned(y), jnp.asarray(y), disk(shape, 1):
        assert_close(f(pinned(x), other), (x * y).sum(0), 1e-4)
    count = len(traces)
    f(pinned(x), jnp.asarray(y))
    assert len(traces) == count
    assert (f.explain(pinned(x), y).kernel_calls > 1) == (shape == LARGE)
    held = pinned(x)
    assert_close(oz.jit(lambda y: jax.device_put(held, DEVICE) + y, budget=BUDGET)(disk(shape, 1)), x + y)


@pytest.mark.parametrize("shape", [(4, 3), LARGE])
def test_jit_keeps_the_spaces_of_a_function_that_moves_arrays_itself(shape):
    def offloaded(state, x):
        def step(_, state):
            return jax.device_put(jax.device_put(state, DEVICE) * x.mean(0), HOST)

        return jax.lax.fori_loop(0, 2, step, state)

    got = oz.jit(offloaded, budget=BUDGET)(pinned(X), disk((shape[0], 3)))
    assert_close(got, X * normal((shape[0], 3)).mean(0) ** 2, 1e-4)
    assert isinstance(got, oz.DiskArray) if shape == X.shape else kinds(got) == ["pinned_host"]


def test_pinned_arrays_are_saved(tmp_path):
    x = normal(LARGE)
    with oz.memory_budget(BUDGET):
        oz.save(tmp_path / "x.safetensors", {"large": pinned(x), "small": pinned(X), "other": Y})
        np.testing.assert_array_equal(values(oz.DiskArray.from_numpy(pinned(x))), x)
    assert_close(oz.open(tmp_path / "x.safetensors"), {"large": x, "small": X, "other": Y}, 0)
