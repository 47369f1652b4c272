"""`DiskArray` by itself, with the mode off."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.disk.mode import is_staging
from outsize.engine import settings
from tests.disk.support import assert_close, check, disk, is_lazy, normal, values


@pytest.fixture
def wide(tmp_path):
    np.save(tmp_path / "wide.npy", np.array([1 + 2.0**-40, 2.0]))
    return oz.open(tmp_path / "wide.npy")


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (1 - x) / 2 + np.ones(4, np.float32) * abs(-x),
        lambda x: np.ones((2, 6), np.float32) @ x,
        lambda x: x.T.reshape(-1).astype(jnp.float16),
        lambda x: (x > 0).sum(0),
        lambda x: x[::2, None, np.array([3, 0])],
        lambda x: x.at[1].add(1.0),
        lambda x: list(x)[-1],
    ],
)
def test_operators_and_methods_need_no_mode(use):
    check(use, disk((6, 4)))


def test_python_values():
    x = oz.DiskArray.from_numpy(3)
    assert (int(x), float(x), bool(x), x.item(), f"{x:03}", "abcd"[x]) == (3, 3.0, True, 3, "003", "d")
    assert oz.DiskArray.from_numpy([[1, 2]]).tolist() == [[1, 2]]


@pytest.mark.parametrize("f", [jnp.sin, jax.lax.sin, jax.jit(jnp.sum), jax.grad(lambda x: x.sum())])
def test_plain_jax_says_how_to_switch_the_mode_on(f):
    with pytest.raises(oz.OutsizeError, match="set_memory_budget"):
        f(disk((2, 2)))


def test_another_thread_has_the_budget_but_not_the_mode(scratch):
    x = disk((4, 4))
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(lambda: (x * 2).block_until_ready()).result(), values(x) * 2)
        assert pool.submit(settings.current).result() is settings.current()
        with pytest.raises(oz.OutsizeError, match="in this thread"):
            pool.submit(jnp.sin, x).result()


def test_budgets_nest_and_end(tmp_path):
    x, default = disk((2, 2)), settings.current()
    with oz.memory_budget("2 MiB", scratch_dir=tmp_path, allow_tmpfs=True):
        with oz.memory_budget("1MB"):
            assert (settings.current().budget, settings.current().scratch.directory) == (10**6, tmp_path)
            oz.set_memory_budget(None)
        assert settings.current().budget == 2**21
        y = jnp.sin(x)
    assert settings.current() is default
    assert y.filename.startswith(str(tmp_path))
    with pytest.raises(oz.OutsizeError, match="memory_budget"):
        jnp.sin(x)


def test_the_budget_can_be_set_for_good():
    try:
        oz.set_memory_budget("1MiB")
        check(jnp.sin, disk((2, 2)))
        assert not is_staging() and jax.jit(is_staging)()
    finally:
        oz.set_memory_budget(None)
    assert settings.current().chosen_budget is None
    with pytest.raises(oz.UnsupportedError, match="tracing"):
        jax.jit(lambda: oz.set_memory_budget("1GB"))()


@pytest.mark.parametrize("size", ["lots", "", 0, -1, True, float("nan"), None])
def test_nonsense_is_no_budget(size):
    with pytest.raises(oz.BudgetError, match="not a size"), oz.memory_budget(size):
        pass


def test_numpy_gets_the_files_own_dtype(wide):
    assert wide.dtype == np.float32
    assert np.asarray(wide)[0] == wide.to_memmap()[0] == 1 + 2.0**-40


def test_x64_may_change_after_opening(wide):
    narrow = wide - 1
    with jax.enable_x64(True):
        exact = wide - 1
        assert (wide.dtype, narrow.dtype) == (np.float64, np.float32)
        assert narrow.tolist() == [0, 1]
    assert (exact * 2).tolist() == [2.0**-39, 2]
    assert np.asarray(exact).dtype == np.float64


@pytest.mark.parametrize("load", [np.asarray, oz.materialize, oz.DiskArray.tolist])
def test_loading_more_than_the_budget_is_refused(load):
    x = disk((100, 100)) + 1
    with oz.memory_budget("32KiB"), pytest.raises(oz.BudgetError, match="to_memmap"):
        load(x)
    assert is_lazy(x)


def test_a_map_outlives_its_array(tmp_path, scratch):
    data = normal((50, 3))
    np.savez_compressed(tmp_path / "packed.npz", data=data)
    maps = [oz.open(tmp_path / "packed.npz", "data").to_memmap(), oz.DiskArray.from_numpy(data).to_memmap()]
    assert not scratch()
    for mapped in maps:
        assert isinstance(mapped, np.memmap) and not mapped.flags.writeable
        np.testing.assert_array_equal(mapped, data)


def test_from_numpy_copies_and_checks():
    data = np.arange(6, dtype=">i8").reshape(2, 3).T
    x = oz.DiskArray.from_numpy(data)
    data[:] = 0
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(oz.OutsizeError, match="numbers"):
        oz.DiskArray.from_numpy(["text"])


def test_showing_an_array_reads_nothing(wide):
    shown, path = wide + 1, wide.filename
    os.remove(path)
    assert repr(wide) == f"DiskArray(float32[2], 16 B, {path})"
    assert all(fact in shown._repr_html_() for fact in ("(2,)", "float32", "8 B", "not computed"))
    with pytest.raises(oz.StorageError, match=r"wide\.npy"):
        np.asarray(wide)


def test_update_leaves_earlier_arrays_and_the_opened_file(wide):
    path, earlier, twin = wide.filename, wide * 2, copy.deepcopy(wide)
    before = np.load(path)
    assert wide.update_(wide + 10) is wide
    assert (wide.tolist(), earlier.tolist()) == ([11, 12], [2, 4])
    np.testing.assert_array_equal(np.load(path), before)
    np.testing.assert_array_equal(twin, before)
    assert wide.update_(np.array([1, 2])).dtype == np.float32


def test_a_jitted_closure_sees_an_update(scratch):
    x = oz.DiskArray.from_numpy([1.0, 2.0])
    totals = [jax.jit(lambda: x.sum()), oz.jit(lambda: x.sum())]
    assert [total() for total in totals] == [3, 3]
    x.update_(x * 2)
    assert [total() for total in totals] == [6, 6]


def test_a_failed_update_changes_nothing():
    x = oz.DiskArray.from_numpy([1, 2])
    with pytest.raises(oz.OutsizeError, match=r"shape \(3,\)"):
        x.update_(np.ones(3))
    with pytest.raises(oz.OutsizeError, match="narrow"):
        x.update_(x / 2)
    with pytest.raises(oz.UnsupportedError, match="tracing"):
        jax.jit(x.update_)(jnp.array([3, 4]))
    with oz.memory_budget("1MiB", scratch_limit=1), pytest.raises(oz.StorageError, match="scratch"):
        x.update_(x + 1)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("source", "target", "inside", "outside"),
    [("uint32", "int32", 2**31 - 1, 2**31), ("int32", "float16", -65504, -70000)],
)
def test_an_update_takes_integers_only_if_they_fit(source, target, inside, outside):
    x = oz.DiskArray.from_numpy(np.zeros(2, target))
    assert x.update_(np.array([1, inside], source)).tolist() == [1, inside]
    with pytest.raises(oz.OutsizeError, match="narrow"):
        x.update_(np.array([2, outside], source))
    assert x.tolist() == [1, inside]


def test_a_pickle_outlives_scratch_space_and_names_an_opened_file(wide):
    computed, opened = pickle.loads(pickle.dumps([disk((3, 2)) + 1, wide]))
    assert_close(computed, normal((3, 2)) + 1)
    assert opened.filename == wide.filename


@pytest.mark.parametrize("wait", [jax.block_until_ready, jax.device_get])
def test_waiting_computes(wait):
    assert not is_lazy(wait({"x": disk((2, 2)) + 1})["x"])


def test_a_mask_under_a_trace_is_left_to_jax():
    x = disk((3, 2))
    assert jax.eval_shape(lambda: x[np.array([True, False, True])]).shape == (2, 2)


def test_the_constructor_points_to_open_and_from_numpy(tmp_path):
    for path in "x.npy", tmp_path / "x.npy":
        with pytest.raises(TypeError, match=r"oz\.open\('.*x\.npy'\)"):
            oz.DiskArray(path)
    with pytest.raises(oz.OutsizeError, match="from_numpy"):
        oz.DiskArray(np.ones(3))
