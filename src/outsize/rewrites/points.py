"""Updates of a few elements of a computed array, such as point sources, as arithmetic on every element."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.rewrites.windows import ONE_UPDATE
from outsize.tiling.indexing import SCATTERS, Mode, applies_function, bounded

_MOST_POINTS = 8  # each costs a comparison and a choice for every element


def _earlier_choices(value: Value) -> int:
    count = 0
    while value.node and value.node.name == "select_n":
        count, value = count + 1, value.node.inputs[1]
    return count


@rewrite(*SCATTERS)
def few_points(node: Node, context: RewriteContext) -> Proposal:
    (array, _, updates), numbers = node.inputs, node.params["dimension_numbers"]
    axes = numbers.scatter_dims_to_operand_dims
    if not (array.node and array.node.name in ELEMENTWISE and context.is_large(array.nbytes)):
        return None
    are_points = len(axes) == array.ndim and node.inputs[1].size == updates.size * array.ndim
    if applies_function(node) or not (
        are_points and 0 < updates.size <= _MOST_POINTS - _earlier_choices(array)
    ):
        return None

    def update(x: Array, rows: Array, values: Array) -> Array:
        for row, value in zip(rows.reshape(-1, x.ndim), values.reshape(-1)):
            columns, valid = bounded(row, [x.shape[axis] - 1 for axis in axes])
            if node.params["mode"] != Mode.CLIP:
                columns = [jnp.where(valid, i, -1) for i in columns]
            tests = [lax.broadcasted_iota(i.dtype, x.shape, axis) == i for axis, i in zip(axes, columns)]
            new = ONE_UPDATE[node.name](x, jnp.broadcast_to(value, x.shape))
            x = lax.select(functools.reduce(jnp.logical_and, tests), new, x)
        return x

    # Any other way stores the array, or computes it again around the points.
    return Replacement(update, saving=context.machine.seconds(read=2 * array.nbytes, written=array.nbytes))
