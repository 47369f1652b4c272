"""The accelerator's path, on a CPU device that stands in for one."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outsize as oz
from outsize.runtime import devices, tile_reader
from outsize.runtime.kernels import kernels_of
from tests.engine.helpers import assert_same, normal, on_disk

X, W = normal(20_001, 16), normal(16, 4, seed=1)


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)


@pytest.fixture
def accelerator(monkeypatch):
    """The default device, and the sizes of what is copied to it."""
    device, copies, to_device = jax.devices("cpu")[1], [], tile_reader.to_device
    monkeypatch.setattr(devices, "is_accelerator", lambda other: other == device)
    monkeypatch.setattr(
        tile_reader, "to_device", lambda a, dtype: copies.append(a.nbytes) or to_device(a, dtype)
    )
    with jax.default_device(device):
        yield types.SimpleNamespace(device=device, copies=copies)


@pytest.mark.parametrize("place", [np.asarray, on_disk])
def test_data_streams_to_the_device_and_reused_operands_go_once(accelerator, place):
    f = oz.jit(gradient, budget="1GiB", device_budget="256KiB")
    got = f(W, place(X))
    assert_same(got, jax.jit(gradient)(W, X))
    assert got.devices() == {accelerator.device}
    assert sum(accelerator.copies) == X.nbytes + W.nbytes
    plan = f.explain(W, place(X))
    assert max(accelerator.copies) * plan.passes[0].tiles.workers <= plan.peak_memory <= 2**18


def test_threads_overlap_a_stream_but_do_not_shrink_a_product(accelerator):
    rows, square = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((10**8, 16), (8192, 8192)))
    assert oz.jit(gradient, budget="1GiB").explain(W, rows).passes[0].tiles.workers >= 3
    product = oz.jit(jnp.matmul, budget="64MiB").explain(square, square)
    assert product.bytes_read <= 9 * 4 * square.size  # one matrix once, and the other for each of 8 panels


def test_the_smaller_budget_holds(accelerator):
    assert oz.jit(gradient, budget="128KiB", device_budget="1GiB").explain(W, X).peak_memory <= 2**17


def test_an_array_on_the_device_is_cut_there(accelerator):
    assert_same(oz.jit(gradient, budget="256KiB")(jnp.asarray(W), jnp.asarray(X)), gradient(W, X))
    assert not accelerator.copies


@pytest.mark.sampled(1)
@pytest.mark.parametrize("f", [lambda x: jnp.diff(x, axis=0, prepend=0.0), lambda x: jnp.sort(x.ravel())])
def test_edges_and_sorts_of_an_array_on_the_device(accelerator, f):
    assert_same(oz.jit(f, budget="256KiB")(jnp.asarray(X)), f(X))


def test_a_host_result_may_be_larger_than_the_device(accelerator):
    def f(x):
        return x - x.mean(0), x.max()

    got = oz.jit(f, budget="4MiB", device_budget="256KiB", out_spaces="host")(X)
    assert all(isinstance(array, np.ndarray) for array in got)
    assert_same(got, f(X))
    assert oz.jit(f, budget="4MiB", device_budget="256KiB", out_spaces="host").explain(X).bytes_written == 0
    with pytest.raises(oz.BudgetError, match="keeps on the host"):
        oz.jit(f, budget="1MiB", device_budget="256KiB", out_spaces="host")(X)
    with pytest.raises(oz.BudgetError, match="device_budget"):
        oz.jit(f, budget="4MiB", device_budget="256KiB", out_spaces="device")(X)


@pytest.mark.parametrize("free", [10**6, 2**30, 79 * 10**9])
def test_the_default_budget_is_most_of_what_is_free(free):
    figures = {"bytes_limit": free + 12345, "bytes_in_use": 12345}
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: figures)
    assert free / 2 <= devices.default_budget(device) <= 0.75 * free


def test_arrays_on_other_devices_and_on_several():
    rows = NamedSharding(Mesh(np.array(jax.devices("cpu")), ["rows"]), PartitionSpec("rows"))
    w, x = jax.device_put(W, jax.devices("cpu")[2]), jax.device_put(X[1:], rows)
    assert_same(oz.jit(gradient, budget="256KiB")(w, x), gradient(W, X[1:]))


def test_many_small_host_results_may_exceed_the_device(accelerator):
    arrays = list(X[1:].reshape(100, -1))
    double = oz.jit(lambda xs: [2 * x for x in xs], budget="1GiB", device_budget="256KiB", out_spaces="host")
    assert_same(double(arrays), [2 * x for x in arrays])


def test_an_array_on_a_device_is_known_by_its_contents():
    first, same, other = (devices.DeviceSource(jnp.asarray(x)).identity() for x in (X, X.copy(), X + 1))
    assert first == same != other


def test_a_kernel_for_a_gpu_widens_thin_narrow_products_wherever_it_is_traced():
    x = jax.ShapeDtypeStruct((10**7, 4), "int8")
    f = oz.jit(lambda x: jnp.matmul(x.T, x, preferred_element_type=np.float32), budget="1MiB")
    (step,) = f.explain(x).passes
    function, types = kernels_of(step).function(step.tiles.tile)
    module = jax.export.export(jax.jit(function), platforms=["cuda"])(*types).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products and not any("xi8>" in line for line in products)


@pytest.mark.parametrize("budget", ["256KiB", "64MiB"])
def test_results_follow_a_committed_argument(budget):
    w = jax.device_put(W, jax.devices("cpu")[2])
    got, want = oz.jit(gradient, budget=budget)(w, on_disk(X)), jax.jit(gradient)(w, X)
    assert_same(got, want)
    assert (got.devices(), got.committed) == (want.devices(), want.committed)
