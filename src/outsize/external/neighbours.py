"""Gathers around scattered points, as in interpolation, which share one shuffle.

The corners ``x[i, j]``, ``x[i, j + 1]``... have the same *roots* ``i`` and ``j``. Each gather partitions
them by their place in the table, which makes its lookups local, and then puts its rows back in order. Equal
work is merged, so there is one partition and one read of the table for all the corners.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lookups import cache_bytes, look_up, looked_up_axes
from outsize.external.rows import is_beyond_tiles
from outsize.external.sort import stable_order
from outsize.ir.folding import known_value
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.interpreter import bind
from outsize.ir.primitives import COMPARISONS
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block
from outsize.tiling.indexing import bounded, from_slices, index_columns
from outsize.tiling.slices import clamped

_SHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
# These take a range of integers to a few ranges that are no longer.
_KEEPING_NEAR = COMPARISONS | {
    "abs",
    "add",
    "and",
    "clamp",
    "max",
    "min",
    "neg",
    "or",
    "rem",
    "select_n",
    "sub",
}
_SHORTEST_RUN = 64  # of the points of one batch in one bucket


def _runs(starts: Source, batch: int) -> Iterator[tuple[int, slice]]:
    """Yield where a batch's points of each bucket are in the partition, and in the sorted batch."""
    firsts, ends = read_block(starts, (batch, 0), (2, starts.shape[1]))
    done = 0
    for bucket in np.flatnonzero(ends > firsts):
        count = int(ends[bucket] - firsts[bucket])
        yield int(firsts[bucket]), slice(done, done + count)
        done += count


