"""When work runs, and what it leaves on disk."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.disk import lazy
from outsize.engine.options import CallOptions
from outsize.extend import trace
from tests.disk.support import LARGE, assert_close, check, disk, is_lazy, normal, values

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_chain_is_one_pass_that_writes_nothing(scratch, plans):
    x, m = disk(LARGE), normal(LARGE[1], 1)
    y = (x - m) ** 2
    assert is_lazy(y) and not plans
    for _ in range(5):
        np.testing.assert_allclose(y.sum(), ((values(x) - m) ** 2).sum(), rtol=1e-5)
    assert {(len(p.passes), p.bytes_read, p.bytes_written) for p in plans} == {(1, x.nbytes, 0)}
    assert len(scratch()) == 1


def test_a_dear_array_is_stored_at_its_second_use():
    y = disk(LARGE) @ normal((LARGE[1], LARGE[1]))
    y.sum()
    assert is_lazy(y)
    y.mean()
    assert not is_lazy(y)


def test_small_operands_may_change_or_be_donated_afterwards():
    x, mutable, donated = disk(LARGE), np.ones(LARGE[1], np.float32), jnp.full(LARGE[1], 2.0)
    y = x * mutable + donated
    mutable[:] = 0
    jax.jit(lambda v: v * 0, donate_argnums=0)(donated)
    assert donated.is_deleted()
    assert_close(y, values(x) + 2)


def test_effects_happen_once_and_at_once():
    seen = []

    @jax.jit
    def f(x):
        jax.debug.callback(seen.append, x[0, 0])
        return x + 1

    x = disk(LARGE)
    y = f(x)
    jax.effects_barrier()
    assert len(seen) == 1
    assert_close(y, values(x) + 1)
    assert len(seen) == 1


def test_results_never_share_a_file():
    x = disk(LARGE)
    arrays = [x, *jax.jit(lambda x: (x, x + 1, x + 1))(x), x + 1, x + 1, x.copy()]
    assert len({array.filename for array in arrays}) == len(arrays)


def test_another_file_needs_no_new_trace_or_plan(plans):
    traces = []

    @jax.jit
    def f(x):
        traces.append(None)
        return x.sum()

    assert f(disk(LARGE, 1) * 2) != f(disk(LARGE, 2) * 3)
    assert len(traces) == 1 and plans[0] is plans[1]


def test_files_go_with_their_arrays(scratch):
    x = disk(LARGE)
    y = x + 1
    del x
    assert len(scratch()) == 1
    gradient = jax.grad(lambda y: jnp.sin(y).sum())(y.block_until_ready()).block_until_ready()
    assert len(scratch()) == 2
    del y, gradient
    assert not scratch()


def test_a_long_chain_is_cut(plans):
    x = start = disk((64, 8))
    for _ in range(600):
        x = x + 1
    np.testing.assert_allclose(values(x), values(start) + 600, rtol=1e-5)
    assert 5 <= len(plans) <= 20 and len(set(map(id, plans))) <= 2


def test_an_eager_loop_settles_into_the_same_plans(scratch, plans):
    w, expected = disk((64, 8)), normal((64, 8))
    for step in range(40):
        w = w - 0.01 * jax.grad(lambda w: (w**2).sum())(w)
        expected *= 0.98
        if step == 15:
            known = set(map(id, plans))
    assert set(map(id, plans)) == known and len(scratch()) <= 3
    assert_close(w, expected)


def test_large_arrays_are_made_on_disk():
    assert is_lazy(jnp.zeros((10**6, 10**5)))
    assert isinstance(check(lambda key: jax.random.uniform(jax.random.key(key), LARGE), 3), oz.DiskArray)


def test_a_large_intermediate_of_small_arrays_is_tiled(plans):
    check(jax.jit(lambda v: jnp.exp(-((v[:, None] - v) ** 2)).sum(1)), normal(1000))
    assert len(plans) == 1


def test_a_large_operand_in_memory_is_used_at_once():
    assert not is_lazy(check(jnp.add, disk(LARGE), normal(LARGE, 1)))


@pytest.mark.cpu_only("needs two devices")
def test_small_work_is_left_to_jax(plans):
    ref, mesh = jax.new_ref(jnp.zeros(3)), jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    jax.jit(lambda ref: ref.set(jnp.ones(3)))(ref)
    ref[0] = 2.0
    assert ref[...].tolist() == [2, 1, 1]
    summed = jax.shard_map(lambda v: jax.lax.psum(v, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    assert summed(jnp.arange(2)).tolist() == [1]
    assert jnp.unique(jnp.array([2, 1, 2])).tolist() == [1, 2]
    assert jax.device_put(np.ones(2), jax.devices()[1]).devices() == {jax.devices()[1]}
    assert not plans


def test_weak_types_survive():
    _, rate = jax.jit(lambda x, rate: (x * rate, rate / 2))(disk(LARGE), 0.5)
    assert rate.weak_type


def test_random_keys_can_be_on_disk():
    def draw(seed):
        return jax.vmap(jax.random.uniform)(
            jax.block_until_ready(jax.random.split(jax.random.key(seed), 9000))
        )

    check(draw, 0)


def test_a_lazy_error_names_the_line_that_asked():
    with pytest.raises(oz.UnsupportedError, match=r"eig.*test_laziness.py"):
        jnp.linalg.eigvals(disk((400, 400))).block_until_ready()


def test_a_program_can_absorb_its_lazy_arguments(plans):
    x = disk(LARGE)
    y, scale = x.T * 2, jnp.float32(3)
    program = trace(lambda y, scale: (y.sum() * scale, y + x.T), y, scale)
    total, shifted = lazy.bind_call(program, [y, scale], [None, None]).run(CallOptions.within())
    assert is_lazy(y) and len(plans) == 1
    assert_close((total, shifted), (values(x).sum() * 6, values(x).T * 3), 1e-4)


@pytest.mark.cpu_only("needs two devices")
def test_a_jitted_function_in_memory_keeps_its_options_and_can_be_freed():
    def double(x):
        return 2 * x

    device, freed = jax.devices()[1], weakref.ref(double)
    placed = jax.jit(double, out_shardings=jax.sharding.SingleDeviceSharding(device))
    x = jnp.ones(3)
    assert jax.jit(double)(x).devices() != placed(x).devices() == {device}
    assert jax.jit(double, donate_argnums=0)(x).tolist() == [2, 2, 2] and x.is_deleted()
    del double, placed
    gc.collect()
    assert freed() is None
