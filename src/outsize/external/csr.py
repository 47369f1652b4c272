"""The row of each entry of a matrix in compressed sparse rows, as a view of the rows' offsets."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.errors import OutsizeError
from outsize.external.base import View
from outsize.ir.graph import DType
from outsize.storage import Layout, Source
from outsize.storage.base import Index
from outsize.storage.blocks import read_block

_OFFSETS_AT_ONCE = 4096


@dataclass(frozen=True)
class EntryRows(View):
    """The offsets ``[0, 2, 2, 3]`` give four entries the rows ``[0, 0, 2, 3]``. The last is in no row."""

    name = "entry_rows"
    entries: int

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        is_long = operands[0].shape[0] > np.iinfo(np.int32).max
        return [ShapedArray((self.entries,), np.int64 if is_long else np.int32)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return _ExpandedOffsets(sources[0], self.entries, dtype)


class _ExpandedOffsets(Source):
    def __init__(self, offsets: Source, entries: int, dtype: np.dtype) -> None:
        self.offsets, self.shape, self.dtype, self.name = offsets, (entries,), dtype, offsets.name
        self.layout = Layout((0,), None, offsets.layout.workspace)

    def _row_of(self, entry: int) -> int:
        """Count the rows that have ended by an entry. Their ends are the offsets after the first."""
        ends = range(1, self.offsets.shape[0])
        return bisect.bisect_right(ends, entry, key=lambda i: read_block(self.offsets, [i], [1])[0])

    def read(self, start: Index, out: np.ndarray) -> None:
        first, last = int(start[0]), int(start[0]) + len(out) - 1
        top, bottom = self._row_of(first), self._row_of(last)
        out[:] = 0
        out[:1] = top
        for row in range(top, bottom, _OFFSETS_AT_ONCE):
            ends = read_block(self.offsets, [row], [min(_OFFSETS_AT_ONCE, bottom - row) + 1]).astype(np.int64)
            if (np.diff(ends) < 0).any() or ends[1] <= first or ends[-1] > last:
                raise OutsizeError(
                    f"The row offsets (indptr) of a sparse matrix decrease somewhere after row {row:,}. "
                    "Check that its parts are given in the order data, indices, indptr."
                )
            np.add.at(out, ends[1:] - first, out.dtype.type(1))
        np.cumsum(out, out=out)

    def check(self) -> None:
        self.offsets.check()

    def identity(self) -> Hashable:
        return type(self).__name__, self.shape, self.offsets.identity()
