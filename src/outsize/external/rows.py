"""Gathers and scatters that no tile can hold, as work on the rows of a stored table.

Rows are handled a *batch* at a time. The requests are first partitioned on disk by the batch of the table
that they fall in, so that the table is read in order, with no seek for each row.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.sort import stable_order
from outsize.external.views import Reshaped
from outsize.ir.graph import Node, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block
from outsize.tiling.indexing import SCATTERS, Mode, applies_function, bounded, filled, others, window_sizes
from outsize.tiling.reductions import accumulator_dtype

_INT64 = np.dtype(np.int64)
_UPDATES = {
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-min": np.minimum,
    "scatter-max": np.maximum,
}


def _reach(operand: Value, indexed: Sequence[int], batching: Sequence[int]) -> int:
    """The bytes of the operand that a tile must hold to serve any index, in runs worth reading."""
    axes = [axis for axis in range(min(indexed), operand.ndim) if axis not in batching]
    return math.prod(operand.shape[axis] for axis in axes) * operand.dtype.itemsize


def _rows_are_short(operand: Value, addressed: Sequence[int], context: RewriteContext) -> bool:
    return operand.nbytes / math.prod(operand.shape[axis] for axis in addressed) <= context.machine.row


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
    return x if len(axes) == 1 else Reshaped((math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))(x)[0]


@rewrite("gather")
def take_rows(node: Node, context: RewriteContext) -> Proposal:
    (operand, indices), (result,) = node.inputs, node.outputs
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    indexed = [int(axis) for axis in numbers.start_index_map]
    if not (operand.size and indexed):
        return None
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    axes = [a for a in range(operand.ndim) if a in indexed or a in batching or sizes[a] < operand.shape[a]]
    is_lookup = axes == list(range(len(axes))) and not batching and context.spares_reading(operand, result)
    needs_all = context.is_large(result.nbytes + indices.nbytes) or any(sizes[axis] > 1 for axis in indexed)
    is_beyond_tiles = needs_all and context.is_large(_reach(operand, indexed, list(batching)))
    if not (is_lookup or is_beyond_tiles):
        return None
    if not _rows_are_short(operand, axes, context):
        return Declined("its rows are too long to be held whole")

    def take(x: Array, rows: Array) -> Array:
        columns, valid = bounded(rows, [x.shape[axis] - sizes[axis] for axis in indexed])
        batch, order = valid.shape, [*axes, *others(x.ndim, axes)]
        coordinates = _coordinates(dict(zip(indexed, columns)), batching, sizes, batch, axes)
        (taken,) = TakeRows(tuple(x.shape[a] for a in axes))(_as_table(x, axes), *coordinates)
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
        (table,) = PutRows(lengths, node.name)(table, values, *coordinates)
        return table.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    return put


def _batch(table: Value, memory: int) -> int:
    """Return how many rows a task handles at once."""
    row = table.size // table.shape[0] * max(table.dtype.itemsize, 4)
    return max(min(memory // (4 * row + 96), 2**26 // row), 1)


def _rows(source: Source, first: int, count: int, dtype: np.dtype | None = None) -> np.ndarray:
    count = min(count, source.shape[0] - first)
    return read_block(source, (first, *[0] * (len(source.shape) - 1)), (count, *source.shape[1:]), dtype)


def _put(sink: Sink, first: int, rows: np.ndarray) -> None:
    sink.write((first, *[0] * (rows.ndim - 1)), rows)


class _Buckets:
    """Writes records to disk, grouped by the batch of their row numbers and otherwise in order of arrival."""

    def __init__(self, starts: np.ndarray, batch: int, numbers: Sink, payloads: Sink) -> None:
        self.cursors, self.batch, self.numbers, self.payloads = starts.copy(), batch, numbers, payloads

    def add(self, numbers: np.ndarray, payloads: np.ndarray) -> None:
        buckets = (numbers // self.batch).astype(np.uint32)
        order = stable_order([buckets])
        numbers, payloads = numbers[order], np.take(payloads, order, 0)
        counts, first = np.bincount(buckets), 0
        for bucket in np.flatnonzero(counts):
            part = slice(first, first + counts[bucket])
            _put(self.numbers, self.cursors[bucket], numbers[part])
            _put(self.payloads, self.cursors[bucket], payloads[part])
            self.cursors[bucket] += counts[bucket]
            first = part.stop


def _bucket(
    bucket: int, batch: int, starts: Source, numbers: Source, payloads: Source
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the records of a bucket a batch at a time, with rows numbered from the bucket's first."""
    start, end = _rows(starts, bucket, 2).tolist()
    for first in range(start, end, batch):
        count = min(batch, end - first)
        yield _rows(numbers, first, count) - bucket * batch, _rows(payloads, first, count)


