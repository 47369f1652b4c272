"""Looking up and updating the rows of a table on disk, without a seek for each row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from outsize.running.arrays import read
from outsize.running.sorting import stable_order
from outsize.storage import Sink, Source
from outsize.tiling.reductions import accumulator_dtype

Batch = tuple[np.ndarray, np.ndarray]  # the numbers of some rows, and a payload for each
_UPDATES = {
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-min": np.minimum,
    "scatter-max": np.maximum,
}


def _rows(source: Source, first: int, count: int, dtype: Any) -> np.ndarray:
    count = min(count, source.shape[0] - first)
    return read(source, (first, *[0] * (len(source.shape) - 1)), (count, *source.shape[1:]), dtype)


def _put(sink: Sink, first: int, rows: np.ndarray) -> None:
    sink.write((first, *[0] * (rows.ndim - 1)), rows)


class _Buckets:
    """Records on disk, grouped by ranges of ``height`` rows and otherwise in the order of arrival."""

    def __init__(
        self, counts: np.ndarray, height: int, like: np.ndarray, scratch: Callable[..., Any]
    ) -> None:
        self.height, self.ends = height, np.cumsum(counts)
        self.starts = self.ends - counts
        self.cursors = self.starts.copy()
        self.numbers = scratch([self.ends[-1]], np.dtype(np.int64))
        self.payloads = scratch([self.ends[-1], *like.shape[1:]], like.dtype)

    def add(self, numbers: np.ndarray, payloads: np.ndarray) -> None:
        buckets = (numbers // self.height).astype(np.uint32)
        order = stable_order([buckets])
        numbers, payloads = numbers[order], np.take(payloads, order, 0)
        counts, first = np.bincount(buckets), 0
        for bucket in np.flatnonzero(counts):
            part = slice(first, first + counts[bucket])
            _put(self.numbers, self.cursors[bucket], numbers[part])
            _put(self.payloads, self.cursors[bucket], payloads[part])
            self.cursors[bucket] += counts[bucket]
            first = part.stop

    def batches(self, bucket: int) -> Iterator[Batch]:
        """A bucket's records, with rows numbered from its first."""
        for first in range(self.starts[bucket], self.ends[bucket], self.height):
            count = min(self.height, self.ends[bucket] - first)
            numbers = _rows(self.numbers, first, count, self.numbers.dtype) - bucket * self.height
            yield numbers, _rows(self.payloads, first, count, self.payloads.dtype)


class Rows:
    """Rows of a table, named by their coordinates in a grid. At most ``height`` are held at a time."""

    def __init__(
        self,
        table: Source,
        coordinates: Sequence[Source],
        lengths: Sequence[int],
        height: int,
        scratch: Callable[..., Any],
    ) -> None:
        self.table, self.coordinates, self.lengths = table, coordinates, lengths
        self.height, self.scratch = height, scratch
        self.count = coordinates[0].shape[0]

    def _numbers(self) -> Iterator[tuple[int, np.ndarray]]:
        """The rows' flat numbers, which are negative if a coordinate is."""
        for first in range(0, self.count, self.height):
            numbers: Any = np.int64(0)
            is_dropped: Any = False
            for source, length in zip(self.coordinates, self.lengths):
                column = _rows(source, first, self.height, source.dtype)
                numbers, is_dropped = numbers * length + column, is_dropped | (column < 0)
            yield first, np.where(is_dropped, -1, numbers)

    def _survey(self) -> tuple[np.ndarray, int]:
        """How many rows fall in each bucket, and how many buckets the batches meet in all."""
        counts, visits = np.zeros(-(-self.table.shape[0] // self.height), np.int64), 0
        for _, numbers in self._numbers():
            met = np.bincount(numbers[numbers >= 0] // self.height, minlength=len(counts))
            counts, visits = counts + met, visits + int(np.count_nonzero(met))
        return counts, visits

    def take(self, sink: Sink) -> None:
        """Write the named rows to ``sink``."""
        batches = -(-self.count // self.height)
        if batches > 1:
            counts, visits = self._survey()
            if visits > 2 * (len(counts) + batches):  # else the rows come nearly in order
                return self._take_by_partitioning(counts, sink)
        for first, numbers in self._numbers():
            distinct, inverse = np.unique(numbers, return_inverse=True)
            found = np.empty((len(distinct), *sink.shape[1:]), sink.dtype)
            self.table.take(distinct, [0] * (found.ndim - 1), found)
            _put(sink, first, np.take(found, inverse, 0))

    def _take_by_partitioning(self, counts: np.ndarray, sink: Sink) -> None:
        height = self.height
        requests = _Buckets(counts, height, np.empty(0, np.int64), self.scratch)
        for first, numbers in self._numbers():
            requests.add(numbers, np.arange(first, first + len(numbers)))
        sizes = np.diff([*range(0, self.count, height), self.count])
        answers = _Buckets(sizes, height, np.empty((0, *sink.shape[1:]), sink.dtype), self.scratch)
        for bucket in np.flatnonzero(counts).tolist():
            block = _rows(self.table, bucket * height, height, sink.dtype)
            for numbers, destinations in requests.batches(bucket):
                answers.add(destinations, np.take(block, numbers, 0))
        for bucket in range(len(sizes)):
            for destinations, found in answers.batches(bucket):
                block = np.empty_like(found)
                block[destinations] = found
                _put(sink, bucket * height, block)

    def put(self, updates: Source, scatter: str, sink: Sink) -> None:
        """Write the table to ``sink`` with the named rows updated, in the order of the updates."""
        counts, _ = self._survey()
        buckets = _Buckets(counts, self.height, np.empty((0, *sink.shape[1:]), sink.dtype), self.scratch)
        for first, numbers in self._numbers():
            buckets.add(numbers[numbers >= 0], _rows(updates, first, self.height, sink.dtype)[numbers >= 0])
        for bucket in range(len(counts)):
            block = _rows(self.table, bucket * self.height, self.height, sink.dtype)
            if scatter in _UPDATES:
                block = block.astype(accumulator_dtype(block.dtype), copy=False)
            for numbers, values in buckets.batches(bucket):
                _update(block, numbers, values, scatter)
            _put(sink, bucket * self.height, block.astype(sink.dtype, copy=False))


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
