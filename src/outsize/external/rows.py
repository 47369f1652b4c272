"""Gathers and scatters that no tile can hold, as work on the rows of a stored table."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.external.shuffles import PutRows, TakeRows
from outsize.external.views import Repeated, Reshaped
from outsize.ir.graph import Node, Replacement, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.indexing import SCATTERS, Mode, applies_function, bounded, filled, others, window_sizes

_BAND = 32 * 1024  # bytes of each row, below which a file is read through the gaps between them


def _reach(operand: Value, indexed: Sequence[int], batching: Sequence[int]) -> int:
    """The bytes of the operand that a tile must hold to serve any index, in runs worth reading."""
    axes = [axis for axis in range(min(indexed), operand.ndim) if axis not in batching]
    row = math.prod(operand.shape[axis] for axis in axes if axis > max(indexed)) * operand.dtype.itemsize
    return math.prod(operand.shape[axis] for axis in axes if axis <= max(indexed)) * min(row, _BAND)


def is_beyond_tiles(node: Node, context: RewriteContext) -> bool:
    """Return True if a gather's tiles would each have to go through a large operand."""
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    indexed, sizes = numbers.start_index_map, node.params["slice_sizes"]
    needs_all = context.is_large(node.outputs[0].nbytes + indices.nbytes) or any(
        sizes[a] > 1 for a in indexed
    )
    return needs_all and context.is_large(_reach(operand, indexed, numbers.operand_batching_dims))


def _rows_are_short(operand: Value, addressed: Sequence[int], context: RewriteContext) -> bool:
    return operand.nbytes / math.prod(operand.shape[axis] for axis in addressed) <= context.machine.row


def _coordinates(
    starts: dict[int, Array],
    batching: dict[int, int],
    sizes: Sequence[int],
    batch: Sequence[int],
    axes: Sequence[int],
    shape: Sequence[int],
) -> tuple[tuple[int, ...], list[Array]]:
    """Return the grid of the operand's ``axes``, and in it every row that an index's window covers."""
    grid, dtype = (*batch, *(sizes[axis] for axis in axes)), jnp.result_type(int)
    columns = []
    for i, axis in enumerate(axes):
        column = lax.broadcasted_iota(dtype, grid, batching.get(axis, len(batch) + i))
        if axis in starts:
            column += lax.broadcast_in_dim(starts[axis], grid, range(len(batch)))
        columns.append(column.reshape(-1))
    lengths = tuple(shape[axis] for axis in axes)
    if len(axes) == 1 or math.prod(lengths) > np.iinfo(dtype).max:
        return lengths, columns
    flat = sum(column * math.prod(lengths[i + 1 :]) for i, column in enumerate(columns))
    return (math.prod(lengths),), [jnp.where(functools.reduce(jnp.minimum, columns) < 0, -1, flat)]


def _as_table(x: Array, axes: Sequence[int]) -> Array:
    x = x.transpose([*axes, *others(x.ndim, axes)])
    return x if len(axes) == 1 else Reshaped((math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))(x)[0]


@rewrite("gather")
def take_rows(node: Node, context: RewriteContext) -> Proposal:
    operand, result = node.inputs[0], node.outputs[0]
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    indexed = [int(axis) for axis in numbers.start_index_map]
    if not (operand.size and indexed):
        return None
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    axes = [a for a in range(operand.ndim) if a in indexed or a in batching or sizes[a] < operand.shape[a]]
    is_lookup = axes == list(range(len(axes))) and not batching and context.spares_reading(operand, result)
    if not (is_lookup or is_beyond_tiles(node, context)):
        return None
    if not _rows_are_short(operand, axes, context):
        return Declined("its rows are too long to be held whole")

    def take(x: Array, rows: Array) -> Array:
        columns, valid = bounded(rows, [x.shape[axis] - sizes[axis] for axis in indexed])
        batch, order = valid.shape, [*axes, *others(x.ndim, axes)]
        lengths, coordinates = _coordinates(
            dict(zip(indexed, columns)), batching, sizes, batch, axes, x.shape
        )
        (taken,) = TakeRows(lengths)(_as_table(x, axes), *coordinates)
        kept = [axis for axis in order if axis not in numbers.collapsed_slice_dims and axis not in batching]
        taken = taken.reshape(*batch, *(sizes[axis] for axis in kept))
        places = [
            *others(result.ndim, numbers.offset_dims),
            *(numbers.offset_dims[sorted(kept).index(a)] for a in kept),
        ]
        return filled(node, taken.transpose(np.argsort(places).tolist()), valid)

    return take


@rewrite(*SCATTERS)
def put_rows(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    indexed, sizes = [int(axis) for axis in numbers.scatter_dims_to_operand_dims], window_sizes(node)
    if not (updates.size and context.is_large(operand.nbytes)) or applies_function(node):
        return None
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    axes = [a for a in range(operand.ndim) if a in indexed or a in batching or sizes[a] < operand.shape[a]]
    is_cut = all(sizes[axis] == 1 if axis in indexed else axis in batching for axis in axes)
    needs_all = context.is_large(updates.nbytes + indices.nbytes) or not is_cut
    if not (indexed and needs_all and context.is_large(_reach(operand, indexed, list(batching)))):
        return None
    if not _rows_are_short(operand, axes, context):
        return Declined("its rows are too long to be held whole")

    def put(x: Array, rows: Array, values: Array) -> Array:
        columns, valid = bounded(rows, [operand.shape[axis] - sizes[axis] for axis in indexed])
        if node.params["mode"] != Mode.CLIP:  # a row with a negative coordinate is dropped
            columns[0] = jnp.where(valid, columns[0], -sizes[indexed[0]])
        order = [*axes, *others(operand.ndim, axes)]
        starts = dict(zip(indexed, columns))
        lengths, coordinates = _coordinates(starts, batching, sizes, valid.shape, axes, operand.shape)
        windows = others(operand.ndim, numbers.inserted_window_dims, list(batching))
        window_order = [numbers.update_window_dims[windows.index(axis)] for axis in order if axis in windows]
        values = values.transpose([*others(values.ndim, numbers.update_window_dims), *window_order])
        shape = (math.prod(lengths), *(operand.shape[axis] for axis in order[len(axes) :]))
        table = _as_table(x, axes) if x.ndim else Repeated(shape)(x)[0]
        values = values.reshape(-1, *table.shape[1:])
        (table,) = PutRows(lengths, node.name)(table, values, *coordinates)
        return table.reshape([operand.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    start = operand.node  # of a gradient or a histogram, zeros that need not be stored
    is_constant = start and start.name == "broadcast_in_dim" and not start.inputs[0].ndim
    return Replacement(put, [start.inputs[0], indices, updates]) if start and is_constant else put
