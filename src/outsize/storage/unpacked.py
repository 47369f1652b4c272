"""Arrays whose chunks are too large to decode at once, but can be decoded as a stream."""

import abc
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from outsize import meter
from outsize.storage.base import Index, Layout, Loan, Source
from outsize.storage.boxes import WORKSPACE, Shape
from outsize.storage.chunked import ChunkedSource
from outsize.storage.scratch import Scratch, ScratchArray


class StreamableSource(ChunkedSource):
    """It is read a chunk at a time if the budget allows, and otherwise from a plain copy in scratch space."""

    @abc.abstractmethod
    def pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        """Yield small boxes that cover all that is not zero, each with its start."""

    def within(self, budget: int) -> Source:
        return self if 2 * self.layout.workspace <= budget else self._unpacked

    @functools.cached_property
    def _unpacked(self) -> Source:
        return _Unpacked(self)


class _Unpacked(Source):
    def __init__(self, origin: StreamableSource) -> None:
        self.origin, self.shape, self.dtype, self.name = origin, origin.shape, origin.dtype, origin.name
        self.layout = Layout(origin.layout.order, None, min(WORKSPACE, WORKSPACE // 4 + 2 * self.nbytes))
        self._copy: ScratchArray | None = None
        self._copying = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copy": None, "_copying": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _copying=threading.Lock())

    def _plain(self, scratch: Scratch | None = None) -> ScratchArray:
        with self._copying:
            if self._copy is None:
                copy = (scratch or Scratch()).create(self.shape, self.dtype)
                for start, values in self.origin.pieces():
                    copy.write(start, values)
                self.check()
                meter.count(bytes_read=self.nbytes)
                self._copy = copy
            return self._copy

    def unpack(self, scratch: Scratch) -> None:
        self._plain(scratch)

    @property
    def packed_bytes(self) -> int:
        return 0 if self._copy else self.nbytes

    def read(self, start: Index, out: np.ndarray) -> None:
        self._plain().read(start, out)

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        self._plain().take(rows, start, out)

    def lend(self, start: Index, size: Index) -> Loan | None:
        return self._plain().lend(start, size)

    def check(self) -> None:
        self.origin.check()

    def identity(self) -> Hashable:
        return self.origin.identity()