@dataclass(frozen=True)
class _ByCoordinates(ExternalOp):
    """The last operands name rows by their coordinates in a grid, since a flat number may overflow."""

    lengths: tuple[int, ...]  # of that grid

    def numbers(self, coordinates: Sequence[Source], first: int, batch: int) -> np.ndarray:
        """Return the flat numbers of a batch of rows, which are negative if a coordinate is."""
        columns = [_rows(source, first, batch) for source in coordinates]
        numbers, is_dropped = np.zeros(len(columns[0]), np.int64), np.zeros(len(columns[0]), bool)
        for column, length in zip(columns, self.lengths):
            numbers, is_dropped = numbers * length + column, is_dropped | (column < 0)
        return np.where(is_dropped, -1, numbers)

    def starts(self, table: Value, batch: int) -> Value:
        """Return the array for `survey`: where each bucket starts, where the last ends, and a flag."""
        return Value([-(-table.shape[0] // batch) + 2], _INT64)

    def survey(self, batch: int, task: int, coordinates: Sequence[Source], sinks: Sequence[Sink]) -> None:
        """Count the rows in each bucket, and note whether they are too nearly in order to need any."""
        counts, visits = np.zeros(sinks[0].shape[0] - 2, np.int64), 0
        firsts = range(0, coordinates[0].shape[0], batch)
        for first in firsts:
            numbers = self.numbers(coordinates, first, batch)
            met = np.bincount(numbers[numbers >= 0] // batch, minlength=len(counts))
            counts, visits = counts + met, visits + int(np.count_nonzero(met))
        _put(sinks[0], 0, np.concatenate([[0], counts.cumsum(), [visits <= 2 * (len(counts) + len(firsts))]]))


def _is_in_order(starts: Source) -> bool:
    return bool(_rows(starts, starts.shape[0] - 1, 1)[0])


@dataclass(frozen=True)
class TakeRows(_ByCoordinates):
    """``table[rows]``. The operands are the table and the coordinates."""

    name = "take_rows"

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((*operands[1].shape, *operands[0].shape[1:]), operands[0].dtype)]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        (table, *coordinates), (taken,) = operands, results
        is_one_batch = taken.shape[0] <= _batch(table, memory)
        scratch = 0 if is_one_batch else taken.nbytes + 24 * taken.shape[0]
        reads = [value.nbytes * (1 if is_one_batch else 2) for value in coordinates]
        return Traffic([min(table.nbytes, taken.nbytes), *reads], scratch, scratch)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (table, *coordinates), (taken,) = operands, results
        batch, count = _batch(table, memory), taken.shape[0]
        if count <= batch:
            return [Stage(functools.partial(self._fetch, batch), 1, operands, results)]
        starts, requests = self.starts(table, batch), [Value([count], _INT64), Value([count], _INT64)]
        answers = [Value([count], _INT64), Value(taken.shape, taken.dtype)]
        return [
            Stage(functools.partial(self.survey, batch), 1, coordinates, [starts]),
            Stage(functools.partial(self._ask, batch), 1, [starts, *coordinates], requests),
            Stage(functools.partial(self._answer, batch), 1, [starts, table, *requests], answers),
            Stage(
                functools.partial(self._collect, batch),
                -(-count // batch),
                [starts, *answers, *operands],
                results,
            ),
        ]

    def _fetch(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        distinct, inverse = np.unique(self.numbers(sources[1:], task * batch, batch), return_inverse=True)
        found = np.empty((len(distinct), *sinks[0].shape[1:]), sinks[0].dtype)
        sources[0].take(distinct, [0] * (found.ndim - 1), found)
        _put(sinks[0], task * batch, np.take(found, inverse, 0))

    def _ask(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        starts, *coordinates = sources
        if not _is_in_order(starts):
            requests = _Buckets(_rows(starts, 0, starts.shape[0]), batch, *sinks)
            for first in range(0, coordinates[0].shape[0], batch):
                numbers = self.numbers(coordinates, first, batch)
                requests.add(numbers, np.arange(first, first + len(numbers)))

    def _answer(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        starts, table, *requests = sources
        if not _is_in_order(starts):
            answers = _Buckets(np.arange(0, sinks[0].shape[0], batch), batch, *sinks)
            for bucket in np.flatnonzero(np.diff(_rows(starts, 0, starts.shape[0] - 1))).tolist():
                block = _rows(table, bucket * batch, batch, sinks[1].dtype)
                for numbers, destinations in _bucket(bucket, batch, starts, *requests):
                    answers.add(destinations, np.take(block, numbers, 0))

    def _collect(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        starts, destinations, answers, *operands = sources
        if _is_in_order(starts):
            return self._fetch(batch, task, operands, sinks)
        found = _rows(answers, task * batch, batch)
        block = np.empty_like(found)
        block[_rows(destinations, task * batch, batch) - task * batch] = found
        _put(sinks[0], task * batch, block)


@dataclass(frozen=True)
class PutRows(_ByCoordinates):
    """A scatter of rows, in their order. The operands are the table, the updates and the coordinates."""

    name = "put_rows"
    scatter: str  # the name of its primitive

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[:1]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        table, updates, *coordinates = operands
        scratch = updates.nbytes + 8 * updates.shape[0]
        return Traffic(
            [table.nbytes, updates.nbytes, *(2 * value.nbytes for value in coordinates)], scratch, scratch
        )

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        table, updates, *coordinates = operands
        batch = _batch(table, memory)
        starts, buckets = (
            self.starts(table, batch),
            [Value(updates.shape[:1], _INT64), Value(updates.shape, table.dtype)],
        )
        return [
            Stage(functools.partial(self.survey, batch), 1, coordinates, [starts]),
            Stage(functools.partial(self._partition, batch), 1, [starts, updates, *coordinates], buckets),
            Stage(
                functools.partial(self._apply, batch),
                -(-table.shape[0] // batch),
                [table, starts, *buckets],
                results,
            ),
        ]

    def _partition(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        starts, updates, *coordinates = sources
        buckets = _Buckets(_rows(starts, 0, starts.shape[0]), batch, *sinks)
        for first in range(0, updates.shape[0], batch):
            numbers = self.numbers(coordinates, first, batch)
            buckets.add(numbers[numbers >= 0], _rows(updates, first, batch, sinks[1].dtype)[numbers >= 0])

    def _apply(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        block = _rows(sources[0], task * batch, batch, sinks[0].dtype)
        if self.scatter in _UPDATES:
            block = block.astype(accumulator_dtype(block.dtype), copy=False)
        for numbers, values in _bucket(task, batch, *sources[1:]):
            _update(block, numbers, values, self.scatter)
        _put(sinks[0], task * batch, block.astype(sinks[0].dtype, copy=False))


def _update(block: np.ndarray, numbers: np.ndarray, values: np.ndarray, scatter: str) -> None:
    order = stable_order([numbers.astype(np.uint32)])
    numbers = numbers[order]
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    if scatter not in _UPDATES:
        block[numbers[firsts]] = values[order[np.append(firsts[1:], len(order)) - 1]]
        return
    apply = _UPDATES[scatter]
    with np.errstate(all="ignore"):
        combined = (np.add if apply is np.subtract else apply).reduceat(values[order], firsts, 0, block.dtype)
        block[numbers[firsts]] = apply(block[numbers[firsts]], combined)
