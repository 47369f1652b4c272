"""Stored arrays seen in another shape, without a copy."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from outsize.storage.base import Index, Layout, Loan, Sink, Source
from outsize.storage.boxes import Shape, dot, narrow, slices
from outsize.storage.memory import MemorySource
from outsize.storage.raw import Placement, RawSource
from outsize.storage.scratch import Scratch


class _View(Source):
    def __init__(self, parts: Sequence[Source], shape: Index, dtype: np.dtype) -> None:
        self.parts, self.shape, self.dtype, self.name = parts, tuple(shape), dtype, parts[0].name
        workspace, is_remote = max(p.layout.workspace for p in parts), any(p.layout.is_remote for p in parts)
        self.layout = Layout(tuple(range(len(shape))), None, workspace, is_remote=is_remote)

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def unpack(self, scratch: Scratch) -> None:
        for part in self.parts:
            part.unpack(scratch)

    @property
    def packed_bytes(self) -> int:
        return sum(part.packed_bytes for part in self.parts)

    def identity(self) -> Hashable:
        return type(self).__name__, self.shape, tuple(part.identity() for part in self.parts)


class Row(_View):
    """One index along the first axis of a source."""

    def __init__(self, source: Source, index: int) -> None:
        super().__init__([source], source.shape[1:], source.dtype)
        self.index = index

    def read(self, start: Index, out: np.ndarray) -> None:
        self.parts[0].read((self.index, *start), out[None])

    def lend(self, start: Index, size: Index) -> Loan | None:
        loan = self.parts[0].lend((self.index, *start), (1, *size))
        if loan:
            loan.array = loan.array.reshape(size)
        return loan

    def prefetch(self, start: Index, size: Index) -> None:
        self.parts[0].prefetch((self.index, *start), (1, *size))

    def identity(self) -> Hashable:
        return super().identity(), self.index


class OneRow(_View):
    """A source under a new first axis."""

    def __init__(self, source: Source) -> None:
        super().__init__([source], (1, *source.shape), source.dtype)
        own = source.layout
        order = 0, *(axis + 1 for axis in own.order)
        self.layout = replace(self.layout, order=order, chunks=own.chunks and (1, *own.chunks))

    def read(self, start: Index, out: np.ndarray) -> None:
        if len(out):
            self.parts[0].read(start[1:], out[0, ...])

    def prefetch(self, start: Index, size: Index) -> None:
        self.parts[0].prefetch(start[1:], size[1:])


class RowSink(Sink):
    """One index along the first axis of a sink."""

    def __init__(self, sink: Sink, index: int) -> None:
        self.sink, self.index, self.shared = sink, index, sink.shared
        self.shape, self.dtype = sink.shape[1:], sink.dtype
        self.layout = Layout(tuple(range(len(self.shape))), None, sink.layout.workspace)

    def write(self, start: Index, block: np.ndarray) -> None:
        self.sink.write((self.index, *start), block[None])

    def sync(self) -> None:
        self.sink.sync()


class Concatenation(_View):
    """Sources joined along any axis."""

    def __init__(self, parts: Sequence[Source], axis: int, dtype: np.dtype) -> None:
        self.axis = axis
        self.edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        super().__init__(parts, self._along(parts[0].shape, self.edges[-1]), dtype)

    def _along(self, index: Index, value: int) -> Shape:
        return *index[: self.axis], value, *index[self.axis + 1 :]

    def _pieces(self, start: Index, size: Index) -> Iterator[tuple[Source, Shape, Shape, int]]:
        """Each part that a box meets, the box within it, and where that starts in the whole box."""
        edges, first, last = self.edges, start[self.axis], start[self.axis] + size[self.axis]
        for k in range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last)):
            low, high = max(first, edges[k]), min(last, edges[k + 1])
            if low < high:
                corner, lengths = self._along(start, low - edges[k]), self._along(size, high - low)
                yield self.parts[k], corner, lengths, low - first

    def read(self, start: Index, out: np.ndarray) -> None:
        for part, corner, size, at in self._pieces(start, out.shape):
            part.read(corner, out[slices(self._along([0] * out.ndim, at), size)])

    def lend(self, start: Index, size: Index) -> Loan | None:
        match list(self._pieces(start, size)):
            case [(part, corner, _, _)] if part.dtype == self.dtype:
                return part.lend(corner, size)
        return None

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if self.axis != 0:
            return super().take(rows, start, out)
        cuts = np.searchsorted(rows, self.edges)
        for k in np.flatnonzero(np.diff(cuts)).tolist():
            place = slice(cuts[k], cuts[k + 1])
            self.parts[k].take(rows[place] - self.edges[k], start, out[place])

    def prefetch(self, start: Index, size: Index) -> None:
        for part, corner, lengths, _ in self._pieces(start, size):
            part.prefetch(corner, lengths)


def reshaped(source: Source, shape: Index) -> Source:
    """The elements of a source, in C order, under another shape."""
    if isinstance(source, MemorySource) and source.array.flags.c_contiguous:
        return MemorySource(source.array.reshape(shape), source.name)
    if isinstance(source, RawSource):
        at = source.placement
        if at == Placement.dense(at.offset, at.shape, at.dtype):
            return _ReshapedFile(source, Placement.dense(at.offset, shape, at.dtype))
    return _Reshaped([source], shape, source.dtype)


def sliced(source: Source, first: int, count: int) -> Source:
    """A range along the first axis of a source."""
    if isinstance(source, MemorySource):
        return MemorySource(source.array[first : first + count], source.name)
    if isinstance(source, RawSource) and (at := source.placement).chunks is None:
        offset, shape = at.offset + first * at.strides[0], (count, *at.shape[1:])
        return _ReshapedFile(source, Placement(offset, shape, at.dtype, at.strides))
    return _Sliced(source, first, count)


class _Sliced(_View):
    def __init__(self, source: Source, first: int, count: int) -> None:
        super().__init__([source], (count, *source.shape[1:]), source.dtype)
        self.first = first

    def read(self, start: Index, out: np.ndarray) -> None:
        self.parts[0].read((self.first + start[0], *start[1:]), out)

    def identity(self) -> Hashable:
        return super().identity(), self.first


class _ReshapedFile(RawSource):
    def __init__(self, owner: RawSource, placement: Placement) -> None:
        super().__init__(owner.file, placement, owner.name)
        self.owner = owner  # a scratch file goes with its array


class _Reshaped(_View):
    def read(self, start: Index, out: np.ndarray) -> None:
        outer = max((axis for axis, n in enumerate(out.shape) if n != self.shape[axis]), default=0)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(out.ndim)]
        for index in itertools.product(*map(range, out.shape[:outer])):
            run = out[index] if index else out
            flat = run.reshape(-1) if run.flags.c_contiguous else np.empty(run.size, run.dtype)
            self._read_run(dot(start, strides) + dot(index, strides), flat)
            if not run.flags.c_contiguous:
                narrow(flat.reshape(run.shape), run, self.name)

    def _read_run(self, first: int, flat: np.ndarray) -> None:
        """Read consecutive elements as a few boxes, each as large as its start allows."""
        shape = self.parts[0].shape
        while flat.size:
            corner = [int(i) for i in np.unravel_index(first, shape)]
            for axis in range(len(shape)):
                step = math.prod(shape[axis + 1 :])
                if first % step == 0 and flat.size >= step:
                    break
            count = min(flat.size // step, shape[axis] - corner[axis])
            self.parts[0].read(corner, flat[: count * step].reshape(*[1] * axis, count, *shape[axis + 1 :]))
            first, flat = first + count * step, flat[count * step :]
