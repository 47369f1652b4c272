"""The chunks of a dataset behind a URL.

The library reads under one lock, so its own requests would go one at a time. Each thread therefore fetches
a cell's chunks first, and the library finds them waiting.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from outsize.storage.boxes import Shape
from outsize.storage.remote.filesystems import RemoteStream
from outsize.storage.remote.requests import overlapped

_indexing = threading.Lock()


class ChunkIndex:
    """Where each chunk lies. It is listed once, since the library searches all of them to find one."""

    def __init__(self, shape: Shape, chunks: Shape) -> None:
        self.chunks, self.counts = chunks, [-(-n // chunk) for n, chunk in zip(shape, chunks)]
        self._table: np.ndarray | None = None  # the offset and the length of each

    def _ranges(self, dataset: Any, start: Shape, size: Shape) -> list[list[int]]:
        with _indexing:
            if self._table is None:
                table = np.zeros((*self.counts, 2), np.int64)

                def note(chunk: Any) -> None:
                    index = tuple(at // n for at, n in zip(chunk.chunk_offset, self.chunks))
                    table[index] = chunk.byte_offset, chunk.size

                dataset.id.chunk_iter(note)
                self._table = table
        place = [slice(at // chunk, -(-(at + n) // chunk)) for at, n, chunk in zip(start, size, self.chunks)]
        return sorted(pair for pair in self._table[tuple(place)].reshape(-1, 2).tolist() if pair[1])

    @contextlib.contextmanager
    def fetched(self, stream: RemoteStream, dataset: Any, start: Shape, size: Shape) -> Iterator[None]:
        """Have the chunks of a box at hand for a block. Neighbours in the file share a request."""
        ranges = self._ranges(dataset, start, size)
        runs: list[list[list[int]]] = []
        for offset, length in ranges:
            if not runs or offset - sum(runs[-1][-1]) > length:
                runs.append([])
            runs[-1].append([offset, length])

        def fetch(run: list[list[int]]) -> None:
            first = run[0][0]
            data = memoryview(stream.file.fetch(first, sum(run[-1]) - first))
            stream.fetched.update((offset, data[offset - first :][:length]) for offset, length in run)

        try:
            overlapped(fetch, runs)
            yield
        finally:
            for offset, _ in ranges:
                stream.fetched.pop(offset, None)
