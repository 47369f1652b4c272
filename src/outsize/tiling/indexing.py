"""Gathers and scatters within tiles."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import Node, Value
from outsize.tiling.limits import require_count_fits
from outsize.tiling.reductions import accumulator_dtype, combining, neutral
from outsize.tiling.rules import (
    INDEXING,
    Axis,
    Factor,
    Flow,
    Kind,
    Reduction,
    TileContext,
    Tiling,
    parallel,
    rule,
)
from outsize.tiling.slices import clamped
from outsize.tiling.spans import whole

Mode = lax.GatherScatterMode
# Each scatter, the combiner of its partial results, and the function that applies it.
SCATTERS: dict[str, tuple[str | None, Callable[..., Array]]] = {
    "scatter": (None, lax.scatter),
    "scatter-add": ("sum", lax.scatter_add),
    "scatter-sub": ("sum", lax.scatter_sub),
    "scatter-mul": ("prod", lax.scatter_mul),
    "scatter-min": ("min", lax.scatter_min),
    "scatter-max": ("max", lax.scatter_max),
}


def others(count: int, *excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if not any(axis in axes for axes in excluded)]


def bounded(indices: Array, limits: Sequence[int]) -> tuple[list[Array], Array]:
    """The columns of ``indices`` clamped to their limits, and which rows needed no clamping."""
    columns = [indices[..., i] for i in range(len(limits))]
    inside = [clamped(column, limit) for column, limit in zip(columns, limits)]
    valid = jnp.ones(indices.shape[:-1], bool)
    for column, kept in zip(columns, inside):
        valid &= column == kept.astype(column.dtype)
    return inside, valid


def filled(node: Node, values: Array, valid: Array) -> Array:
    """A gather's ``values``, with its fill value where its mode asks for that."""
    if node.params["mode"] != Mode.FILL_OR_DROP:
        return values
    batch = others(values.ndim, node.params["dimension_numbers"].offset_dims)
    fill = lax.full_like(values, node.params["fill_value"])
    return lax.select(lax.broadcast_in_dim(valid, values.shape, batch), values, fill)


def index_columns(indices: Value) -> list[Value]:
    """Return the value that holds each ``indices[..., i]``."""
    node = indices.node
    if node and node.name == "concatenate" and node.params["dimension"] == indices.ndim - 1:
        return [column for part in node.inputs for column in index_columns(part)]
    return [indices] * indices.shape[-1]


def slice_corners(node: Node, indices: Array) -> tuple[list[Array], Array]:
    """Return where a gather's slices start along each axis of its operand, and which needed no clamping."""
    shape, numbers, sizes = node.inputs[0].shape, node.params["dimension_numbers"], node.params["slice_sizes"]
    columns, valid = bounded(indices, [shape[axis] - sizes[axis] for axis in numbers.start_index_map])
    corners = dict(zip(numbers.start_index_map, columns))
    for axis, position in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        corners[axis] = lax.broadcasted_iota(jnp.result_type(int), valid.shape, position)
    return [corners.get(axis, jnp.zeros(valid.shape, int)) for axis in range(len(shape))], valid


def from_slices(node: Node, slices: Array, valid: Array) -> Array:
    """Return a gather's result, given its slices in the order of its indices."""
    shape, offsets = node.outputs[0].shape, node.params["dimension_numbers"].offset_dims
    places = [*others(len(shape), offsets), *offsets]
    slices = slices.reshape([shape[place] for place in places])
    return filled(node, slices.transpose(np.argsort(places).tolist()), valid)


