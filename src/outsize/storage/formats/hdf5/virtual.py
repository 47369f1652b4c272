"""Virtual datasets, read from their sources one at a time.

The library keeps every source file open, at half a MiB each, and gives the fill value for one that it cannot
open. So mappings between regular selections of one shape, which are nearly all, are followed here.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Index, Source
from outsize.storage.boxes import Shape, Slices
from outsize.storage.chunked import CELL, ChunkedSource, Decoder, plan_cells
from outsize.storage.files import File
from outsize.storage.formats.hdf5.backing import is_pattern
from outsize.storage.formats.hdf5.library import load_h5py

_MOST_SPREAD = 4  # so many sources may be interleaved, and still have each chunk decoded once


@dataclass(frozen=True)
class _Axis:
    """The indices that a selection takes along one axis: ``length`` of them, in blocks ``stride`` apart."""

    start: int
    stride: int
    block: int
    length: int

    @property
    def spread(self) -> float:
        return self.stride / self.block if self.length > self.block else 1

    def count_before(self, index: int) -> int:
        blocks, rest = divmod(max(index - self.start, 0), self.stride)
        return min(blocks * self.block + min(rest, self.block), self.length)

    def index(self, position: Any) -> Any:
        return self.start + position // self.block * self.stride + position % self.block

    def indices(self, positions: range) -> range | np.ndarray:
        first, last = self.index(positions[0]), self.index(positions[-1])
        if last - first + 1 == len(positions):
            return range(first, last + 1)
        return self.index(np.arange(positions.start, positions.stop))


@dataclass(frozen=True)
class _Mapping:
    """A selection of ``source``, and where it shows. Their axes correspond, but for those of length 1."""

    source: Source
    taken: tuple[_Axis, ...]
    placed: tuple[_Axis, ...]

    def in_source_order(self, values: list[Any], default: Any) -> list[Any]:
        """Carry a value for each axis of the virtual dataset over to the axes of the source."""
        long = (value for value, axis in zip(values, self.placed) if axis.length > 1)
        return [next(long) if axis.length > 1 else default for axis in self.taken]

    def shown(self, block: Shape) -> tuple[list[int], list[int]]:
        """Return the grid on which blocks of the source show: the size of its cells, and a corner."""
        long = ((n, axis) for n, axis in zip(block, self.taken) if axis.length > 1)
        sizes, corner = [], []
        for placed in self.placed:
            n, taken = next(long) if placed.length > 1 else (1, placed)
            spread = min(placed.spread / taken.spread, _MOST_SPREAD)
            sizes.append(max(int(min(n, taken.length * taken.spread) * spread), 1))
            corner.append(placed.start - int(taken.start % n * spread))
        return sizes, corner

    def copy(self, start: Shape, out: np.ndarray) -> None:
        """Write the source's values into their places in the box ``out``."""
        positions = [
            range(axis.count_before(first), axis.count_before(first + n))
            for axis, first, n in zip(self.placed, start, out.shape)
        ]
        if not all(positions):
            return
        wanted = self.in_source_order(positions, range(1))
        values = _gather(self.source, [axis.indices(run) for axis, run in zip(self.taken, wanted)])
        places = [axis.indices(run) for axis, run in zip(self.placed, positions)]
        out[_outer(places, start)] = values.reshape([len(run) for run in positions])


def _outer(indices: list[Any], origin: Any) -> Any:
    """Return the index that takes every combination of ``indices``, counted from ``origin``."""
    if all(isinstance(axis, range) for axis in indices):
        return boxes.slices([axis[0] - at for axis, at in zip(indices, origin)], list(map(len, indices)))
    return np.ix_(*(np.asarray(axis) - at for axis, at in zip(indices, origin)))


