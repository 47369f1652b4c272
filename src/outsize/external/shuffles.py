"""Taking and putting the rows of a stored table, wherever they are.

Rows are handled a *batch* at a time. The requests are first partitioned on disk by the batch of the table
that they fall in, so that the table is read in order, with no seek for each row.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import read_rows, write_rows
from outsize.external.shares import MOST_PARTS, count_parts, rows_of, share_of, write_cursors
from outsize.external.sort import stable_order
from outsize.ir.graph import Value
from outsize.storage import Sink, Source
from outsize.tiling.reductions import accumulator_dtype

LONG_ROW = 8192  # bytes that are worth a read of their own
_FETCHED_COPIES = 3  # the rows, and twice as much to read them with
_INT64 = np.dtype(np.int64)
UFUNCS = {
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-min": np.minimum,
    "scatter-max": np.maximum,
}


def _batch(table: Value, memory: int, copies: int = 4) -> int:
    """Return how many rows a task handles at once, if it holds so many copies of each."""
    row = table.size // table.shape[0] * max(table.dtype.itemsize, 4)
    return max(min(memory // (copies * row + 96), 2**26 // row), 1)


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
            part = slice(first, first + int(counts[bucket]))
            write_rows(self.numbers, (), self.cursors[bucket], numbers[part])
            write_rows(self.payloads, (), self.cursors[bucket], payloads[part])
            self.cursors[bucket] += counts[bucket]
            first = part.stop


def _bucket(
    bucket: int, batch: int, starts: Source, numbers: Source, payloads: Source
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the records of a bucket a batch at a time, with rows numbered from the bucket's first."""
    start, end = read_rows(starts, (), bucket, 2).tolist()
    for first in range(start, end, batch):
        count = min(batch, end - first)
        yield read_rows(numbers, (), first, count) - bucket * batch, read_rows(payloads, (), first, count)


