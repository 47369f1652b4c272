"""Searches, sets, compactions and permutations of long arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats

from outsize.ir import compat
from tests.engine.helpers import check, normal, slow
from tests.engine.test_selection import awkward, check_bits, methods, reads

BUDGET, LENGTH = "256KiB", 20_011
SHUFFLES = {"take rows", "put rows"}


@pytest.mark.parametrize(
    ("side", "dtype", "is_sorted"),
    [
        ("left", np.float32, True),
        ("right", np.float32, False),
        slow("left", np.int32, False),
        slow("right", jnp.bfloat16, True),
        slow("right", np.uint8, True),
    ],
)
def test_a_search_gives_the_positions_of_a_binary_search(side, dtype, is_sorted):
    table, keys = awkward(2 * LENGTH, dtype=dtype), awkward(97, 103, dtype=dtype, seed=0)
    table = np.asarray(jnp.sort(table)) if is_sorted else table
    plan = check_bits(lambda t, k: jnp.searchsorted(t, k, side), table, keys, budget=BUDGET)
    assert "merge search" in methods(plan)


def shifted(t, k):
    i = jnp.searchsorted(t, k)
    return t[i], t[jnp.maximum(i - 3, 0)], t[i - 1], t.at[i].get(mode="fill"), i


SEARCHES = {
    "interp": lambda t, k: jnp.interp(k, t, jnp.arange(len(t), dtype=float) % 7),
    "gradient of interp": lambda t, k: jax.grad(lambda k: jnp.interp(k, t, t * t).sum())(k),
    "digitize": lambda t, k: jnp.digitize(k, t[::-1]),
    "by sorting": lambda t, k: jnp.searchsorted(jnp.flip(t), k, "right", method="sort"),
    "lookups": shifted,
    "mapped keys": lambda t, k: jax.vmap(lambda k: jnp.searchsorted(t, k))(k),
    "mapped tables": lambda t, k: jax.vmap(jnp.searchsorted)(jnp.stack([t, 2 * t]), jnp.stack([k, -k])),
    "in a loop": lambda t, k: lax.fori_loop(0, 2, lambda _, k: jnp.searchsorted(t, k) / len(t) - 0.5, k),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEARCHES)
def test_what_is_built_on_a_search_merges(name):
    table = np.linspace(-2, 2, LENGTH, dtype=np.float32) ** 3
    plan = check(SEARCHES[name], table, 4 * normal(30_011), budget=BUDGET, tolerance=1e-3)
    assert "merge search" in str(plan) and len(plan.passes) < 20


@pytest.mark.slow
def test_a_function_with_the_name_of_a_library_function_keeps_its_meaning():
    @jax.jit
    def searchsorted(table, keys):
        return jnp.searchsorted(table, -keys)

    @jax.jit
    def rankdata(x):
        return stats.rankdata(x) - 1

    table = np.sort(normal(LENGTH))
    check_bits(lambda t, k: (searchsorted(t, k), rankdata(k)), table, normal(LENGTH, seed=1), budget=BUDGET)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((LENGTH, 9001), {}),
        ((LENGTH, 9001), {"method": "sort", "invert": True}),
        ((LENGTH, 9001), {"method": "binary_search"}),
        ((LENGTH, 700), {"invert": True}),
        ((700, LENGTH), {}),
    ],
)
def test_membership(lengths, options):
    x, y = (awkward(n, seed=n).round(3) for n in lengths)
    plan = check_bits(lambda x, y: jnp.isin(x, y, **options), x, y, budget=BUDGET)
    assert ("merge search" in methods(plan)) == (min(lengths) > 700) and plan.kernel_calls < 100


def rows_at(x, size, **options):
    return x[jnp.nonzero(x[:, 0] > 0, size=size, **options)[0]]


COMPACTIONS = {
    "nonzero": lambda x: jnp.nonzero(x > 0, size=x.size + 9, fill_value=-1),
    "too few places": lambda x: jnp.flatnonzero(x > -1, size=LENGTH),
    "nothing picked": lambda x: rows_at(jnp.minimum(x, 0), LENGTH),
    "rows": lambda x: rows_at(x, 15_000, fill_value=-1),
    "clamped filling": lambda x: rows_at(x, 5000, fill_value=10**6),
    "mapped": jax.vmap(lambda x: x[jnp.flatnonzero(x > 0, size=LENGTH)], 1),
    "extract": lambda x: jnp.extract(x > 0, x, size=2 * LENGTH, fill_value=7),
    "place": lambda x: jnp.place(x, x > 0, jnp.arange(9.0), inplace=False),
    "set a few": lambda x: x.at[jnp.nonzero(x[:, 0] > 0, size=5000, fill_value=LENGTH)].set(x[:5000]),
}


@pytest.mark.parametrize("name", [name if name == "rows" else slow(name) for name in COMPACTIONS])
def test_a_compaction_streams(name):
    plan = check_bits(COMPACTIONS[name], awkward(LENGTH, 3), budget=BUDGET)
    assert methods(plan).isdisjoint({*SHUFFLES, "sort rows"})


@pytest.mark.slow
def test_the_gradient_of_a_compaction_streams():
    plan = check(jax.grad(lambda x: jnp.sin(rows_at(x, 15_000)).sum()), normal(LENGTH, 3), budget=BUDGET)
    assert methods(plan).isdisjoint(SHUFFLES)


SETS = {
    "unique": lambda x, y: jnp.unique(x, size=LENGTH, fill_value=9),
    "few unique": lambda x, y: jnp.unique_all(x, size=50),
    "all about unique": lambda x, y: jnp.unique(x, True, True, True, size=LENGTH),
    "union": lambda x, y: jnp.union1d(x, y, size=LENGTH),
    "difference": lambda x, y: jnp.setdiff1d(x, y, size=LENGTH, fill_value=-3),
    "intersection": lambda x, y: jnp.intersect1d(x, y, size=LENGTH),
    "filled intersection": lambda x, y: jnp.intersect1d(x, y, size=LENGTH, fill_value=5),
    "exclusive or": lambda x, y: jnp.setxor1d(x, y, size=2 * LENGTH),
    "filled exclusive or": lambda x, y: jnp.setxor1d(x, y, size=100, fill_value=5),
    "mode": lambda x, y: (stats.mode(x), stats.mode(jnp.stack([x, jnp.where(x > 0, jnp.nan, x)], 1))),
    "ranks": lambda x, y: [stats.rankdata(jnp.nan_to_num(x), m) for m in ("average", "min", "dense")],
    "ranks of lanes": lambda x, y: stats.rankdata(jnp.stack([x, jnp.nan_to_num(y)], 1), "max", axis=0),
    "by another's order": lambda x, y: (y[jnp.argsort(x)], x[jnp.argsort(x, descending=True)]),
    "inverse order": lambda x, y: y.at[jnp.argsort(x, descending=True)].set(x),
    "permutation": lambda x, y: jax.random.permutation(jax.random.key(0), x),
}


@pytest.mark.parametrize(
    ("fill", "mode"),
    [(LENGTH - 1, "fill"), slow(LENGTH, "fill"), slow(LENGTH, "clip"), slow(-1, "fill"), slow(None, "clip")],
)
def test_a_mask_shorter_than_its_table_compacts_it(fill, mode):
    def rises(x):
        (at,) = jnp.nonzero(x[2:] > x[:-2], size=LENGTH, fill_value=fill)
        return x.at[at].get(mode=mode, fill_value=-7 if mode == "fill" else None)

    assert methods(check_bits(rises, normal(LENGTH), budget=BUDGET)).isdisjoint(SHUFFLES)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_what_is_built_on_a_sort_shuffles_no_more(name):
    if name == "exclusive or" and compat.REDUCTIONS_DROP_NAN:
        pytest.skip("it pads with a minimum, in which this version's jax.jit passes over NaN")
    x, y = (awkward(LENGTH, seed=seed).round(3) for seed in (0, 5))
    assert methods(check_bits(SETS[name], x, y, budget=BUDGET)).isdisjoint(SHUFFLES)


@pytest.mark.slow
def test_the_gradient_of_a_sort_is_a_sort():
    def f(x):
        return (jnp.sort(x, axis=0) * jnp.arange(len(x))[:, None]).sum()

    assert methods(check(jax.grad(f), normal(LENGTH, 3).round(2), budget=BUDGET)).isdisjoint(SHUFFLES)


@pytest.mark.parametrize("order", ["random", "sorted", "reversed"])
def test_a_merge_of_runs_is_stable(order):
    x, y = awkward(2, LENGTH).round(1)
    x = {"random": x, "sorted": np.sort(x), "reversed": np.sort(x)[::-1]}[order]
    check_bits(lambda x, y: lax.sort([x, y > 0, y], num_keys=2), x, y, budget="64KiB")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "operands", "most"),
    [
        (jnp.sort, 1, 4),
        (jnp.argsort, 1, 6),
        (jnp.searchsorted, 2, 8),
        (jnp.interp, 3, 30),
        (jnp.isin, 2, 10),
        (lambda x: jnp.unique(x, size=10**9), 1, 8),
        (lambda x: jnp.flatnonzero(x, size=10**9), 1, 5),
        (stats.rankdata, 1, 21),
    ],
)
def test_bytes_moved_for_each_byte_of_an_operand(f, operands, most):
    assert sum(reads(f, *[(10**9,)] * operands)) <= most