def _gather(source: Source, indices: list[Any]) -> np.ndarray:
    values = np.empty([len(axis) for axis in indices], source.dtype)
    if all(isinstance(axis, range) for axis in indices):
        source.read([axis[0] for axis in indices], values)
        return values
    # A strided selection may span far more than it holds, so it is read a cell of the source at a time.
    runs = []
    for axis, step in zip(indices, _cell(source)):
        edges = [0, *(np.flatnonzero(np.diff(np.asarray(axis) // step)) + 1), len(axis)]
        runs.append([slice(*pair) for pair in itertools.pairwise(edges)])
    for place in itertools.product(*runs):
        wanted = [axis[run] for axis, run in zip(indices, place)]
        corner = [int(axis[0]) for axis in wanted]
        cell = np.empty([axis[-1] - axis[0] + 1 for axis in wanted], source.dtype)
        source.read(corner, cell)
        values[place] = cell[_outer(wanted, corner)]
    return values


def _cell(source: Source) -> Shape:
    if isinstance(source, ChunkedSource):
        return source.cell
    return boxes.fit(source.shape, CELL // source.dtype.itemsize)


def _axes(space: Any, shape: Shape) -> tuple[_Axis, ...] | None:
    """Return a selection's axes, or None if it is irregular or has no end."""
    h5s = load_h5py().h5s
    if space.get_select_type() == h5s.SEL_ALL:
        return tuple(_Axis(0, 1, 1, n) for n in shape)
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    start, stride, count, block = space.get_regular_hyperslab()
    if h5s.UNLIMITED in (*count, *block):
        return None
    return tuple(
        _Axis(first, max(step, width), width, n * width)
        for first, step, n, width in zip(start, stride, count, block)
    )


def follow(
    file: File, dataset: Any, dtype: np.dtype, name: str, open_part: Callable[[str, str], Source]
) -> Source | None:
    """Return a virtual dataset as a source, or None if it has a mapping that only the library can follow.

    ``open_part`` opens a source dataset from the names of its file and of itself.
    """
    mappings = []
    for entry in dataset.virtual_sources():
        placed = _axes(entry.vspace, dataset.shape)
        if placed is None or is_pattern(entry.file_name) or is_pattern(entry.dset_name):
            return None
        source = open_part(entry.file_name, entry.dset_name)
        taken = _axes(entry.src_space, source.shape)
        if taken is None:
            return None
        is_inside = len(taken) == len(source.shape) and all(
            axis.length == 0 or axis.index(axis.length - 1) < n for axis, n in zip(taken, source.shape)
        )
        lengths = [[axis.length for axis in axes if axis.length != 1] for axes in (taken, placed)]
        if not is_inside or np.prod(lengths[0]) != np.prod(lengths[1]):
            raise StorageError(
                f"{name} takes values from {source.name}, whose shape {source.shape} does not hold them. "
                "Restore that file."
            )
        # Between other types the library clips, where NumPy would wrap.
        is_convertible = np.can_cast(source.dtype, dtype) or source.dtype.kind == dtype.kind == "f"
        if lengths[0] != lengths[1] or not is_convertible:
            return None
        if 0 not in lengths[0]:
            mappings.append(_Mapping(source, taken, placed))
    return _Virtual(file, dataset, dtype, name, mappings)


class _Virtual(ChunkedSource):
    def __init__(
        self, file: File, dataset: Any, dtype: np.dtype, name: str, mappings: list[_Mapping]
    ) -> None:
        chunks = [m.shown(m.source.layout.chunks)[0] for m in mappings if m.source.layout.chunks]
        super().__init__(dataset.shape, dtype, max(chunks, key=math.prod, default=None), name)
        self.file, self.path, self.inner_path = file, file.path, dataset.name
        self.mappings, self.fill = mappings, dataset.fillvalue
        self.parts = list({id(mapping.source): mapping.source for mapping in mappings}.values())
        # The box around each mapping, so that a read need not ask thousands of them.
        shape = len(mappings), len(self.shape)
        self.firsts = np.reshape([[a.start for a in m.placed] for m in mappings], shape)
        self.lasts = np.reshape([[a.index(a.length - 1) for a in m.placed] for m in mappings], shape)
        cells = [self.cell, *(self._grid(mapping)[0] for mapping in mappings)]
        largest = max(cells, key=math.prod)
        held = max((self._workspace(mapping, largest) for mapping in mappings), default=0)
        self.layout = dataclasses.replace(self.layout, workspace=held + boxes.count_bytes(largest, dtype))

    def _grid(self, mapping: _Mapping) -> tuple[Shape, Index]:
        """Return the size and a corner of cells that each hold whole chunks of a mapping's source."""
        if not mapping.source.layout.chunks:
            return plan_cells(self.shape, self.dtype, None)[0], [0] * len(self.shape)
        chunk, corner = mapping.shown(mapping.source.layout.chunks)
        return plan_cells(self.shape, self.dtype, chunk)[0], corner

    def _meeting(self, start: Index, size: Index) -> np.ndarray:
        return np.flatnonzero(np.all((self.firsts < np.add(start, size)) & (self.lasts >= start), axis=1))

    def _regions(self, start: Index, size: Index, axis: int = 0) -> Iterator[tuple[Index, Index]]:
        """Cut a box where chunked mappings begin and end, along this axis and the later ones."""
        if axis == len(size):
            yield start, size
            return
        chunked = [k for k in self._meeting(start, size) if self.mappings[k].source.layout.chunks]
        ends = start[axis], start[axis] + size[axis]
        edges = np.clip([*ends, *self.firsts[chunked, axis], *(self.lasts[chunked, axis] + 1)], *ends)
        for low, high in itertools.pairwise(np.unique(edges).tolist()):
            first, lengths = list(start), list(size)
            first[axis], lengths[axis] = low, high - low
            yield from self._regions(first, lengths, axis + 1)

    def _cells(self, start: Index, size: Index) -> Iterator[tuple[Shape, Slices]]:
        for first, lengths in self._regions(start, size):
            grids = [self._grid(self.mappings[k]) for k in self._meeting(first, lengths)]
            cell, origin = max(grids, key=lambda grid: math.prod(grid[0]), default=(self.cell, first))
            for at, place in boxes.cut(np.subtract(first, origin).tolist(), lengths, cell):
                corner = tuple(int(a + b) for a, b in zip(at, origin))
                yield corner, boxes.slices(np.subtract(corner, start).tolist(), boxes.size_of(place))

    def _count(self, start: Shape, size: Shape) -> None:
        """Its sources count their own reads."""

    def _workspace(self, mapping: _Mapping, cell: Shape) -> int:
        source, axes = mapping.source, (*mapping.taken, *mapping.placed)
        held = source.layout.workspace + boxes.count_bytes(cell, source.dtype)
        if any(axis.stride != axis.block and axis.length > axis.block for axis in axes):
            held += 2 * boxes.count_bytes(_cell(source), source.dtype) + 4 * 8 * sum(cell)  # indices
        return held

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        self.file.check()
        yield self._decode

    def _decode(self, start: Shape, size: Shape) -> np.ndarray:
        values = np.full(size, self.fill, self.dtype)
        for k in self._meeting(start, size):  # in order, since a later mapping hides an earlier one
            self.mappings[k].copy(start, values)
        return values

    def check(self) -> None:
        self.file.check()
        for part in self.parts:
            part.check()

    def identity(self) -> Hashable:
        return str(self.path), self.inner_path, self.file.stamp, *(part.identity() for part in self.parts)
