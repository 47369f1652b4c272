"""What is done to an array between two turns of a host loop, or after a call that it was donated to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outsize.external.lanes import read_rows, write_rows
from outsize.external.shuffles import UFUNCS
from outsize.ir.graph import Value
from outsize.runtime import arrays
from outsize.runtime.arrays import Stored, as_source
from outsize.storage import MemorySource, Scratch, ScratchArray, Source, views
from outsize.storage.blocks import host_dtype, read_block
from outsize.storage.boxes import fit, size_of, tiles
from outsize.storage.raw import RawSink
from outsize.storage.updating import read_windows, update_windows

_BYTES_PER_RUN = 80  # of the offsets and lists that say where runs go


class Patch(NamedTuple):
    """What `planner.patching` made of an update: the parts that it puts into an array, and where."""

    primitive: str
    parts: Stored
    corners: Stored

    def apply(self, array: RawSink, nbytes: int) -> None:
        """Change an array, holding about ``nbytes`` at a time."""
        if not self.primitive.startswith("scatter"):
            return arrays.copy(self.parts, array, nbytes, self._corner())
        for first, corners in self._batches(nbytes):
            parts = read_rows(as_source(self.parts), (), first, len(corners), array.dtype)
            update_windows(array, corners, parts, UFUNCS.get(self.primitive))

    def inverse(self, array: ScratchArray, scratch: Scratch, nbytes: int) -> "Patch":
        """Return the patch that puts back what an array now holds in these places."""
        saved = scratch.create(self.parts.shape, array.dtype)
        if not self.primitive.startswith("scatter"):
            corner = self._corner()
            for start, place in tiles(saved.shape, fit(saved.shape, max(nbytes // array.dtype.itemsize, 1))):
                saved.write(start, read_block(array, np.add(corner, start).tolist(), size_of(place)))
            return self._replace(parts=saved)
        for first, corners in self._batches(nbytes):
            write_rows(saved, (), first, read_windows(array, corners, saved.shape[1:]))
        return Patch("scatter", saved, self.corners)

    def _corner(self) -> list[int]:
        return read_block(as_source(self.corners), [0], self.corners.shape).tolist()

    def _batches(self, nbytes: int) -> Iterator[tuple[int, np.ndarray]]:
        total, *sizes = self.parts.shape
        each = 3 * as_source(self.parts).nbytes // total + _BYTES_PER_RUN * math.prod(sizes[:-1])
        count = max(nbytes // each, 1)
        for first in range(0, total, count):
            yield first, read_rows(as_source(self.corners), (), first, count)


def with_rows_kept(source: Source, value: Value, count: int) -> Source:
    """Return a source with the same contents, whose first ``count`` rows are in memory."""
    head, rest = (
        MemorySource(read_rows(source, (), 0, count, value.dtype), source.name),
        source.shape[0] - count,
    )
    parts = [head, views.sliced(source, count, rest)]
    return views.Concatenation(parts, 0, host_dtype(value.dtype)) if rest else head
