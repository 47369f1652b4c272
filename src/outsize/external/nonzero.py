"""Recognising `nonzero`, the gathers and scatters at its positions, and sorts by a mask, which all stream.

JAX spells the positions that a mask picks as ``cumsum(bincount(cumsum(mask)))``. They are followed by the
length of the mask, which `nonzero` then replaces with its fill value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.external.compaction import CompactRows, FindNonzero, SplitRows, SpreadRows
from outsize.external.lanes import viewed
from outsize.external.sort import is_long_sort
from outsize.ir.editing import Edit, users_of
from outsize.ir.graph import Graph, Node, Value
from outsize.rewrites.index_values import IndexValues, is_filled
from outsize.rewrites.rank_access import Addressing
from outsize.rewrites.registry import RewriteContext
from outsize.rewrites.selection import is_position
from outsize.tiling.indexing import Mode, applies_function
from outsize.tiling.limits import require_index_fits


class _Nonzero(NamedTuple):
    mask: Value  # with the elements of ``[*lanes, length]``, perhaps in another shape
    positions: Value  # ``[*lanes, size]``
    length: int

    @property
    def lanes(self) -> tuple[int, ...]:
        return self.positions.shape[:-1]

    def view(self, mask: Array) -> Array:
        return viewed(mask, (*self.lanes, self.length))

    def compact(self, mask: Array, table: Array, fill: Array) -> Array:
        table = lax.slice_in_dim(table, 0, self.length, axis=len(self.lanes))
        return CompactRows(self.positions.shape[-1])(self.view(mask), table, fill)[0]


def indexes_rows(node: Node, lanes: int) -> bool:
    """Return True for a gather or a scatter of whole rows within the lanes of ``[*lanes, length, *row]``."""
    table, (part, indexed, sizes, batch, batching, windows) = node.inputs[0], Addressing.of(node)
    if indexed != [lanes] or sizes[lanes] != 1 or batching != {axis: axis for axis in range(lanes)}:
        return False
    long_windows = [axis for axis in windows.values() if part.shape[axis] > 1]
    is_last = all(axis > max(batch, default=-1) for axis in long_windows)
    return is_last and tuple(sizes[lanes + 1 :]) == table.shape[lanes + 1 :]


def _nonzero(node: Node, values: IndexValues) -> _Nonzero | None:
    def summed(node: Node | None) -> Value | None:
        is_sum = node and node.name == "cumsum" and not node.params["reverse"]
        return node.inputs[0] if node and is_sum and node.params["axis"] == node.inputs[0].ndim - 1 else None

    if not ((counts := summed(node)) and (scatter := counts.node) and scatter.name == "scatter-add"):
        return None
    zeros, indices, ones = scatter.inputs
    if not (is_filled(zeros, 0) and is_filled(ones, 1) and scatter.params["mode"] == Mode.FILL_OR_DROP):
        return None
    terms = summed(values.plain(indices).node)
    if not (terms and terms.shape[:-1] == counts.shape[:-1] and indexes_rows(scatter, counts.ndim - 1)):
        return None
    mask = values.plain(terms)
    if mask.dtype != np.bool_ or not {terms.dtype, counts.dtype} <= {np.dtype(np.int32), np.dtype(np.int64)}:
        return None
    for dtype in (terms.dtype, counts.dtype):
        require_index_fits(node, terms.shape[-1], dtype)
    return _Nonzero(mask, node.outputs[0], terms.shape[-1])


def _compared(name: str, found: _Nonzero, graph: Graph) -> list[Value]:
    """Return the comparisons of ``arange(size)`` with ``mask.sum()``, which tell positions from filling."""
    values = IndexValues()
    tails, axis = [], len(found.lanes)
    for node in graph.nodes:
        if node.name != name or node.outputs[0].shape != found.positions.shape:
            continue
        places, count = node.inputs
        total = values.plain(count).node
        if not (total and total.name == "reduce_sum" and count.shape in ((), (*found.lanes, 1))):
            continue
        (terms,), (result,) = total.inputs, total.outputs
        is_by_lanes = result.shape == terms.shape[:axis] == found.lanes and min(total.params["axes"]) == axis
        is_count = result.dtype == found.positions.dtype and values.plain(terms) is found.mask
        if is_by_lanes and is_count and is_position(places, axis):
            tails += node.outputs
    return tails


def stream_by_masks(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    values = IndexValues()
    for node in graph.nodes:
        if is_long_sort(node, context) and node.inputs[0].dtype == np.bool_ and node.params["num_keys"] == 1:
            yield _split(node)
        elif (found := _nonzero(node, values)) and context.is_large(16 * found.length):
            yield from _at_positions(found, graph, context)
            if context.is_large(found.positions.nbytes):  # else the mask need not even be stored
                yield _positions(found)


def _positions(found: _Nonzero) -> Edit:
    find = FindNonzero(found.positions.shape[-1], found.length, found.positions.dtype)
    return Edit([found.positions], lambda mask: find(found.view(mask)), [found.mask])


def _at_positions(found: _Nonzero, graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Replace the gathers and scatters whose indices are proved to be the positions, and then a constant."""
    length, count, tails = found.length, len(found.lanes), _compared("ge", found, graph)
    picked = IndexValues({found.positions: (0, length - 1), **dict.fromkeys(tails, (0, 0))})
    filling = IndexValues({found.positions: (length, length), **dict.fromkeys(tails, (1, 1))})
    for node in graph.nodes[found.positions.node.id if found.positions.node else 0 :]:
        if node.name not in ("gather", "scatter", "scatter-add") or applies_function(node):
            continue
        table, indices = node.inputs[:2]
        if picked.plain(indices) is not found.positions or not indexes_rows(node, count):
            continue
        fill, part = filling.describe(indices), Addressing.of(node).part
        # A mask that compares neighbours is shorter than the table.
        rows = table.shape[count]
        is_covered = rows >= length if node.name == "gather" else rows == length
        if not (fill and fill.constant is not None and is_covered and table.shape[:count] == found.lanes):
            continue
        if context.is_large(part.nbytes) and table.nbytes / found.mask.size <= context.machine.row:
            is_clamped = node.params["mode"] == Mode.CLIP or (
                node.name == "gather" and node.params["mode"] != Mode.FILL_OR_DROP
            )
            row = min(max(fill.low, 0), rows - 1) if is_clamped or 0 <= fill.low < rows else None
            if node.name == "gather":
                yield _with_own_fill(found, node, graph) or _compaction(found, node, row)
            elif row is None or node.name == "scatter-add":
                yield _spreading(found, node, row)


