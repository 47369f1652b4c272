"""Arrays that lie uncompressed in a file, which may be behind a URL."""

import contextlib
from collections.abc import Hashable

import numpy as np

from outsize.storage import boxes
from outsize.storage.base import Layout, Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import ChunkedSource, Decoder
from outsize.storage.files import File
from outsize.storage.raw import Placement, RawSource
from outsize.storage.remote.filesystems import RemoteFile

AnyFile = File | RemoteFile

_RANGES = 16 * 1024, 2**22  # the least and the most bytes of a request


def plain_source(file: AnyFile, placement: Placement, name: str) -> Source:
    return RawSource(file, placement, name) if isinstance(file, File) else RangedSource(file, placement, name)


class RangedSource(ChunkedSource):
    """Each cell is one range of the file, and one request."""

    def __init__(self, file: RemoteFile, placement: Placement, name: str, nbytes: int = 2**20) -> None:
        placement.require_inside(file.size, name)
        super().__init__(placement.shape, placement.dtype, None, name)
        self.file, self.placement = file, placement
        self.cell = tuple(max(1, min(n, nbytes // max(s, 1))) for n, s in zip(self.shape, placement.strides))
        workspace = 2 * self._span(self.cell)  # a reply arrives in pieces, which are then joined
        self.layout = Layout(placement.order, self.cell or None, workspace, is_remote=True)

    def _span(self, size: Shape) -> int:
        return boxes.dot([n - 1 for n in size], self.placement.strides) + self.dtype.itemsize

    def within(self, budget: int) -> Source:
        source = RangedSource(self.file, self.placement, self.name, int(np.clip(budget // 128, *_RANGES)))
        source.metadata = self.metadata
        return source

    def decoding(self) -> contextlib.AbstractContextManager[Decoder]:
        return contextlib.nullcontext(self._fetch)

    def _fetch(self, start: Shape, size: Shape) -> np.ndarray:
        at = self.placement
        data = self.file.fetch(at.offset + boxes.dot(start, at.strides), self._span(size))
        return np.ndarray(size, at.dtype, data, strides=at.strides)

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        at = self.placement
        return self.name, repr(self.file.stamp), at.offset, at.shape, at.strides, str(at.dtype)