@dataclass(frozen=True)
class _ByCoordinates(ExternalOp):
    """The last operands name rows by their coordinates in a grid, since a flat number may overflow."""

    lengths: tuple[int, ...]  # of that grid
    parts: int = field(default=1, kw_only=True)  # the most tasks that share the partitioning

    def numbers(self, coordinates: Sequence[Source], first: int, batch: int) -> np.ndarray:
        """Return the flat numbers of a batch of rows, which are negative if a coordinate is."""
        columns = [read_rows(source, (), first, batch) for source in coordinates]
        numbers, is_dropped = np.zeros(len(columns[0]), np.int64), np.zeros(len(columns[0]), bool)
        for column, length in zip(columns, self.lengths):
            numbers, is_dropped = numbers * length + column, is_dropped | (column < 0)
        return np.where(is_dropped, -1, numbers)

    def divided(self) -> Self:
        return replace(self, parts=MOST_PARTS)

    def tables(self, table: Value, count: int, batch: int) -> tuple[Value, Value, Value]:
        """Return the arrays that place ``count`` records in the buckets of a table.

        Each task has a row of counts and a row of cursors. The third array says where each bucket starts and
        where the last ends, and then whether the records are too nearly in order to need buckets.
        """
        parts, buckets = count_parts(self.parts, count, batch), -(-table.shape[0] // batch)
        return (
            Value([parts, buckets + 1], _INT64),
            Value([parts, buckets], _INT64),
            Value([buckets + 2], _INT64),
        )


def _is_in_order(starts: Source) -> bool:
    return bool(read_rows(starts, (), starts.shape[0] - 1, 1)[0])


@dataclass(frozen=True)
class TakeRows(_ByCoordinates):
    """``table[rows]``. The operands are the table and the coordinates."""

    name = "take_rows"

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((*operands[1].shape, *operands[0].shape[1:]), operands[0].dtype)]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        (table, *coordinates), (taken,) = operands, results
        is_one_batch = taken.shape[0] <= _batch(table, memory, _FETCHED_COPIES)
        scratch = 0 if is_one_batch else taken.nbytes + 24 * taken.shape[0]
        reads = [value.nbytes * (1 if is_one_batch else 2) for value in coordinates]
        return Traffic([min(table.nbytes, taken.nbytes), *reads], scratch, scratch)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        (table, *coordinates), (taken,) = operands, results
        batch, count = _batch(table, memory), taken.shape[0]
        if count <= _batch(table, memory, _FETCHED_COPIES):
            return [Stage(functools.partial(self._fetch, count), 1, operands, results)]
        counts, cursors, starts = self.tables(table, count, batch)
        requests, batches = [Value([count], _INT64), Value([count], _INT64)], -(-count // batch)
        # Where each task that answers puts the first of its rows for each batch of the result.
        returns = Value([count_parts(self.parts, table.shape[0], batch), batches], _INT64)
        answers = [Value([count], _INT64), Value(taken.shape, taken.dtype)]
        return [
            Stage(functools.partial(self._survey, batch), counts.shape[0], coordinates, [counts, returns]),
            Stage(functools.partial(self._total, batches), 1, [counts], [cursors, starts]),
            Stage(
                functools.partial(self._ask, batch),
                counts.shape[0],
                [cursors, starts, *coordinates],
                requests,
            ),
            Stage(
                functools.partial(self._answer, batch),
                returns.shape[0],
                [returns, starts, table, *requests],
                answers,
            ),
            Stage(
                functools.partial(self._collect, batch),
                batches,
                [starts, *answers, *operands],
                results,
            ),
        ]

    def _fetch(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        numbers, row = self.numbers(sources[1:], task * batch, batch), sinks[0].shape[1:]
        block = sinks[0].buffer((task * batch, *[0] * len(row)), (len(numbers), *row))
        order = numbers.argsort()
        sources[0].gather(numbers[order], order, block)
        write_rows(sinks[0], (), task * batch, block)

    def _survey(self, batch: int, task: int, coordinates: Sequence[Source], sinks: Sequence[Sink]) -> None:
        """Count the rows in each bucket, and how often a batch visits one."""
        (parts, buckets), answerers = np.subtract(sinks[0].shape, [0, 1]), sinks[1].shape[0]
        counts, visits = np.zeros(buckets, np.int64), 0
        edges = [share_of(part, answerers, buckets).start for part in range(answerers)]
        firsts = share_of(task, parts, coordinates[0].shape[0], batch)
        returns = np.empty((answerers, len(firsts)), np.int64)
        for i, first in enumerate(firsts):
            met = np.bincount(self.numbers(coordinates, first, batch) // batch, minlength=buckets)
            counts, visits = counts + met, visits + int(np.count_nonzero(met))
            returns[:, i] = first + (met.cumsum() - met)[edges]
        write_rows(sinks[0], (task,), 0, np.r_[counts, visits])
        sinks[1].write((0, firsts.start // batch), returns)

    def _total(self, batches: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        totals = write_cursors(sources[0], sinks[0])
        counts, visits = totals[:-1], totals[-1]
        write_rows(sinks[1], (), 0, np.r_[0, counts.cumsum(), visits <= 2 * (len(counts) + batches)])

    def _ask(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        cursors, starts, *coordinates = sources
        if not _is_in_order(starts):
            requests = _Buckets(read_rows(cursors, (), task, 1)[0], batch, *sinks)
            for first in share_of(task, cursors.shape[0], coordinates[0].shape[0], batch):
                numbers = self.numbers(coordinates, first, batch)
                requests.add(numbers, np.arange(first, first + len(numbers)))

    def _answer(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        returns, starts, table, *requests = sources
        if not _is_in_order(starts):
            answers = _Buckets(read_rows(returns, (), task, 1)[0], batch, *sinks)
            own = share_of(task, returns.shape[0], starts.shape[0] - 2)
            for bucket in (
                own.start + np.flatnonzero(np.diff(read_rows(starts, (), own.start, len(own) + 1)))
            ).tolist():
                block = read_rows(table, (), bucket * batch, batch, sinks[1].dtype)
                for numbers, destinations in _bucket(bucket, batch, starts, *requests):
                    answers.add(destinations, np.take(block, numbers, 0))

    def _collect(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        starts, destinations, answers, *operands = sources
        if _is_in_order(starts):
            return self._fetch(batch, task, operands, sinks)
        found = read_rows(answers, (), task * batch, batch)
        block = np.empty_like(found)
        block[read_rows(destinations, (), task * batch, batch) - task * batch] = found
        write_rows(sinks[0], (), task * batch, block)


@dataclass(frozen=True)
class PutRows(_ByCoordinates):
    """A scatter of rows, in their order. The operands are the table, the updates and the coordinates.

    Updates that are nearly in order are read where they lie. So are long ones, of which only the positions
    are partitioned.
    """

    name = "put_rows"
    scatter: str  # the name of its primitive

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[:1]

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        table, updates, *coordinates = operands
        scratch = _payloads(updates).nbytes + 8 * updates.shape[0]
        return Traffic(
            [table.nbytes, updates.nbytes, *(2 * value.nbytes for value in coordinates)], scratch, scratch
        )

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        table, updates, *coordinates = operands
        batch = _batch(table, memory)
        counts, cursors, starts = self.tables(table, updates.shape[0], batch)
        parts, count = cursors.shape
        found, ranges = Value([parts, count, 2], _INT64), Value([count, 2], _INT64)
        buckets = [Value(updates.shape[:1], _INT64), _payloads(updates)]
        return [
            Stage(functools.partial(self._survey, batch), parts, coordinates, [counts, found]),
            Stage(self._total, 1, [counts, found], [cursors, starts, ranges]),
            Stage(
                functools.partial(self._partition, batch), parts, [cursors, starts, *operands[1:]], buckets
            ),
            Stage(
                functools.partial(self._apply, batch), count, [starts, ranges, *buckets, *operands], results
            ),
        ]

    def _survey(self, batch: int, task: int, coordinates: Sequence[Source], sinks: Sequence[Sink]) -> None:
        """Count the updates of each bucket and of all, and find the range that holds those of a bucket."""
        total, (parts, count, _), seen = coordinates[0].shape[0], sinks[1].shape, 0
        counts, firsts, ends = np.zeros(count, np.int64), np.full(count, total), np.zeros(count, np.int64)
        for first in share_of(task, parts, total, batch):
            numbers = self.numbers(coordinates, first, batch)
            kept = np.flatnonzero(numbers >= 0)
            buckets, seen = numbers[kept] // batch, seen + len(numbers)
            counts += np.bincount(buckets, minlength=count)
            np.minimum.at(firsts, buckets, first + kept)
            np.maximum.at(ends, buckets, first + kept + 1)
        write_rows(sinks[0], (task,), 0, np.r_[counts, seen])
        write_rows(sinks[1], (task,), 0, np.stack([firsts, ends], 1))

    def _total(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        totals = write_cursors(sources[0], sinks[0])
        firsts = functools.reduce(np.minimum, (found[:, 0] for found in rows_of(sources[1])))
        ends = functools.reduce(np.maximum, (found[:, 1] for found in rows_of(sources[1])))
        is_in_order = np.maximum(ends - firsts, 0).sum() <= 2.5 * totals[-1]
        write_rows(sinks[1], (), 0, np.r_[0, totals[:-1].cumsum(), is_in_order])
        write_rows(sinks[2], (), 0, np.stack([firsts, ends], 1))

    def _partition(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        cursors, starts, updates, *coordinates = sources
        buckets = _Buckets(read_rows(cursors, (), task, 1)[0], batch, *sinks)
        for first in (
            () if _is_in_order(starts) else share_of(task, cursors.shape[0], updates.shape[0], batch)
        ):
            numbers = self.numbers(coordinates, first, batch)
            kept = np.flatnonzero(numbers >= 0)
            is_long = sinks[1].shape != updates.shape
            buckets.add(
                numbers[kept],
                first + kept if is_long else read_rows(updates, (), first, batch, sinks[1].dtype)[kept],
            )

    def _apply(self, batch: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        block = read_rows(sources[4], (), task * batch, batch, sinks[0].dtype)
        if self.scatter in UFUNCS:
            block = block.astype(accumulator_dtype(block.dtype), copy=False)
        for numbers, values in self._updates(batch, task, sources, sinks[0].dtype):
            _update(block, numbers, values, self.scatter)
        write_rows(sinks[0], (), task * batch, block.astype(sinks[0].dtype, copy=False))

    def _updates(
        self, batch: int, bucket: int, sources: Sequence[Source], dtype: np.dtype
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the updates of a bucket a batch at a time, with rows numbered from the bucket's first."""
        starts, ranges, requests, payloads, _, updates, *coordinates = sources

        def at(positions: np.ndarray) -> np.ndarray:
            values = np.empty((len(positions), *updates.shape[1:]), dtype)
            updates.take(positions, [0] * (values.ndim - 1), values)
            return values

        if not _is_in_order(starts):
            for numbers, found in _bucket(bucket, batch, starts, requests, payloads):
                yield numbers, found if payloads.shape == updates.shape else at(found)
            return
        start, end = read_rows(ranges, (), bucket, 1)[0].tolist()
        for first in range(start, end, batch):
            numbers = self.numbers(coordinates, first, min(batch, end - first)) - bucket * batch
            if len(kept := np.flatnonzero((numbers >= 0) & (numbers < batch))):
                is_long = payloads.shape != updates.shape
                yield (
                    numbers[kept],
                    at(first + kept) if is_long else read_rows(updates, (), first, len(numbers), dtype)[kept],
                )


def _payloads(updates: Value) -> Value:
    """Return the array that holds the updates by bucket, or their positions if they are long."""
    is_long = updates.nbytes >= LONG_ROW * updates.shape[0]
    return Value(updates.shape[:1], _INT64) if is_long else Value(updates.shape, updates.dtype)


def _update(block: np.ndarray, numbers: np.ndarray, values: np.ndarray, scatter: str) -> None:
    order = stable_order([numbers.astype(np.uint32)])
    numbers = numbers[order]
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    if scatter not in UFUNCS:
        block[numbers[firsts]] = values[order[np.append(firsts[1:], len(order)) - 1]]
        return
    apply = UFUNCS[scatter]
    with np.errstate(all="ignore"):
        combined = (np.add if apply is np.subtract else apply).reduceat(values[order], firsts, 0, block.dtype)
        block[numbers[firsts]] = apply(block[numbers[firsts]], combined)
