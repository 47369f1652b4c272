"""Searching a long table for many keys, by merging.

Each batch of keys is sorted. Each block of the table is then read once, and answers its part of every batch.
The blocks are subtrees of JAX's binary search, so the answers are JAX's even if the table is not sorted.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.external.lanes import read_rows, write_rows
from outsize.external.sort import sort_codes, stable_order
from outsize.ir.graph import DType, Value
from outsize.storage import Sink, Source

_MOST_RECORDS = 2**22


class Neighbour(NamedTuple):
    """The element of a further operand at ``clip(position + shift, low, high)``, as in an interpolation."""

    operand: int
    shift: int
    low: int
    high: int


# For each key, an operation gives its position, whether it is in the table, or an element near its position.
Answer = Literal["position", "member"] | Neighbour


@dataclass(frozen=True)
class MergeSearch(ExternalOp):
    """The operands are the keys, the table, and the vectors in which neighbours are looked up."""

    name = "merge_search"
    side: Literal["left", "right"]
    dtype: DType  # of the keys and the table
    floor: float  # its `zero_below`
    answers: tuple[Answer, ...]
    position_dtype: DType | None = None

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        dtypes = {"position": self.position_dtype, "member": np.dtype(bool)}
        return [
            ShapedArray(operands[0].shape, dtypes[a] if isinstance(a, str) else operands[a.operand].dtype)
            for a in self.answers
        ]

    @property
    def _code_dtype(self) -> DType:
        return np.dtype(f"u{max(self.dtype.itemsize, 4)}")

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        reads = [2, 1, *[0] * (len(operands) - 2)]
        for answer in self.answers:
            if isinstance(answer, Neighbour):
                reads[answer.operand] += 1
        scratch = operands[0].size * self._code_dtype.itemsize + sum(value.nbytes for value in results)
        return Traffic([count * value.nbytes for count, value in zip(reads, operands)], scratch, scratch)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        keys, table = operands[:2]
        record = 6 * self._code_dtype.itemsize + 2 * sum(value.dtype.itemsize for value in results) + 32
        size = max(min(memory // record, _MOST_RECORDS), 4)  # of a batch, and at most of a block
        batches, levels = -(-keys.size // size), ((table.size - 1) // size).bit_length()
        pivots, runs = Value([2**levels], self._code_dtype), Value(keys.shape, self._code_dtype)
        cuts = Value([batches, 2**levels + 1], np.dtype(np.int64))
        answers = [Value(value.shape, value.dtype) for value in results]
        return [
            Stage(self._find_pivots, 1, [table], [pivots]),
            Stage(functools.partial(self._sort_batch, size), batches, [keys, pivots], [runs, cuts]),
            Stage(self._answer_block, 2**levels, [runs, cuts, *operands[1:]], answers),
            Stage(functools.partial(self._unsort_batch, size), batches, [keys, *answers], results),
        ]

    def _codes(self, source: Source, first: int, count: int) -> np.ndarray:
        return sort_codes(read_rows(source, (), first, count, self.dtype), self.floor)[0]

    def _find_pivots(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        firsts = _edges(sources[0].shape[0], sinks[0].shape[0])[:-1]
        pivots = np.empty(len(firsts), self.dtype)
        sources[0].take(firsts, [], pivots)
        write_rows(sinks[0], (), 0, _as_searched(sort_codes(pivots, self.floor)[0]))

    def _sort_batch(self, size: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        codes, pivots = (
            self._codes(sources[0], task * size, size),
            read_rows(sources[1], (), 1, sources[1].shape[0]),
        )
        codes.sort()
        cuts = [0, *codes.searchsorted(pivots, "right" if self.side == "left" else "left"), len(codes)]
        write_rows(sinks[0], (), task * size, codes)
        write_rows(sinks[1], (task,), 0, task * size + np.array(cuts, np.int64))

    def _answer_block(self, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        runs, cuts, table = sources[:3]
        parts = np.empty((cuts.shape[0], 2), np.int64)
        cuts.read((0, task), parts)
        if not (parts := parts[parts[:, 0] < parts[:, 1]]).size:
            return
        low, high = _edges(table.shape[0], cuts.shape[1] - 1)[task : task + 2].tolist()
        block = self._codes(table, low, high - low + 1)  # a position may be that of the next pivot
        searched = _as_searched(block[: high - low])
        # What each position from low to high gives, for the answers that depend on nothing else.
        lookups = {
            i: _neighbours(sources[answer.operand + 1], answer, low, high, sinks[i].dtype)
            for i, answer in enumerate(self.answers)
            if isinstance(answer, Neighbour)
        }
        nan = sort_codes(np.array([np.nan]).astype(self.dtype), 0)[0] if self.dtype.kind in "fV" else None
        for first, end in parts.tolist():
            codes = read_rows(runs, (), first, end - first)
            at = searched.searchsorted(codes, self.side)
            for i, (answer, sink) in enumerate(zip(self.answers, sinks)):
                if answer == "member":
                    found = block.take(at, mode="clip") == codes
                    found = found if nan is None else found & (codes != nan)
                else:
                    found = lookups[i][at] if i in lookups else (at + low).astype(sink.dtype)
                write_rows(sink, (), first, found)

    def _unsort_batch(self, size: int, task: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        order = stable_order([self._codes(sources[0], task * size, size)])  # cheaper than keeping it on disk
        for source, sink in zip(sources[1:], sinks):
            found = np.empty(len(order), sink.dtype)
            found[order] = read_rows(source, (), task * size, size)
            write_rows(sink, (), task * size, found)


def _neighbours(source: Source, answer: Neighbour, low: int, high: int, dtype: DType) -> np.ndarray:
    rows = np.arange(low + answer.shift, high + answer.shift + 1).clip(answer.low, answer.high)
    first = int(rows[0])
    rows -= first
    return read_rows(source, (), first, int(rows[-1]) + 1, dtype)[rows]


def _edges(length: int, blocks: int) -> np.ndarray:
    """Return where a binary search cuts a table in its first steps, and both ends."""
    edges = np.array([0, length])
    while len(edges) <= blocks:
        edges = np.insert(edges, range(1, len(edges)), (edges[:-1] + edges[1:]) // 2)
    return edges


def _as_searched(codes: np.ndarray) -> np.ndarray:
    """Return a sorted table in which every binary search ends where it would in this one.

    A key that reaches an element lies between the elements at which it turned, so the element can be clamped
    to those.
    """
    if (codes[:-1] <= codes[1:]).all():
        return codes
    first, ends = codes[0], np.iinfo(codes.dtype)
    codes = np.append(codes, codes.dtype.type(ends.max))
    codes[0] = ends.min
    edges = np.array([0, len(codes) - 1], np.int32)
    while len(wide := np.flatnonzero(np.diff(edges) > 1)):
        low, high = edges[wide], edges[wide + 1]
        middle = (low + high) // 2
        codes[middle] = codes[middle].clip(codes[low], codes[high])
        edges = np.insert(edges, wide + 1, middle)
    codes[0] = min(first, codes[1])
    return codes[:-1]
