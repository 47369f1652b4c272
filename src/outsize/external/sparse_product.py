"""A sparse matrix times a dense one, where the result or the dense matrix does not fit.

The result is made a *block* of rows at a time, from those rows' entries and the dense rows that they name.
A survey finds where each block's entries start. If they are out of order, or would have the dense matrix read
many times for one block, they are first partitioned on disk: by block, and within that by *band* of columns.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic, operation_of
from outsize.external.csr import EntryRows
from outsize.external.shares import MOST_PARTS, count_parts, rows_of, share_of, write_cursors
from outsize.external.sort import stable_order
from outsize.ir.graph import DType, Value
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block
from outsize.tiling.reductions import accumulator_dtype

_ENTRY_BYTES = 96  # an entry's indices in 64 bits, with the copies that sorting makes
_FEWEST_ROWS = 256  # of a block, for which the dense matrix is cut into strips of columns


class _Shares(NamedTuple):
    """How a task's memory is divided."""

    batch: int  # entries
    height: int  # rows of a block, and dense rows that are fetched together
    width: int  # of a strip, along the second axis of the dense operand
    blocks: int
    band: int  # columns
    bands: int
    group: int  # blocks of one task, which share the dense strip if that is held whole


@dataclass(frozen=True)
class SparseProduct(ExternalOp):
    """The operands are the dense array, the entries' values, and their indices.

    The indices are two vectors or one array of pairs, with the rows first unless ``is_transposed``. They mean
    what they do in JAX: a negative one counts from the end, and a row that is out of range is dropped.
    """

    name = "sparse_product"
    shape: tuple[int, int]  # of the sparse matrix, after any transposition
    is_transposed: bool
    dtype: DType  # of the result
    is_sorted: bool  # by rows, as far as is known; only the forecast relies on it
    parts: int = 1  # the most tasks that share the partitioning

    def divided(self) -> Self:
        return replace(self, parts=MOST_PARTS)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((self.shape[0], *operands[0].shape[1:]), self.dtype)]

    def _shares(self, dense: Value, memory: int) -> _Shares:
        itemsize, (rows, columns) = accumulator_dtype(self.dtype).itemsize, self.shape
        cell, length = math.prod(dense.shape[2:]) * itemsize, math.prod(dense.shape[1:2])
        width = min(max(memory // 6 // cell // _FEWEST_ROWS, 1), length)
        # A sixth each for the dense rows and their product, two for the sum in double precision.
        height = max(memory // 6 // (width * cell), 1)
        batch = max(min(memory // 4 // (_ENTRY_BYTES + 3 * itemsize), 2**20), 64)
        blocks = -(-rows // height)
        bands = max(min(-(-columns // height), batch // blocks), 1)
        group = -(-16 * columns // height) if columns <= height else 1
        return _Shares(batch, height, width, blocks, -(-columns // bands), bands, group)

    def _copies(self, values: Value) -> list[Value]:
        index = np.dtype(np.int32 if max(self.shape) <= np.iinfo(np.int32).max else np.int64)
        return [Value(values.shape, dtype) for dtype in (values.dtype, index, index)]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        (dense, values, *indices), shares = operands, self._shares(operands[0], memory)
        strips, copied = (
            -(-math.prod(dense.shape[1:2]) // shares.width),
            sum(v.nbytes for v in self._copies(values)),
        )
        reads = [values.nbytes * strips, *(_stored_bytes(value) * (strips + 1) for value in indices)]
        fetched = -(-shares.blocks // shares.group) * dense.nbytes
        if shares.bands > 1:
            fetched = min(fetched, values.size * dense.nbytes // dense.shape[0])
        if self.is_sorted and shares.bands == 1:
            return Traffic([fetched, *reads], 0, copied)
        return Traffic([fetched, *reads], copied, copied)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (dense, values, *indices), shares = operands, self._shares(operands[0], memory)
        # Where each cell of blocks by bands starts, where the last ends, and whether all are in order.
        starts, copies = Value([shares.blocks * shares.bands + 2], np.dtype(np.int64)), self._copies(values)
        tasks = -(-shares.blocks // shares.group) * -(-math.prod(dense.shape[1:2]) // shares.width)
        parts, cells = count_parts(self.parts, values.shape[0], shares.batch), shares.blocks * shares.bands
        counts, orders, cursors = (Value([parts, n], starts.dtype) for n in (cells + 3, 3, cells))
        return [
            Stage(functools.partial(self._survey, shares), parts, indices, [counts, orders]),
            Stage(self._total, 1, [counts, orders], [cursors, starts]),
            Stage(
                functools.partial(self._partition, shares), parts, [cursors, starts, values, *indices], copies
            ),
            Stage(functools.partial(self._multiply, shares), tasks, [starts, *copies, *operands], results),
        ]

    def _indices(
        self, sources: Sequence[Source], first: int, count: int, wanted: int = 2
    ) -> list[np.ndarray]:
        """Return some entries' rows, and if wanted their columns. Any out of range equal the range's end."""
        order = [1, 0] if self.is_transposed else [0, 1]
        if len(sources) == 1:
            pairs = read_block(sources[0], [first, 0], [count, 2])
            indices = [pairs[:, i].astype(np.int64) for i in order[:wanted]]
        else:
            indices = [read_block(sources[i], [first], [count]).astype(np.int64) for i in order[:wanted]]
        for index, length in zip(indices, self.shape):
            index[index < 0] += length
            index[(index < 0) | (index > length)] = length
        return indices

    def _cells(self, shares: _Shares, rows: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        """Return the cell of each entry. Those that are dropped come after the last."""
        cells = rows // shares.height * shares.bands
        if shares.bands > 1:
            cells += np.minimum(columns[0] // shares.band, shares.bands - 1)
        cells[rows == self.shape[0]] = shares.blocks * shares.bands
        return cells

    def _survey(self, shares: _Shares, task: int, indices: Sequence[Source], sinks: Sequence[Sink]) -> None:
        """Count each cell's entries, the visits to cells and the batches, and note the blocks' order."""
        counts, visits = np.zeros(shares.blocks * shares.bands + 1, np.int64), 0
        is_sorted, lowest, last = True, shares.blocks, 0
        for batch in (batches := _own_batches(task, sinks[0].shape[0], indices[0].shape[0], shares.batch)):
            cells = self._cells(shares, *self._indices(indices, *batch, wanted=min(shares.bands, 2)))
            blocks, met = cells // shares.bands, np.bincount(cells, minlength=len(counts))
            is_sorted, lowest = (
                is_sorted and not (np.diff(blocks, prepend=last) < 0).any(),
                min(lowest, blocks[0]),
            )
            last, visits, counts = blocks[-1], visits + int(np.count_nonzero(met)), counts + met
        sinks[0].write([task, 0], np.r_[counts, visits, len(batches)][None])
        sinks[1].write([task, 0], np.array([[is_sorted, lowest, last]], np.int64))

    def _total(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        totals, orders = write_cursors(sources[0], sinks[0]), np.array(list(rows_of(sources[1])))
        counts, (visits, batches) = totals[:-2], totals[-2:]
        is_sorted = orders[:, 0].all() and (orders[:-1, 2] <= orders[1:, 1]).all()
        is_in_order = is_sorted and visits <= 2 * (np.count_nonzero(counts) + batches)
        sinks[1].write([0], np.r_[0, counts[:-1].cumsum(), is_in_order])

    def _partition(
        self, shares: _Shares, task: int, sources: Sequence[Source], sinks: Sequence[Sink]
    ) -> None:
        table, starts, values, *indices = sources
        if _is_in_order(starts):
            return
        cursors = read_block(table, [task, 0], [1, table.shape[1]])[0]
        for first, count in _own_batches(task, table.shape[0], values.shape[0], shares.batch):
            parts = [
                read_block(values, [first], [count], sinks[0].dtype),
                *self._indices(indices, first, count),
            ]
            cells = self._cells(shares, *parts[1:])
            order, counts = stable_order([cells.astype(np.uint32)]), np.bincount(cells)[: len(cursors)]
            ends, met = counts.cumsum(), np.flatnonzero(counts)
            for sink, part in zip(sinks, parts):
                ordered = part[order].astype(sink.dtype, copy=False)
                for cell in met:
                    sink.write([int(cursors[cell])], ordered[ends[cell] - counts[cell] : ends[cell]])
            cursors[met] += counts[met]

    def _multiply(self, shares: _Shares, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        (starts, *copies), (dense, *entries) = sources[:4], sources[4:]
        values, *indices = entries if (is_in_order := _is_in_order(starts)) else copies
        if self.is_transposed and not is_in_order:
            indices.reverse()  # the copies have their rows first
        strip, group = divmod(task, -(-shares.blocks // shares.group))
        dtype = accumulator_dtype(self.dtype)
        rhs = _DenseStrip(dense, strip * shares.width, shares, dtype)
        wide = np.promote_types(dtype, np.float64) if jnp.issubdtype(dtype, jnp.inexact) else dtype
        for block in range(shares.blocks)[group * shares.group :][: shares.group]:
            top = block * shares.height
            total = np.zeros((min(shares.height, self.shape[0] - top), math.prod(rhs.shape)), wide)
            low, high = (int(read_block(starts, [i * shares.bands], [1])[0]) for i in (block, block + 1))
            for first, count in _batches(low, high, shares.batch):
                rows, columns = self._indices(indices, first, count)
                weights = read_block(values, [first], [count], copies[0].dtype).astype(dtype, copy=False)
                rhs.add_product(total, weights, rows - top, columns)
            with np.errstate(over="ignore"):
                sinks[0].write([top, *rhs.corner], total.astype(self.dtype).reshape(len(total), *rhs.shape))
            del total


def _own_batches(task: int, parts: int, length: int, batch: int) -> list[tuple[int, int]]:
    return [(first, min(batch, length - first)) for first in share_of(task, parts, length, batch)]


class _DenseStrip:
    """Some columns of the dense operand. They are held if they fit, and otherwise fetched row by row."""

    def __init__(self, source: Source, first: int, shares: _Shares, dtype: np.dtype) -> None:
        length, *row = source.shape
        self.source, self.height, self.dtype = source, shares.height, dtype
        self.corner = [first, *[0] * len(row)][: len(row)]
        self.shape = [min(shares.width, row[0] - first), *row[1:]] if row else []
        self._held = self._fetch(np.arange(length)) if length <= shares.height else None

    def _fetch(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape), self.dtype)
        self.source.take(rows, self.corner, found)
        return found.reshape(len(rows), -1)

    def add_product(
        self, total: np.ndarray, values: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> None:
        with np.errstate(all="ignore"):
            if (is_outside := columns == self.source.shape[0]).any():  # JAX multiplies these entries by zero
                spoilt = is_outside & ~np.isfinite(values)
                total[rows[spoilt]] += values[spoilt, None] * 0
                values, rows, columns = (part[~is_outside] for part in (values, rows, columns))
            if self._held is not None:
                return _accumulate(total, values, rows, columns, self._held)
            order = stable_order([columns.astype(np.uint32 if self.source.shape[0] < 2**32 else np.uint64)])
            values, rows, columns = (part[order] for part in (values, rows, columns))
            is_new = np.diff(columns, prepend=-1) != 0
            ranks, firsts = is_new.cumsum() - 1, np.flatnonzero(is_new)
            edges = [*firsts[:: self.height], len(columns)]
            for i, part in enumerate(map(slice, edges, edges[1:])):
                fetched = self._fetch(columns[part][is_new[part]])
                _accumulate(total, values[part], rows[part], ranks[part] - i * self.height, fetched)
                del fetched


def _accumulate(
    total: np.ndarray, values: np.ndarray, rows: np.ndarray, columns: np.ndarray, dense: np.ndarray
) -> None:
    import scipy.sparse

    if len(rows):
        low, high = rows.min(), rows.max() + 1
        total[low:high] += (
            scipy.sparse.coo_matrix((values, (rows - low, columns)), (high - low, len(dense))) @ dense
        )


def _batches(first: int, end: int, batch: int) -> Iterator[tuple[int, int]]:
    return ((start, min(batch, end - start)) for start in range(first, end, batch))


def _is_in_order(starts: Source) -> bool:
    return bool(read_block(starts, [starts.shape[0] - 1], [1])[0])


def _stored_bytes(index: Value) -> int:
    is_expanded = index.node and isinstance(operation_of(index.node), EntryRows)
    return index.node.inputs[0].nbytes if index.node and is_expanded else index.nbytes