def _compaction(found: _Nonzero, node: Node, row: int | None) -> Edit:
    """Replace a gather whose last indices are all ``row``, or all out of range."""
    axis = len(found.lanes)

    def compact(mask: Array, table: Array) -> Array:
        fill = lax.index_in_dim(table, row or 0, axis)
        fill = lax.full_like(fill, node.params["fill_value"]) if row is None else fill
        return found.compact(mask, table, fill).reshape(node.outputs[0].shape)

    return Edit(node.outputs, compact, [found.mask, node.inputs[0]])


def _with_own_fill(found: _Nonzero, gather: Node, graph: Graph) -> Edit | None:
    """Replace a gather whose only use is to have its filling changed, as in `unique` with a fill value."""
    user, *others = users_of(graph)[gather.outputs[0]]
    if others or not (user and user.name == "select_n" and user.inputs[2:] == gather.outputs):
        return None
    is_picked, spread = user.inputs[0], user.inputs[1].node
    if not (spread and spread.name == "broadcast_in_dim" and spread.inputs[0].ndim == 0):
        return None

    def compact(mask: Array, table: Array, fill: Array) -> Array:
        row = jnp.full_like(lax.index_in_dim(table, 0, len(found.lanes)), fill)
        return found.compact(mask, table, row).reshape(user.outputs[0].shape)

    edit = Edit(user.outputs, compact, [found.mask, gather.inputs[0], spread.inputs[0]])
    return edit if is_picked in _compared("lt", found, graph) else None


def _spreading(found: _Nonzero, node: Node, row: int | None) -> Edit:
    """Replace a scatter whose last indices are all ``row``, or all dropped."""
    axis, size = len(found.lanes), found.positions.shape[-1]

    def spread(mask: Array, table: Array, updates: Array) -> Array:
        mask, updates = found.view(mask), viewed(updates, (*found.positions.shape, *table.shape[axis + 1 :]))
        (placed,) = SpreadRows()(mask, updates)
        row_axes = range(axis + 1, table.ndim)
        if node.name == "scatter":
            is_set = mask if size >= found.length else mask & (jnp.cumsum(mask, axis) <= size)
            return jnp.where(jnp.expand_dims(is_set, row_axes), placed, table)
        if row is not None:
            is_filling = lax.iota(found.positions.dtype, size) >= mask.sum(axis, keepdims=True)
            rest = jnp.where(jnp.expand_dims(is_filling, row_axes), updates, 0).sum(
                axis, table.dtype, keepdims=True
            )
            placed += jnp.where(
                lax.broadcasted_iota(found.positions.dtype, table.shape, axis) == row, rest, 0
            )
        return table + placed

    return Edit(node.outputs, spread, [found.mask, node.inputs[0], node.inputs[2]])


def _split(sort: Node) -> Edit:
    axis = sort.params["dimension"]

    def split(*operands: Array) -> list[Array]:
        rows = [jnp.moveaxis(x, axis, -1) for x in operands]
        return [jnp.moveaxis(SplitRows()(rows[0], x)[0], -1, axis) for x in rows]

    return Edit(sort.outputs, split, sort.inputs)