def _latest(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
    """Merge states of values and of whether each was found."""
    return [lax.select(higher[1], higher[0], lower[0]), lower[1] | higher[1]]


@rule("gather")
def gather(node: Node) -> Tiling | None:
    """Parallel along the result, reduced along indexed axes; a lookup in a file reads only its rows."""
    (operand, indices), (result,) = node.inputs, node.outputs
    if not (operand.size and indices.size and result.size):
        return None
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    indexed = [int(axis) for axis in numbers.start_index_map]
    batch = others(result.ndim, numbers.offset_dims)
    windows = others(operand.ndim, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    factors = parallel(result.shape)
    axes: list[Axis] = [None] * operand.ndim
    for axis, position in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        axes[axis] = batch[position]
    for axis, offset in zip(windows, numbers.offset_dims):
        if axis in indexed:
            factors[offset] = Factor(sizes[axis], Kind.WHOLE)
        else:
            axes[axis] = int(offset)
    for axis in indexed:
        if sizes[axis] == 1:
            axes[axis] = len(factors)
            factors.append(Factor(operand.shape[axis], Kind.REDUCED))

    def tile_sizes(x: Array) -> tuple[int, ...]:
        return tuple(x.shape[a] if a in windows and a not in indexed else n for a, n in enumerate(sizes))

    def emit(tile: TileContext, x: Array, rows: Array) -> list[Array]:
        return tile.bind(x, rows, slice_sizes=tile_sizes(x), indices_are_sorted=False, unique_indices=False)

    def partial(tile: TileContext, x: Array, rows: Array) -> list[Array]:
        columns, valid = bounded(rows, [operand.shape[axis] - sizes[axis] for axis in indexed])
        local = jnp.stack([c - tile.coords.start(tile.boxes[0][a]) for c, a in zip(columns, indexed)], -1)
        _, found = bounded(local, [x.shape[axis] - sizes[axis] for axis in indexed])
        values = lax.gather(x, local, numbers, tile_sizes(x), mode=Mode.CLIP)
        return [filled(node, values, valid), lax.broadcast_in_dim(found, values.shape, batch)]

    return Tiling(
        factors,
        [axes, [*batch, None]],
        [range(result.ndim)],
        emit,
        Reduction(partial, _latest, 2),
        cost=INDEXING,
        free_factors=range(result.ndim, len(factors)),
        flow=Flow.SELECTS,
    )


def window_sizes(node: Node) -> list[int]:
    """The size, along each axis of a scatter's operand, of what one index updates."""
    numbers, (operand, _, updates) = node.params["dimension_numbers"], node.inputs
    windows = others(operand.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    sizes = {axis: updates.shape[at] for axis, at in zip(windows, numbers.update_window_dims)}
    return [sizes.get(axis, 1) for axis in range(operand.ndim)]


def as_gather(node: Node) -> tuple[lax.GatherDimensionNumbers, list[int]]:
    """Return the parameters of the gather that reads what a scatter updates."""
    return lax.GatherDimensionNumbers(*node.params["dimension_numbers"]), window_sizes(node)


def applies_function(node: Node) -> bool:
    """Whether a scatter is ``x.at[i].apply(f)``, which shares its primitive with ``set``."""
    return node.name == "scatter" and node.params["update_jaxpr"] is not None


@rule(*SCATTERS)
def scatter(node: Node) -> Tiling | None:
    """Parallel along the operand, reduced along the updates; large by large goes through partitioning."""
    (operand, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    if not (operand.size and indices.size and updates.size):
        return None
    combiner, apply = SCATTERS[node.name]
    indexed, sizes = [int(axis) for axis in numbers.scatter_dims_to_operand_dims], window_sizes(node)
    windows = others(operand.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    factors = parallel(operand.shape)
    update_axes: list[Axis] = [None] * updates.ndim
    for axis in others(operand.ndim, numbers.operand_batching_dims):
        if axis not in indexed and axis in windows and sizes[axis] == operand.shape[axis]:
            update_axes[numbers.update_window_dims[windows.index(axis)]] = axis
        elif axis not in indexed or sizes[axis] > 1:
            factors[axis] = Factor(operand.shape[axis], Kind.WHOLE)
    index_axes: list[Axis] = []
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    may_cut = not applies_function(node)
    for position, axis in enumerate(others(updates.ndim, numbers.update_window_dims)):
        if position not in batching:
            factors.append(Factor(updates.shape[axis], Kind.REDUCED if may_cut else Kind.WHOLE))
            # The last update of an element wins, so tiles must follow the order of the updates.
            may_cut &= combiner is not None or updates.shape[axis] == 1
        update_axes[axis] = int(batching.get(position, len(factors) - 1))
        index_axes.append(update_axes[axis])
    if node.name == "scatter-add" and not batching:
        require_count_fits(node, updates, indices.size // len(indexed))

    def local(tile: TileContext, rows: Array) -> Array:
        columns, valid = bounded(rows, [operand.shape[axis] - sizes[axis] for axis in indexed])
        valid |= node.params["mode"] == Mode.CLIP
        valid = tile.masked(valid, 1, others(valid.ndim, list(batching)), False)
        starts = [tile.coords.start(tile.domain[axis]) for axis in indexed]
        return jnp.stack([jnp.where(valid, column - start, -1) for column, start in zip(columns, starts)], -1)

    def emit(tile: TileContext, x: Array, rows: Array, values: Array) -> list[Array]:
        if all(tile.domain[axis] == whole(operand.shape[axis]) for axis in indexed):
            return tile.bind(x, rows, values, indices_are_sorted=False, unique_indices=False)
        changes = {"indices_are_sorted": False, "unique_indices": False, "mode": Mode.FILL_OR_DROP}
        return tile.bind(x, local(tile, rows), values, **changes)

    def partial(tile: TileContext, x: Array, rows: Array, values: Array) -> list[Array]:
        rows = local(tile, rows)
        if combiner is None:
            pairs = (x, values), (jnp.zeros(x.shape, bool), jnp.ones(values.shape, bool))
            return [apply(base, rows, new, numbers, mode=Mode.FILL_OR_DROP) for base, new in pairs]
        dtype = accumulator_dtype(np.dtype(x.dtype))
        base = jnp.where(tile.is_first, x.astype(dtype), neutral(combiner, dtype))
        return [apply(base, rows, values.astype(dtype), numbers, mode=Mode.FILL_OR_DROP)]

    return Tiling(
        factors,
        [range(operand.ndim), [*index_axes, None], update_axes],
        [range(operand.ndim)],
        emit,
        combining(combiner, partial, operand.dtype) if combiner else Reduction(partial, _latest, 2),
        cost=2 * INDEXING,
        free_factors=indexed,
        steps_through=True,
        flow=Flow.SUMS if combiner in ("sum", "prod") else Flow.SELECTS,
    )
