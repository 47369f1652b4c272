"""Four-bit elements, stored two to a byte of a uint8 array."""

from collections.abc import Hashable

import numpy as np

from outsize.storage import boxes
from outsize.storage.base import Index, Layout, Source


class NibbleSource(Source):
    """The elements that ``pairs`` holds along its last axis, the first of each pair in the low four bits.

    ``padding`` is 1 if the last byte of each row holds a single element, and otherwise 0.
    """

    def __init__(self, pairs: Source, dtype: np.dtype, padding: int) -> None:
        self.pairs, self.dtype, self.padding = pairs, dtype, padding
        self.name, self.path, self.metadata = pairs.name, pairs.path, pairs.metadata
        self.shape = (*pairs.shape[:-1], 2 * pairs.shape[-1] - padding) if pairs.shape else ()
        chunks = pairs.layout.chunks
        chunks = (*chunks[:-1], 2 * chunks[-1]) if chunks else None
        # One cell is unpacked at a time. It covers whole chunks, so that none is decoded twice in a read.
        unit = chunks or (1,) * len(self.shape)
        counts = [-(-length // step) for length, step in zip(self.shape, unit)]
        counts = list(boxes.fit(counts, boxes.WINDOW // boxes.count_bytes(unit, dtype)))
        self.cell = tuple(count * step for count, step in zip(counts, unit))
        workspace = pairs.layout.workspace + 2 * boxes.count_bytes(self.cell, dtype)
        self.layout = Layout(pairs.layout.order, chunks, workspace, is_remote=pairs.layout.is_remote)

    def read(self, start: Index, out: np.ndarray) -> None:
        if not self.shape:
            pair = np.empty((), np.uint8)
            self.pairs.read((), pair)
            return boxes.narrow(np.asarray(pair & 15).view(self.dtype), out, self.name)
        for corner, place in boxes.cut(start, out.shape, self.cell):
            (*rows, length), skipped = out[place].shape, corner[-1] % 2
            pairs = np.empty((*rows, (skipped + length + 1) // 2), np.uint8)
            self.pairs.read((*corner[:-1], corner[-1] // 2), pairs)
            codes = np.empty((*rows, 2 * pairs.shape[-1]), np.uint8)
            np.bitwise_and(pairs, 15, out=codes[..., 0::2])
            np.right_shift(pairs, 4, out=codes[..., 1::2])
            boxes.narrow(codes[..., skipped : skipped + length].view(self.dtype), out[place], self.name)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        if self.layout.chunks is None:
            return super().take(rows, start, out)
        boxes.take_by_cells(self, rows, start, out, self.cell)

    def prefetch(self, start: Index, size: Index) -> None:
        if self.shape:
            first, end = start[-1] // 2, (start[-1] + size[-1] + 1) // 2
            self.pairs.prefetch((*start[:-1], first), (*size[:-1], end - first))

    def check(self) -> None:
        self.pairs.check()

    def identity(self) -> Hashable:
        return "nibbles", self.dtype.name, self.padding, self.pairs.identity()
