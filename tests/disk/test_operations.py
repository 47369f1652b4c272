"""The named operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.disk.support import LARGE, assert_close, disk, in_memory, values

CALLS = {
    "add": lambda m, a, b: m.add(a, b[:1]),
    "subtract": lambda m, a, b: (oz.sub if m is oz else m.subtract)(2, a),
    "multiply": lambda m, a, b: (oz.mul if m is oz else m.multiply)(a, b),
    "dot": lambda m, a, b: m.dot(m.transpose(a), b),
    "square": lambda m, a, b: m.square(a),
    "sum": lambda m, a, b: m.sum(a, axis=-1),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CALLS)
def test_small_results_and_gradients_are_disk_arrays(name):
    def call(module):
        return lambda a, b: CALLS[name](module, a, b)

    def gradient(module):
        return jax.grad(lambda a, b: module.sum(call(module)(a, b)))

    a, b = disk((4, 3)), disk((4, 3), 1)
    results = [call(oz)(a, b)]
    with oz.memory_budget("1MiB"):
        results += [jax.jit(call(oz))(a, b), gradient(oz)(a, b)]
    assert all(isinstance(result, oz.DiskArray) for result in results)
    assert_close(results, [in_memory(f, a, b) for f in (call(jnp), call(jnp), gradient(jnp))])


def test_a_traced_scalar_has_its_own_gradient(scratch, plans):
    x = disk(LARGE)
    gradient = jax.jit(jax.grad(lambda rate, x: oz.sum(oz.square(oz.mul(rate, x)))))(0.5, x)
    np.testing.assert_allclose(gradient, (values(x) ** 2).sum(), rtol=1e-5)
    assert plans[0].bytes_written == 0


def test_materialize_and_a_full_sum_give_arrays_in_memory(scratch):
    x = disk((4, 4))
    loaded = [oz.materialize(x), oz.materialize(x + 0), jax.jit(oz.materialize)(x), oz.jit(oz.materialize)(x)]
    assert not any(isinstance(result, oz.DiskArray) for result in (*loaded, oz.sum(x), oz.sum(x, (0, 1))))
    assert_close(loaded, [values(x)] * 4)
    assert len(scratch()) == 1
    assert isinstance(jax.grad(lambda x: oz.materialize(x).sum())(x), oz.DiskArray)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "dot", "square", "sum", "transpose", "materialize"])
def test_a_disk_array_is_required(name):
    operands = [jnp.ones(2), 2.0][: 2 if name in ("add", "sub", "mul", "dot") else 1]
    with pytest.raises(TypeError, match=f"oz.{name} needs a DiskArray"):
        getattr(oz, name)(*operands)


def test_dot_is_not_matmul_on_three_axes():
    a = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    x = oz.DiskArray.from_numpy(a)
    np.testing.assert_array_equal(oz.dot(x, x), np.dot(a, a))
    np.testing.assert_array_equal(x @ x, a @ a)
