"""More memory never costs more bytes, and the budget that a refusal names does."""

import itertools
import random

import jax
import jax.numpy as jnp
import pytest
import zarr

import outsize as oz
from outsize.ir.graph import flatten
from outsize.ir.tracing import trace
from outsize.machine import Machine
from outsize.planner.locations import ON_DISK
from outsize.planner.pipeline import plan
from outsize.planner.problem import Problem
from tests.engine.helpers import normal, suggested_budget
from tests.engine.programs import random_program


def traffic(f, arguments, budget):
    """The bytes that a plan moves, with its results on disk at every budget. None if it is refused."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    try:
        made = oz.jit(f, budget=int(budget), out_spaces="disk").explain(*types)
    except (oz.BudgetError, oz.UnsupportedError):
        return None
    return made.bytes_read + made.bytes_written


def assert_never_rises(f, arguments, budgets):
    moved = [traffic(f, arguments, budget) for budget in sorted(budgets)]
    planned = moved[moved.count(None) :]
    assert planned and None not in planned, moved
    # Tiles of other sizes have other halos, and what is less than a page may be read whole.
    for least, later in zip(itertools.accumulate(planned, min), planned[1:]):
        assert later - least <= max(least / 100, 4096), moved


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_a_random_program_moves_no_more_bytes_in_more_memory(seed):
    rng = random.Random(seed)
    f, arguments, _ = random_program(rng, most_elements=200_000)
    assert_never_rises(f, arguments, [2 ** rng.uniform(16, 24) for _ in range(6)] + [2**25])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.abs((x - x.mean(0)) / x.std(0)).max(),
        lambda x: jnp.tanh(x - x.mean(0)).T @ jnp.sin(x),
        lambda x: jax.nn.softmax(x, 0).max(1),
    ],
)
def test_a_program_that_nearly_fits_moves_no_more_bytes_in_more_memory(f):
    budgets = [2**20 * n for n in (64, 900, 1100, 2048, 3000, 4096, 8192)]
    assert_never_rises(f, [jax.ShapeDtypeStruct((2**20, 256), "float32")], budgets)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(8))
def test_the_budget_that_a_refusal_names_would_do(seed):
    f, arguments, _ = random_program(random.Random(seed))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    with pytest.raises((oz.BudgetError, oz.UnsupportedError)) as refusal:
        oz.jit(f, budget=100).explain(*types)
    assert oz.jit(f, budget=suggested_budget(refusal.value)).explain(*types).passes


def test_a_refusal_blames_chunks_that_do_not_fit(tmp_path):
    x = normal(200, 60, 60)
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(100, 60, 60))
    with pytest.raises(oz.BudgetError, match=r"chunks.*\(100, 60, 60\)") as refusal:
        oz.jit(jnp.max, budget="1MiB")(oz.open(tmp_path / "x.zarr"))
    assert oz.jit(jnp.max, budget=suggested_budget(refusal.value))(oz.open(tmp_path / "x.zarr")) == x.max()


def test_a_budget_beyond_the_machine_gets_a_warning():
    with pytest.warns(UserWarning, match="more than the .* of memory"):
        assert oz.jit(jnp.sum, budget="900TiB")(jnp.ones(3)) == 3


@pytest.mark.parametrize("safety", [1, 3, 9])
def test_a_loop_has_room_for_its_body_however_wary_the_planner_is(safety):
    def f(x):
        return jax.lax.fori_loop(0, 2, lambda _, u: u - jnp.roll(u, 3, 0) / u.sum(), x)

    graph = flatten(trace(f, jax.ShapeDtypeStruct((10**6, 10), "float32")).jaxpr)
    made = plan(graph, Problem((ON_DISK,), (ON_DISK,), Machine(2**24, safety=safety)))
    assert made.passes[0].method == "loop of 2 turns"


def test_a_few_bytes_are_not_saved_with_tiny_tiles():
    def every_third_row(parts):
        x = jnp.concatenate(parts)
        return jnp.stack([x, x[::-1]], axis=1)[::3]

    parts = [jax.ShapeDtypeStruct((rows, 41), "float32") for rows in (1_920_704, 448, 1_279_808)]
    assert oz.jit(every_third_row, budget="64MiB").explain(parts).kernel_calls < 2000
