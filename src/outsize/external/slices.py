"""Gathers of slices that are few or long, which read only the parts of a file that hold them.

Long slices, such as two experts of 64, are a view that passes read in place. Short ones, such as the series
at three stations, are collected by *cell*: a chunk, or as much of a plain file as a seek is worth.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Operation, Stage, Traffic, View
from outsize.external.rows import is_beyond_tiles
from outsize.external.shuffles import LONG_ROW
from outsize.ir.folding import known_value
from outsize.ir.graph import DType, Node, Replacement, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.storage import Layout, Sink, Source
from outsize.storage.base import Index
from outsize.storage.blocks import host_dtype, read_block
from outsize.storage.boxes import Shape, fit
from outsize.tiling.indexing import from_slices, slice_corners

_MOST_KNOWN = 2**16  # indices that are worth evaluating while planning


class _Slices(Source):
    """Boxes of one size out of a source, stacked."""

    def __init__(self, base: Source, corners: Source, sizes: Shape, dtype: np.dtype) -> None:
        self.base, self.corners = base, corners
        self.shape, self.dtype, self.name = (corners.shape[0], *sizes), dtype, base.name
        self.layout = Layout(tuple(range(len(self.shape))), None, base.layout.workspace)

    def read(self, start: Index, out: np.ndarray) -> None:
        corners = read_block(self.corners, (start[0], 0), (len(out), out.ndim - 1))
        for corner, part in zip(np.add(corners, start[1:], dtype=np.int64).tolist(), out):
            self.base.read(corner, part)

    def check(self) -> None:
        self.base.check()
        self.corners.check()

    def identity(self) -> Hashable:
        return self.base.identity(), self.corners.identity(), self.shape


@dataclass(frozen=True)
class _Stacking(Operation):
    """``stack([dynamic_slice(x, corner, sizes) for corner in corners])``, for corners that need no clamp."""

    sizes: Shape

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((operands[1].shape[0], *self.sizes), operands[0].dtype)]


@dataclass(frozen=True)
class SlicesOf(_Stacking, View):
    name = "slices_of"
    needs_c_order = True

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return _Slices(sources[0], sources[1], self.sizes, host_dtype(dtype))


@dataclass(frozen=True)
class TakeSlices(_Stacking, ExternalOp):
    """A task takes the same ``part`` of every slice, with one read for all that start in the same cell."""

    name = "take_slices"
    cell: Shape
    part: Shape
    touched: int  # the bytes that it is expected to read

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([self.touched, operands[1].nbytes])

    @property
    def counts(self) -> list[int]:
        return [-(-size // step) for size, step in zip(self.sizes, self.part)]

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        return [Stage(self._take, math.prod(self.counts), operands, results)]

    def _take(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        first = np.multiply(np.unravel_index(task, self.counts), self.part)
        size = np.minimum(self.part, self.sizes - first).tolist()
        corners = read_block(sources[1], (0, 0), sources[1].shape) + first
        taken = np.empty((len(corners), *size), sinks[0].dtype)
        for group in _by_cell(corners, self.cell):
            low, high = corners[group].min(0), corners[group].max(0) + size
            box = read_block(sources[0], low.tolist(), (high - low).tolist(), taken.dtype)
            taken[group] = np.lib.stride_tricks.sliding_window_view(box, size)[
                tuple((corners[group] - low).T)
            ]
        sinks[0].write((0, *first.tolist()), taken)


def _by_cell(corners: np.ndarray, cell: Shape) -> list[np.ndarray]:
    """Return the numbers of the corners in each cell that has any."""
    cells = corners // cell
    order = np.lexsort(cells.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(cells[order], axis=0).any(1)) + 1)


def _replacement(node: Node, op: Operation, saving: float) -> Replacement:
    def take(x: Array, indices: Array) -> Array:
        corners, valid = slice_corners(node, indices)
        return from_slices(node, op(x, jnp.stack(corners, -1).reshape(-1, x.ndim))[0], valid)

    return Replacement(take, saving=saving)


def _are_long(node: Node, context: RewriteContext) -> bool:
    """Return True if the slices lie in runs that are each worth a read of their own."""
    operand, sizes = node.inputs[0], node.params["slice_sizes"]
    cut = max((axis for axis, size in enumerate(sizes) if size < operand.shape[axis]), default=0)
    return math.prod(sizes[cut:]) * operand.dtype.itemsize >= min(LONG_ROW, context.machine.row)


@rewrite("gather")
def long_slices(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices), (result,), sizes = node.inputs, node.outputs, tuple(node.params["slice_sizes"])
    is_spared = context.spares_reading(operand, result)
    if not (indices.size and (is_spared or context.is_large(operand.nbytes)) and _are_long(node, context)):
        return None
    is_plain = operand in context.files and not (operand in context.chunks or operand in context.orders)
    if is_spared and not is_plain:
        return Declined("the whole file would have to be copied")
    if not ((is_plain and 2 * result.nbytes <= operand.nbytes) or is_beyond_tiles(node, context)):
        return None
    saving = context.machine.seconds(read=result.nbytes, written=result.nbytes)
    return _replacement(node, SlicesOf(sizes), saving)


def _cell(operand: Value, context: RewriteContext) -> Shape:
    order = context.orders.get(operand, range(operand.ndim))
    run = dict(zip(order, fit([operand.shape[axis] for axis in order], LONG_ROW // operand.dtype.itemsize)))
    return context.chunks.get(operand) or tuple(run[axis] for axis in range(operand.ndim))


def _cells_met(node: Node, cell: Shape, context: RewriteContext) -> float:
    """Return in how many cells the slices start, taking unknown indices to be random."""
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    indexed, count = list(numbers.start_index_map), math.prod(indices.shape[:-1])
    known = None if numbers.operand_batching_dims else known_value(indices, context.constants, _MOST_KNOWN)
    if known is not None:
        return len(_by_cell(known.reshape(count, -1), tuple(cell[axis] for axis in indexed)))
    cells = math.prod(-(-operand.shape[a] // cell[a]) for a in (*indexed, *numbers.operand_batching_dims))
    return cells * (1 - (1 - 1 / cells) ** count)


@rewrite("gather")
def few_slices(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices), (result,), sizes = node.inputs, node.outputs, tuple(node.params["slice_sizes"])
    count, machine, itemsize = math.prod(indices.shape[:-1]), context.machine, operand.dtype.itemsize
    if not (indices.size and context.spares_reading(operand, result)):
        return None
    is_plain = operand not in context.chunks and operand not in context.orders
    moving = [size < length for size, length in zip(sizes, operand.shape)]
    are_rows = moving == sorted(moving, reverse=True) and (is_plain or (sum(moving), sizes[0]) == (1, 1))
    if (are_rows and math.prod(sizes) * itemsize <= machine.row) or (is_plain and _are_long(node, context)):
        return None  # `take_rows` and `long_slices` do better
    cell, room = _cell(operand, context), machine.working // 8
    if max(32 * count * operand.ndim, math.prod(cell) * itemsize) > room:
        return Declined("its indices, or one chunk, would take too much memory")
    # A part is whole cells if there is room, so that no two tasks decode the same chunk.
    unit = tuple(map(min, sizes, cell))
    spread = math.prod(cell[a] // unit[a] + (sizes[a] > 1) for a in range(operand.ndim) if moving[a])
    elements = max(room // itemsize // max(count, spread), 1)
    units = fit([-(-size // step) for size, step in zip(sizes, unit)], elements // math.prod(unit))
    part = tuple(map(min, sizes, np.multiply(units, fit(unit, elements)).tolist()))
    reads = _cells_met(node, cell, context) * math.prod(-(-size // step) for size, step in zip(sizes, part))
    touched = reads * itemsize
    for step, grain, length, moves in zip(part, cell, operand.shape, moving):
        touched *= min((-(-step // grain) + (moves and step > 1)) * grain, length)
    rate = machine.rates.decode if operand in context.chunks else machine.rates.read
    # Tasks run one after the other, where a pass over the whole file would use every core.
    saving = (operand.nbytes / min(machine.cores, 2) - touched) * rate - reads * machine.rates.dispatch / 4
    return _replacement(node, TakeSlices(sizes, cell, part, round(touched)), saving)
