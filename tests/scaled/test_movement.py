import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.scaled import ScaledArray, as_scaled, autoscale
from tests.scaled.support import (
    E4M3,
    INT8,
    check,
    decoded,
    equations,
    meaning,
    measures,
    normal,
    operand_dtypes,
)

ROWS = np.array([3, 0, 3])
MOVES = {
    "transpose": lambda x: x.transpose(2, 0, 1),
    "broadcast": lambda x: jnp.broadcast_to(x[:, None], (2, 4, 3, 6, 6)),
    "merge": lambda x: x.reshape(24, 1, 6),
    "divide": lambda x: x.reshape(4, 6, 2, 3),
    "regroup": lambda x: x.reshape(3, 8, 6),
    "slice": lambda x: x[1:, 5, ::2],
    "reverse": lambda x: x[::-1, :, ::-1],
    "dynamic slice": lambda x: lax.dynamic_slice(x, (jnp.int32(9), 1, 3), (2, 3, 6)),
    "split": lambda x: jnp.split(x, [1], 2)[1],
    "pad": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 1), (0, 0, 0)]),
    "rows": lambda x: x[ROWS],
    "columns": lambda x: x[:, :4, ROWS],
    "points": lambda x: x[ROWS, :, ROWS],
    "missing rows": lambda x: jnp.take(x, ROWS + 1, 0),
    "filled rows": lambda x: x.at[ROWS + 1].get(mode="fill", fill_value=1e-20),
    "along": lambda x: jnp.take_along_axis(x, np.arange(48).reshape(4, 6, 2) % 5, 2),
}
LAYOUTS = {
    "whole": ((), {}),
    "rows": ((4, 6, 1), {}),
    "columns": ((6,), {}),
    "blocks": ((4, 6, 2), {"block": 4}),
    "shared leading blocks": ((2, 1, 6), {"block": 3, "axis": 0}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_moved_elements_are_exact(dtype, layout):
    shape, blocks = LAYOUTS[layout]
    x = ScaledArray((normal(4, 6, 6) * 30).astype(dtype), np.exp(normal(*shape) * 9), **blocks)

    def moved(x):  # as bits, which are integers and so leave without rounding
        return {name: lax.bitcast_convert_type(move(x), jnp.int32) for name, move in MOVES.items()}

    got, want = jax.jit(autoscale(moved))(x), jax.jit(moved)(decoded(x))
    for name in MOVES:
        np.testing.assert_array_equal(got[name].view("f4"), want[name].view("f4"), err_msg=name)


@pytest.mark.parametrize("name", [name for name in MOVES if name != "filled rows"])
def test_moving_needs_no_measuring(name):
    assert not measures(autoscale(MOVES[name]), as_scaled(normal(4, 6, 6), E4M3))


@pytest.mark.parametrize("layout", [{}, {"axis": 1}, {"axis": 0}, {"block": 4}])
@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_a_lookup_touches_only_its_rows(dtype, layout):
    table, lookup = as_scaled(normal(50, 8), dtype, **layout), autoscale(lambda table, rows: table[rows])
    assert (dtype, jnp.int32) in operand_dtypes("gather", lookup, table, ROWS)
    assert all(v.aval.size < table.size for eqn in equations(lookup, table, ROWS) for v in eqn.outvars)
    rows = jax.jit(lookup)(table, ROWS)
    assert not measures(lookup, table, ROWS)
    np.testing.assert_array_equal(meaning(rows), meaning(table)[ROWS])


def test_a_factor_does_not_reach_the_fill_value():
    table = as_scaled(normal(3, 4), E4M3)
    check(lambda table: (table * 3).at[ROWS].get(mode="fill", fill_value=5), table, within=1e-6)
