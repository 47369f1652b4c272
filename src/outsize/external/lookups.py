"""Gathers whose neighbouring results come from neighbouring places, as in a warp or a forward fill.

Such a gather stays inside its pass. A kernel computes a tile's indices, pauses while their rows are taken
from a cache of the table's pages, and goes on. The eight corners of an interpolation share that cache.

That the indices are local is a guess from how they are made. It affects the time, and never the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import View, operation_of
from outsize.external.pages import Table, page_rows
from outsize.external.rows import is_beyond_tiles
from outsize.external.shuffles import LONG_ROW
from outsize.ir.graph import DType, Node, Replacement, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.machine import Machine
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.storage import Source
from outsize.tiling.indexing import from_slices, index_columns, slice_corners
from outsize.tiling.lookups import lookup_p
from outsize.tiling.rules import Flow, tiling_of

_ORDERED = frozenset({"iota", "cumsum", "cummax", "cummin"})
_SCRAMBLING = frozenset({"xor", "shift_left", "threefry2x32", "population_count"})
_LONGEST_STEP = 64
_MOST_SKIPPED = 32  # rows of the table for each that is looked up


@dataclass(frozen=True)
class Paged(View):
    """A table for `lookup_p`. Its shape gives each point a share of the table, for plans to count as read."""

    name = "paged"
    needs_c_order = True
    lengths: tuple[int, ...]
    shape: tuple[int, ...]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray(self.shape, operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return Table(sources[0], self.lengths, self.shape, dtype)


def is_paged(value: Value) -> bool:
    return value.node is not None and isinstance(operation_of(value.node), Paged)


def cache_bytes(machine: Machine) -> int:
    return machine.large // machine.safety


def look_up(table: Array, coordinates: Sequence[Array], machine: Machine) -> Array:
    """Return ``table[tuple(coordinates)]``, for coordinates of one shape that need no clamping."""
    lengths, row, points = (
        table.shape[: len(coordinates)],
        table.shape[len(coordinates) :],
        coordinates[0].shape,
    )
    share = max(round(table.size / math.prod(points)), math.prod(row))
    long_axes = max(sum(length > 16 for length in points), 1)
    side = round((machine.budget / 2**14 / math.prod(row)) ** (1 / long_axes)) if long_axes > 1 else 1
    (paged,) = Paged(lengths, (*points, share))(table)
    return lookup_p.bind(
        paged, *coordinates, lengths=lengths, row=row, side=side, memory=cache_bytes(machine)
    )


def looked_up_axes(node: Node, machine: Machine) -> int | None:
    """Return how many axes of a gather's operand number its rows, or None if lookups would not serve it."""
    (operand, indices), numbers, sizes = (
        node.inputs,
        node.params["dimension_numbers"],
        node.params["slice_sizes"],
    )
    if not (indices.size and isinstance(operand.dtype, np.dtype) and indices.ndim > 1):
        return None
    cut = [axis for axis, size in enumerate(sizes) if size < operand.shape[axis]]
    count = 1 + max([*cut, *numbers.start_index_map])
    rows, memory = math.prod(operand.shape[:count]), cache_bytes(machine)
    row_bytes = operand.nbytes // rows
    page = page_rows(rows, row_bytes, operand.shape[count - 1], memory) * row_bytes
    is_dense = operand.size <= _MOST_SKIPPED * node.outputs[0].size
    return count if is_dense and row_bytes < LONG_ROW and 32 * page <= memory else None


def _follows_position(column: Value, machine: Machine) -> bool:
    """Return True if an index comes from positions or running totals, by steps that keep neighbours near."""
    seen, waiting = {column}, [column]
    while waiting:
        node = waiting.pop().node
        if node is None or node.name in _SCRAMBLING:
            continue
        operands, spreads = node.inputs, node.outputs[0].size > max((v.size for v in node.inputs), default=0)
        is_grid = node.name == "broadcast_in_dim" and spreads and 1 < operands[0].size <= machine.small
        if node.name in _ORDERED or is_grid or (node.name == "sort" and len(operands) == 1):
            return True
        if node.name == "gather":
            operands = operands[:1] if _follows_position(operands[1], machine) else []
        elif node.name == "select_n":
            operands = operands[1:]
        elif (node.name == "mul" and any(_is_long_step(value) for value in operands)) or not (
            node.name in ELEMENTWISE or node.name == "dot_general" or tiling_of(node).flow is Flow.COPIES
        ):
            continue
        waiting += [value for value in operands if value not in seen]
        seen.update(operands)
    return False


def _is_long_step(factor: Value) -> bool:
    return (
        factor.literal is not None
        and factor.dtype.kind in "iu"
        and abs(factor.literal.item()) > _LONGEST_STEP
    )


def _is_local(node: Node, machine: Machine) -> bool:
    """Return True if each index either follows the position, or moves within a small part of the table."""
    operand, indexed = node.inputs[0], node.params["dimension_numbers"].start_index_map
    return machine.expects_locality and all(
        4 * math.prod(operand.shape[axis:]) * operand.dtype.itemsize <= cache_bytes(machine)
        or _follows_position(column, machine)
        for axis, column in zip(indexed, index_columns(node.inputs[1]))
    )


@rewrite("gather")
def local_gather(node: Node, context: RewriteContext) -> Proposal:
    result, machine = node.outputs[0], context.machine
    count, sizes = looked_up_axes(node, machine), node.params["slice_sizes"]
    if not (count and context.is_large(result.nbytes) and is_beyond_tiles(node, context)):
        return None
    if not _is_local(node, machine):
        return Declined("its indices may be anywhere")

    def take(x: Array, indices: Array) -> Array:
        corners, valid = slice_corners(node, indices)
        windows = [axis for axis in range(count) if sizes[axis] > 1]
        points = (*valid.shape, *(sizes[axis] for axis in windows))
        coordinates = [lax.broadcast_in_dim(corner, points, range(valid.ndim)) for corner in corners[:count]]
        for at, axis in enumerate(windows, valid.ndim):
            coordinates[axis] += lax.broadcasted_iota(coordinates[axis].dtype, points, at)
        return from_slices(node, look_up(x, coordinates, machine), valid)

    return Replacement(take, saving=machine.seconds(read=result.nbytes, written=result.nbytes) / 2)
