"""Dynamic slices and updates of a large array, as windows that move with the tile."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.folding import known_value
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import store_p
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.indexing import (
    SCATTERS,
    Mode,
    applies_function,
    bounded,
    from_slices,
    slice_corners,
    window_sizes,
)
from outsize.tiling.rules import Kind, tiling_of
from outsize.tiling.slices import clamped, shift_p

_MOST_WINDOWS = 8  # each is a box of its own in a kernel
ONE_UPDATE: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _starts(shape: Sequence[int], part: Sequence[int], starts: Sequence[Array]) -> dict[int, Array]:
    room = [outer - inner for outer, inner in zip(shape, part)]
    return {axis: clamped(start, room[axis]) for axis, start in enumerate(starts) if room[axis]}


def known_corner(
    array: Value, part: Value, starts: Sequence[Value], context: RewriteContext
) -> list[int] | None:
    """Return the first index of a window, if it is known before the program runs."""
    corner = []
    for outer, inner, start in zip(array.shape, part.shape, starts):
        known = known_value(start, context.constants) if inner < outer else 0
        if known is None:
            return None
        corner.append(min(max(int(known), 0), outer - inner))
    return corner


def _shifted(x: Array, starts: dict[int, Array], shape: tuple[int, ...]) -> Array:
    return shift_p.bind(x, *map(store_p.bind, starts.values()), axes=tuple(starts), shape=shape)


def stays_in_tiles(array: Value, part: Value, context: RewriteContext) -> bool:
    """Return True if every tile can hold the axes along which a window moves, as with short rows."""
    first = next((axis for axis in range(array.ndim) if part.shape[axis] < array.shape[axis]), 0)
    return math.prod(array.shape[first:]) * array.dtype.itemsize <= context.machine.untiled


@rewrite("dynamic_slice")
def moving_window(node: Node, context: RewriteContext) -> Proposal:
    """Windowed along every axis, once the start is known; only the slice is read."""
    (operand, *starts), result = node.inputs, node.outputs[0]
    if not (context.is_large(operand.nbytes) or context.spares_reading(operand, result)):
        return None
    if (corner := known_corner(operand, result, starts, context)) is not None:
        return Replacement(
            lambda x: lax.slice(x, corner, [a + n for a, n in zip(corner, result.shape)]), [operand]
        )
    return lambda x, *starts: _shifted(x, _starts(x.shape, result.shape, starts), result.shape)


@rewrite("dynamic_update_slice")
def masked_update(node: Node, context: RewriteContext) -> Proposal:
    """Windowed along every axis, once the start is known; in place on the carry of a loop."""
    operand, new, *starts = node.inputs
    if not context.is_large(operand.nbytes):
        return None
    if not new.size or new.shape == operand.shape:
        return lambda x, part, *indices: part if new.size else x
    corner = known_corner(operand, new, starts, context)
    if corner is None and stays_in_tiles(operand, new, context):
        return Declined("each tile can be updated by itself")

    def update(x: Array, part: Array, *indices: Array) -> Array:
        firsts = _starts(x.shape, part.shape, indices)
        inside = jnp.ones(x.shape, bool)
        for axis, start in firsts.items():
            position = lax.broadcasted_iota(start.dtype, x.shape, axis) - (corner[axis] if corner else start)
            inside &= (position >= 0) & (position < part.shape[axis])
        if corner and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            padding = [(a, n - m - a, 0) for a, n, m in zip(corner, x.shape, part.shape)]
            return lax.select(inside, lax.pad(part, jnp.zeros((), x.dtype), padding), x)
        return lax.select(
            inside, _shifted(part, {axis: -start for axis, start in firsts.items()}, x.shape), x
        )

    return update


def masked_updates(value: Value) -> int:
    """Count the results of `masked_update` that lead to a value, one after the other."""
    count = 0
    while (node := value.node) and node.name == "select_n" and len(node.inputs) == 3:
        placed = node.inputs[2].node
        if not (placed and placed.name in ("shift", "pad")):
            break
        if placed.name == "pad" and 2 * placed.inputs[0].size > value.size:  # the next step of a stencil
            break
        count, value = count + 1, node.inputs[1]
    return count


@rewrite(*SCATTERS)
def single_update(node: Node, context: RewriteContext) -> Proposal:
    operand, _, updates = node.inputs
    if not updates.size:
        return lambda x, rows, values: x
    update = as_dynamic_update(node) if context.is_large(operand.nbytes) else None
    # Any other way copies the array once more, to update it on disk.
    return update and update._replace(
        saving=context.machine.seconds(read=operand.nbytes, written=operand.nbytes)
    )


def _is_lazy(value: Value, context: RewriteContext) -> bool:
    """Return True if any box of a value can be computed from about as much of stored arrays."""
    seen, waiting = {value}, [value]
    while waiting:
        node = waiting.pop().node
        if node and any(factor.kind is not Kind.PARALLEL for factor in tiling_of(node).factors):
            return False
        fresh = {v for v in (node.inputs if node else ()) if context.is_large(v.nbytes)} - seen
        seen |= fresh
        waiting += fresh
    return True


@rewrite("gather")
def few_windows(node: Node, context: RewriteContext) -> Proposal:
    # A gather could not cut such windows, and would compute all of its operand to find them.
    (operand, indices), (result,), sizes = node.inputs, node.outputs, node.params["slice_sizes"]
    count = math.prod(indices.shape[:-1])
    if not (indices.size and count <= _MOST_WINDOWS and result.size == count * math.prod(sizes)):
        return None
    is_lazy = operand.node and context.is_large(operand.nbytes) and _is_lazy(operand, context)
    are_spared = is_lazy and not stays_in_tiles(operand, Value(sizes, operand.dtype), context)
    if not (are_spared or (count == 1 and context.is_large(result.nbytes))):
        return None

    def windows(x: Array, rows: Array) -> Array:
        corners, valid = slice_corners(node, rows)
        starts = [[corner[at] for corner in corners] for at in np.ndindex(valid.shape)]
        return from_slices(node, jnp.stack([lax.dynamic_slice(x, start, sizes) for start in starts]), valid)

    return Replacement(
        windows, saving=1.5 * context.machine.seconds(read=result.nbytes, written=result.nbytes)
    )


def as_dynamic_update(node: Node) -> Replacement | None:
    """A scatter with a single index, as a dynamic update; None for any other node."""
    if node.name not in SCATTERS or applies_function(node):
        return None
    numbers, sizes = node.params["dimension_numbers"], window_sizes(node)
    indexed = numbers.scatter_dims_to_operand_dims
    if (
        node.inputs[1].size != len(indexed)
        or numbers.operand_batching_dims
        or node.inputs[2].size != math.prod(sizes)
    ):
        return None

    def update(x: Array, row: Array, values: Array) -> Array:
        columns, valid = bounded(row.reshape(-1), [x.shape[axis] - sizes[axis] for axis in indexed])
        given = dict(zip(indexed, columns))
        starts = [given.get(axis, jnp.zeros((), int)) for axis in range(x.ndim)]
        old = lax.dynamic_slice(x, starts, sizes)
        new = ONE_UPDATE[node.name](old, values.reshape(sizes))
        return lax.dynamic_update_slice(
            x, new if node.params["mode"] == Mode.CLIP else jnp.where(valid, new, old), starts
        )

    return Replacement(update)
