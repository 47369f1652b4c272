"""A donated array in scratch space is updated where it lies, and nobody sees it change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz

TABLE = np.random.default_rng(0).standard_normal((20_000, 32), np.float32)
ROWS = np.array([7, 19_999, 7, 50_000, 300])
UPDATES = {
    "row": lambda a, i: a.at[i[0]].set(1.0),
    "rows": lambda a, i: a.at[i].add(jnp.arange(32.0)),
    "swap": lambda a, i: a.at[i[0]].set(a[i[1]]).at[i[1]].set(a[i[0]]),
    "box": lambda a, i: lax.dynamic_update_slice(a, jnp.ones((100, 5)), (i[4], i[0])),
    "elements": lambda a, i: a.at[i, 3].multiply(2.0),
}


def donating(f):
    return oz.jit(f, budget="1MiB", donate_argnums=0)


@pytest.mark.parametrize("name", UPDATES)
def test_only_the_updated_parts_move(name):
    def f(a, i):
        return i.sum(), UPDATES[name](a, i), a[7]

    table = oz.DiskArray.from_numpy(TABLE)
    lazy = table + 1
    run = donating(f).profile(table, ROWS)
    assert run.bytes_read + run.bytes_written < TABLE.nbytes / 20
    for got, want in zip(run.result, jax.jit(f)(TABLE, ROWS), strict=True):
        np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(lazy, TABLE + 1)
    np.testing.assert_array_equal(table, TABLE)


def test_a_loop_copies_once_while_its_first_array_is_held():
    step = donating(UPDATES["rows"])
    first = table = oz.DiskArray.from_numpy(TABLE)
    written, want = 0, jnp.asarray(TABLE)
    for turn in range(6):
        run = step.profile(table, ROWS + turn)
        table, written, want = run.result, written + run.bytes_written, UPDATES["rows"](want, ROWS + turn)
    assert TABLE.nbytes < written < 1.1 * TABLE.nbytes
    np.testing.assert_allclose(table, want, atol=1e-5)
    np.testing.assert_array_equal(first, TABLE)


def test_inputs_and_maps_never_change(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    scratch = oz.DiskArray.from_numpy(TABLE)
    mapped = scratch.to_memmap()
    for table in (oz.open(tmp_path / "table.npy"), scratch):
        assert np.asarray(donating(UPDATES["row"])(table, ROWS))[7, 0] == 1
    np.testing.assert_array_equal(np.load(tmp_path / "table.npy"), TABLE)
    np.testing.assert_array_equal(mapped, TABLE)