@dataclass(frozen=True)
class Partition(ExternalOp):
    """Groups points, given by their coordinates, by the ``bucket`` of rows of a grid that they fall in.

    The results are the order that sorts each batch, where each batch starts in each bucket, and the points.
    """

    name = "partition_points"
    lengths: tuple[int, ...]
    bucket: int
    batch: int

    @property
    def buckets(self) -> int:
        return -(-math.prod(self.lengths) // self.bucket)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        count = operands[0].size
        starts = ShapedArray(
            (-(-count // self.batch) + 1, self.buckets), np.dtype(np.int64 if count >= 2**31 else np.int32)
        )
        return [ShapedArray((count,), np.dtype(np.int32)), starts, *operands]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([2 * value.nbytes for value in operands], 2 * results[1].nbytes, 2 * results[1].nbytes)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        order, starts, *points = results
        batches = starts.shape[0] - 1
        counts = Value([batches, self.buckets], starts.dtype)
        return [
            Stage(self._count, batches, operands, [counts]),
            Stage(self._accumulate, 1, [counts], [starts]),
            Stage(self._distribute, batches, [starts, *operands], [order, *points]),
        ]

    def _read(self, task: int, sources: Sequence[Source]) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the coordinates of a batch's points, and their buckets."""
        first = task * self.batch
        columns = [read_block(x, [first], [min(self.batch, x.shape[0] - first)]) for x in sources]
        rows = np.ravel_multi_index([column.astype(np.intp) for column in columns], self.lengths, "wrap")
        return columns, rows // self.bucket

    def _count(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        counts = np.bincount(self._read(task, sources)[1], minlength=self.buckets)
        sinks[0].write((task, 0), counts.astype(sinks[0].dtype)[None])

    def _accumulate(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        def counts(batch: int) -> np.ndarray:
            return read_block(sources[0], (batch, 0), (1, self.buckets))

        batches = range(sources[0].shape[0])
        totals = sum(map(counts, batches), np.zeros((1, self.buckets), sinks[0].dtype))
        starts = totals.cumsum(1, totals.dtype) - totals
        sinks[0].write((0, 0), starts)
        for batch in batches:
            starts += counts(batch)
            sinks[0].write((batch + 1, 0), starts)

    def _distribute(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        columns, buckets = self._read(task, sources[1:])
        order = stable_order([buckets.astype(np.uint32)])
        sinks[0].write([task * self.batch], order.astype(np.int32))
        for column, sink in zip(columns, sinks[1:]):
            ordered = column.take(order).astype(sink.dtype, copy=False)
            for first, part in _runs(sources[0], task):
                sink.write([first], ordered[part])


@dataclass(frozen=True)
class Restore(ExternalOp):
    """Undoes a `Partition` for rows that follow its points. The operands are its first two, and the rows."""

    name = "restore_order"
    batch: int

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[2:]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([value.nbytes for value in operands])

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        return [Stage(self._restore, operands[1].shape[0] - 1, operands, results)]

    def _restore(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        (orders, starts, rows), first = sources, task * self.batch
        order = read_block(orders, [first], [min(self.batch, orders.shape[0] - first)])
        found, zeros = np.empty((len(order), *rows.shape[1:]), sinks[0].dtype), [0] * (len(rows.shape) - 1)
        for start, part in _runs(starts, task):
            rows.read([start, *zeros], found[part])
        restored = np.empty_like(found)
        restored[order] = found
        sinks[0].write([first, *zeros], restored)


class _Roots:
    """Finds the array that an index is a function of, element by element, and applies that function anew."""

    def __init__(self, context: RewriteContext) -> None:
        self.constants = context.constants
        self._roots: dict[Value, Value] = {}

    def scalar(self, value: Value) -> np.ndarray | None:
        while value.node and value.node.name in _SHAPING:
            value = value.node.inputs[0]
        known = known_value(value, self.constants) if value.size == 1 else None
        return None if known is None else known.reshape(())

    def of(self, value: Value) -> Value:
        if value not in self._roots:
            node, roots = value.node, set()
            if node and node.name in _SHAPING:  # a reshape that transposes has been rewritten
                roots = {self.of(v) for v in node.inputs if v.size == value.size}
            elif node and node.eqn and node.name in _KEEPING_NEAR:
                varying = [v for v in node.inputs if self.scalar(v) is None]
                if all(v.shape == value.shape and v.dtype.kind in "biu" for v in varying):
                    roots = set(map(self.of, varying))
            self._roots[value] = roots.pop() if len(roots) == 1 else value
        return self._roots[value]

    def applied(self, value: Value, root: Array) -> Array:
        """Return what ``value`` would be, flattened, if its root were ``root``."""
        done = {self.of(value): root}

        def evaluate(value: Value) -> Array:
            if value not in done:
                if (known := self.scalar(value)) is not None:
                    return jnp.full(root.shape, known)
                assert value.node and value.node.eqn
                operands = list(map(evaluate, value.node.inputs))
                done[value] = (
                    operands[0] if value.node.name in _SHAPING else bind(value.node.eqn, operands)[0]
                )
            return done[value]

        return evaluate(value)


@rewrite("gather")
def shared_shuffle(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices), (result,), machine = node.inputs, node.outputs, context.machine
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    count, columns = looked_up_axes(node, machine), index_columns(indices)
    if not (count and context.is_large(result.nbytes) and is_beyond_tiles(node, context)):
        return None
    are_points = list(numbers.start_index_map) == list(range(count)) and set(sizes[:count]) == {1}
    if not (are_points and all(column.shape[-1] == 1 for column in columns)):
        return None
    finder = _Roots(context)
    roots = list(map(finder.of, columns))
    is_rounded = roots[0].node and roots[0].node.name == "convert_element_type"
    if any(root.dtype == np.bool_ for root in roots) or not (count > 1 or is_rounded):
        return None  # a plain gather of rows has no neighbours to share with
    lengths = operand.shape[:count]
    row_bytes = operand.nbytes // math.prod(lengths)
    batch = machine.working // (64 + 24 * count + 4 * row_bytes)
    partition = Partition(lengths, max(cache_bytes(machine) // 4 // row_bytes, 1), batch)
    if partition.buckets * _SHORTEST_RUN > batch:
        return Declined("the table is too large for the budget")

    def take(x: Array, rows: Array, *points: Array) -> Array:
        order, starts, *near = partition(*(point.reshape(-1) for point in points))
        limits = [length - 1 for length in lengths]
        coordinates = [clamped(finder.applied(c, p), n) for c, p, n in zip(columns, near, limits)]
        (found,) = Restore(batch)(order, starts, look_up(x, coordinates, machine))
        return from_slices(node, found, bounded(rows, limits)[1])

    saving = machine.seconds(read=result.nbytes, written=result.nbytes) / 4
    return Replacement(take, [operand, indices, *roots], saving)
