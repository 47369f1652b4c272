"""Several arrays as one, joined along axis 0."""

import bisect
import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from outsize.errors import StorageError
from outsize.storage.base import Index, Layout, Loan, Source


class JoinedSource(Source):
    def __init__(self, parts: list[Source]) -> None:
        first = parts[0]
        for part in parts:
            if not part.shape or (part.shape[1:], part.dtype) != (first.shape[1:], first.dtype):
                raise StorageError(
                    f"Cannot join {first.name} ({first.dtype}, shape {first.shape}) and {part.name} "
                    f"({part.dtype}, shape {part.shape}). "
                    "They need an axis 0, and the same dtype and other axes."
                )
        self.parts, self.edges = parts, [0, *itertools.accumulate(part.shape[0] for part in parts)]
        self.shape, self.dtype = (self.edges[-1], *first.shape[1:]), first.dtype
        self.name = f"{first.name} and {len(parts) - 1} more"
        largest = max(parts, key=lambda part: part.shape[0]).layout
        workspace = max(part.layout.workspace for part in parts)
        self.layout = Layout(largest.order, largest.chunks, workspace, all(p.layout.mappable for p in parts))

    def _overlaps(self, first: int, count: int) -> Iterator[tuple[Source, int, slice]]:
        """Each part with some of these rows, where they start in it, and their place among the rows."""
        for k in range(
            bisect.bisect_right(self.edges, first) - 1, bisect.bisect_left(self.edges, first + count)
        ):
            low, high = max(first, self.edges[k]), min(first + count, self.edges[k + 1])
            if low < high:
                yield self.parts[k], low - self.edges[k], slice(low - first, high - first)

    def read(self, start: Index, out: np.ndarray) -> None:
        for part, row, place in self._overlaps(start[0], len(out)):
            part.read((row, *start[1:]), out[place])

    def lend(self, start: Index, size: Index) -> Loan | None:
        match list(self._overlaps(start[0], size[0])):
            case [(part, row, _)]:
                return part.lend((row, *start[1:]), size)
        return None

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        cuts = np.searchsorted(rows, self.edges)
        for k in np.flatnonzero(np.diff(cuts)):
            place = slice(cuts[k], cuts[k + 1])
            self.parts[k].take(rows[place] - self.edges[k], start, out[place])

    def prefetch(self, start: Index, size: Index) -> None:
        for part, row, place in self._overlaps(start[0], size[0]):
            part.prefetch((row, *start[1:]), (place.stop - place.start, *size[1:]))

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def identity(self) -> Hashable:
        return tuple(part.identity() for part in self.parts)
