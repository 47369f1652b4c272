"""Operations that move the rows which a mask picks, in order. Each reads and writes its arrays as streams.

The mask is ``[*lanes, length]``, and the other arrays are ``[*lanes, any length, *row]``.
"""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import Lane, lane_at, read_rows, write_rows
from outsize.ir.graph import DType, Value
from outsize.storage import Sink, Source

_MOST_BYTES = 2**24  # of a batch


class _Batch(NamedTuple):
    """The part of a lane that one task handles."""

    lane: Lane
    first: int
    length: int  # which the last batches may not reach
    mask: np.ndarray
    before: int  # how many rows the mask picks before this batch
    total: int  # and in the whole lane


class _ByMask(ExternalOp):
    """Counts what the mask picks in each batch, after which the batches are independent."""

    @abc.abstractmethod
    def move(self, batch: _Batch, sources: Sequence[Source], sink: Sink) -> None:
        """Do the work of one batch, given the operands after the mask."""

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([2 * operands[0].nbytes, *(value.nbytes for value in operands[1:])])

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (*lanes, length), (result,) = operands[0].shape, results
        row = math.prod(result.shape[len(lanes) + 1 :]) * result.dtype.itemsize
        size = max(min(memory // (4 * row + 32), _MOST_BYTES // (row + 8)), 1)
        batches = -(-max(length, result.shape[len(lanes)]) // size)
        counts, totals = (Value([*lanes, n], np.dtype(np.int64)) for n in (batches, batches + 1))
        return [
            Stage(functools.partial(_count, size), math.prod(lanes) * batches, operands[:1], [counts]),
            Stage(_accumulate, math.prod(lanes), [counts], [totals]),
            Stage(
                functools.partial(self._run, size), math.prod(lanes) * batches, [totals, *operands], results
            ),
        ]

    def _run(self, size: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        totals, mask, *operands = sources
        batches = totals.shape[-1] - 1
        lane, i = lane_at(task // batches, mask.shape[:-1]), task % batches
        before, total = (int(read_rows(totals, lane, at, 1)[0]) for at in (i, batches))
        self.move(
            _Batch(lane, i * size, size, read_rows(mask, lane, i * size, size), before, total),
            operands,
            sinks[0],
        )


def _count(size: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
    lane, i = lane_at(task // sinks[0].shape[-1], sinks[0].shape[:-1]), task % sinks[0].shape[-1]
    write_rows(sinks[0], lane, i, np.array([np.count_nonzero(read_rows(sources[0], lane, i * size, size))]))


def _accumulate(task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
    lane = lane_at(task, sources[0].shape[:-1])
    write_rows(sinks[0], lane, 0, np.r_[0, read_rows(sources[0], lane, 0, sources[0].shape[-1]).cumsum()])


def _pack(batch: _Batch, rows: np.ndarray, fill: np.ndarray, sink: Sink) -> None:
    """Write a batch's picked rows after those before it, and fill its part of what no batch will reach."""
    size = sink.shape[len(batch.lane)]
    write_rows(sink, batch.lane, batch.before, rows[: max(size - batch.before, 0)])
    first, end = max(batch.first, batch.total), min(batch.first + batch.length, size)
    write_rows(sink, batch.lane, first, np.repeat(fill, max(end - first, 0), 0))


@dataclass(frozen=True)
class FindNonzero(_ByMask):
    """The first ``size`` positions that the mask picks, and after the last the length of the mask."""

    name = "find_nonzero"
    size: int
    length: int  # of the mask
    dtype: DType

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((*operands[0].shape[:-1], self.size), self.dtype)]

    def move(self, batch: _Batch, sources: Sequence[Source], sink: Sink) -> None:
        positions = (np.flatnonzero(batch.mask) + batch.first).astype(self.dtype)
        _pack(batch, positions, np.array([self.length], self.dtype), sink)


@dataclass(frozen=True)
class CompactRows(_ByMask):
    """The first ``size`` rows of a table that the mask picks. The last operand's row fills the rest."""

    name = "compact_rows"
    size: int

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        mask, table, _ = operands
        return [ShapedArray((*mask.shape[:-1], self.size, *table.shape[mask.ndim :]), table.dtype)]

    def move(self, batch: _Batch, sources: Sequence[Source], sink: Sink) -> None:
        fill = rows = read_rows(sources[1], batch.lane, 0, 1, sink.dtype)
        picked = np.flatnonzero(batch.mask)[: max(self.size - batch.before, 0)]
        if len(picked):  # else the table need not be read
            rows = read_rows(sources[0], batch.lane, batch.first, int(picked[-1]) + 1, sink.dtype)
        _pack(batch, rows.take(picked, 0), fill, sink)


@dataclass(frozen=True)
class SplitRows(_ByMask):
    """A stable sort of a table by the mask: the rows that it does not pick, and then those that it does."""

    name = "split_rows"

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[1:]

    def move(self, batch: _Batch, sources: Sequence[Source], sink: Sink) -> None:
        rows = read_rows(sources[0], batch.lane, batch.first, batch.length, sink.dtype)
        unpicked = sink.shape[len(batch.lane)] - batch.total
        write_rows(sink, batch.lane, batch.first - batch.before, rows.compress(~batch.mask, 0))
        write_rows(sink, batch.lane, unpicked + batch.before, rows.compress(batch.mask, 0))


@dataclass(frozen=True)
class SpreadRows(_ByMask):
    """The inverse of `CompactRows`: each row goes to the next place that the mask picks, among zeros."""

    name = "spread_rows"

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        mask, rows = operands
        return [ShapedArray((*mask.shape, *rows.shape[mask.ndim :]), rows.dtype)]

    def move(self, batch: _Batch, sources: Sequence[Source], sink: Sink) -> None:
        picked = np.flatnonzero(batch.mask)
        rows = read_rows(sources[0], batch.lane, batch.before, len(picked), sink.dtype)
        spread = np.zeros((len(batch.mask), *rows.shape[1:]), sink.dtype)
        spread[picked[: len(rows)]] = rows
        write_rows(sink, batch.lane, batch.first, spread)
