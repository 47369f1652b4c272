"""Gathers and scatters that no tile can hold, recast as work on the rows of a stored table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.program.graph import Node, Value
from outsize.tiling.indexing import SCATTERS, Mode, applies_function, bounded, filled, others, window_sizes
from outsize.tiling.rules import Scope, expansion
from outsize.tiling.stored import put_rows_p, reshaped_p, take_rows_p

_ONE_UPDATE: dict[str, Any] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _reach(operand: Value, indexed: Sequence[int], batching: Sequence[int]) -> int:
    """The bytes of the operand that a tile must hold to serve any index, in runs worth reading."""
    axes = [axis for axis in range(min(indexed), operand.ndim) if axis not in batching]
    return math.prod(operand.shape[axis] for axis in axes) * operand.dtype.itemsize


def _rows_are_short(operand: Value, addressed: Sequence[int], scope: Scope) -> bool:
    return operand.nbytes / math.prod(operand.shape[axis] for axis in addressed) <= scope.budget / 32


def _coordinates(
    starts: dict[int, Array],
    batching: dict[int, int],
    sizes: Sequence[int],
    batch: Sequence[int],
    axes: Sequence[int],
) -> list[Array]:
    """For each of the operand's ``axes``, the coordinate of every row that an index's window covers."""
    grid, dtype = (*batch, *(sizes[axis] for axis in axes)), jnp.result_type(int)
    columns = []
    for i, axis in enumerate(axes):
        column = lax.broadcasted_iota(dtype, grid, batching.get(axis, len(batch) + i))
        if axis in starts:
            column += lax.broadcast_in_dim(starts[axis], grid, range(len(batch)))
        columns.append(column.reshape(-1))
    return columns


def _as_table(x: Array, axes: Sequence[int]) -> Array:
    x = x.transpose([*axes, *others(x.ndim, axes)])
    return (
        x
        if len(axes) == 1
        else reshaped_p.bind(x, shape=(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))
    )


@expansion("gather")
def take_rows(node: Node, scope: Scope) -> Callable[..., Any] | None:
    (operand, indices), (result,) = node.inputs, node.outputs
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    indexed = [int(axis) for axis in numbers.start_index_map]
    if not (operand.size and indexed):
        return None
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    axes = [a for a in range(operand.ndim) if a in indexed or a in batching or sizes[a] < operand.shape[a]]
    is_lookup = axes == list(range(len(axes))) and not batching and scope.spares_reading(operand, result)
    needs_all = scope.is_large(result.nbytes + indices.nbytes) or any(sizes[axis] > 1 for axis in indexed)
    is_beyond_tiles = needs_all and scope.is_large(_reach(operand, indexed, list(batching)))
    if not ((is_lookup or is_beyond_tiles) and _rows_are_short(operand, axes, scope)):
        return None

    def take(x: Array, rows: Array) -> Array:
        columns, valid = bounded(rows, [x.shape[axis] - sizes[axis] for axis in indexed])
        batch, order = valid.shape, [*axes, *others(x.ndim, axes)]
        coordinates = _coordinates(dict(zip(indexed, columns)), batching, sizes, batch, axes)
        taken = take_rows_p.bind(_as_table(x, axes), *coordinates, lengths=tuple(x.shape[a] for a in axes))
        kept = [axis for axis in order if axis not in numbers.collapsed_slice_dims and axis not in batching]
        taken = taken.reshape(*batch, *(sizes[axis] for axis in kept))
        places = [
            *others(result.ndim, numbers.offset_dims),
            *(numbers.offset_dims[sorted(kept).index(a)] for a in kept),
        ]
        return filled(node, taken.transpose(np.argsort(places).tolist()), valid)

    return take


@expansion(*SCATTERS)
def put_rows(node: Node, scope: Scope) -> Callable[..., Any] | None:
    (operand, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    indexed, sizes = [int(axis) for axis in numbers.scatter_dims_to_operand_dims], window_sizes(node)
    if not updates.size:
        return lambda x, rows, values: x
    if not scope.is_large(operand.nbytes) or applies_function(node):
        return None
    if update := as_dynamic_update(node):
        return update
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    axes = [a for a in range(operand.ndim) if a in indexed or a in batching or sizes[a] < operand.shape[a]]
    is_cut = all(sizes[axis] == 1 if axis in indexed else axis in batching for axis in axes)
    needs_all = scope.is_large(updates.nbytes + indices.nbytes) or not is_cut
    if not (indexed and needs_all and scope.is_large(_reach(operand, indexed, list(batching)))):
        return None
    if not _rows_are_short(operand, axes, scope):
        return None

    def put(x: Array, rows: Array, values: Array) -> Array:
        columns, valid = bounded(rows, [x.shape[axis] - sizes[axis] for axis in indexed])
        if node.params["mode"] != Mode.CLIP:  # a row with a negative coordinate is dropped
            columns[0] = jnp.where(valid, columns[0], -sizes[indexed[0]])
        order = [*axes, *others(x.ndim, axes)]
        coordinates = _coordinates(dict(zip(indexed, columns)), batching, sizes, valid.shape, axes)
        windows = others(x.ndim, numbers.inserted_window_dims, list(batching))
        window_order = [numbers.update_window_dims[windows.index(axis)] for axis in order if axis in windows]
        values = values.transpose([*others(values.ndim, numbers.update_window_dims), *window_order])
        table, lengths = _as_table(x, axes), tuple(x.shape[axis] for axis in axes)
        values = values.reshape(-1, *table.shape[1:])
        table = put_rows_p.bind(table, values, *coordinates, lengths=lengths, scatter=node.name)
        return table.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    return put


def as_dynamic_update(node: Node) -> Callable[..., Any] | None:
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
        new = _ONE_UPDATE[node.name](old, values.reshape(sizes))
        return lax.dynamic_update_slice(
            x, new if node.params["mode"] == Mode.CLIP else jnp.where(valid, new, old), starts
        )

    return update
