"""What the engine asks of a stored array. A box is its first index and its size along each axis."""

import abc
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from outsize.storage.scratch import Scratch

Index = Sequence[int]


@dataclass(frozen=True)
class Layout:
    """What it costs to read or write a box. Arrays of equal layout share a plan."""

    order: tuple[int, ...]  # the axes, from the slowest-varying to the fastest
    chunks: tuple[int, ...] | None = None  # the unit of decoding or encoding, if there is one
    workspace: int = 0  # the bytes that one read or write holds besides its box, at most
    mappable: bool = False  # whether `Source.lend` can spare the copy of a contiguous box
    is_remote: bool = False  # then each chunk is a request, which is slow to begin


@dataclass
class Loan:
    """A read-only, C-contiguous, 64-byte-aligned view of a box."""

    array: np.ndarray

    def release(self) -> None:
        """Take the view's pages out of resident memory."""


def rows_in_cache(out: np.ndarray) -> int:
    """Return how many rows to stage at a time on their way to ``out``."""
    return max(min(2**19, out.nbytes // 8) // max(out[:1].nbytes, 1), 1)


class Source(abc.ABC):
    """A stored array that never changes. Any thread may read it, and it can be pickled."""

    shape: tuple[int, ...]
    dtype: np.dtype  # after decoding, in native byte order
    layout: Layout
    name: str  # for messages: the file and the key
    path: Path | None = None  # the local file or folder, if there is just one
    metadata: Mapping[str, str] = {}  # the text that the file holds beside its arrays

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abc.abstractmethod
    def read(self, start: Index, out: np.ndarray) -> None:
        """Fill ``out`` with the box of its shape at ``start``, which lies inside the array.

        ``out`` may be a strided view, and may have the narrower dtype that JAX uses with x64 off;
        an integer that does not fit is then an error.
        """

    def lend(self, start: Index, size: Index) -> Loan | None:
        """The box without a copy and with its pages loaded, or None if that cannot be done."""
        return None

    def take(self, rows: np.ndarray, start: Index, out: np.ndarray) -> None:
        """Like `read`, for the sorted, distinct ``rows`` of axis 0; ``start`` covers the other axes."""
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1), len(rows)]
        for first, last in zip(breaks, breaks[1:]):  # noqa: RUF007
            if first < last:
                self.read((int(rows[first]), *start), out[first:last])

    def gather(self, rows: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
        """Do ``out[places] = array[rows]``, for sorted ``rows`` that may repeat, holding twice ``out``."""
        is_new = np.diff(rows, prepend=-1) > 0
        found = np.empty((np.count_nonzero(is_new), *out.shape[1:]), out.dtype)
        self.take(rows[is_new], [0] * (out.ndim - 1), found)
        numbers, count = is_new.cumsum() - 1, rows_in_cache(out)
        for first in range(0, len(rows), count):
            out[places[first : first + count]] = np.take(found, numbers[first : first + count], 0)

    def prefetch(self, start: Index, size: Index) -> None:  # noqa: B027
        """Hint that the box will be read soon. Holds none of this process's memory."""

    def unpack(self, scratch: "Scratch") -> None:  # noqa: B027
        """If the array can only be decoded from its start, copy it here. A first read does so too."""

    @property
    def packed_bytes(self) -> int:
        """What `unpack` has yet to copy."""
        return 0

    def within(self, budget: int) -> "Source":
        """The same array, read in smaller pieces if its own would not fit and the choice is ours."""
        return self

    def memmap(self) -> np.memmap | None:
        """A read-only map of the whole array, or None if it is not stored as it is in memory."""
        return None

    @abc.abstractmethod
    def check(self) -> None:
        """Raise a `StorageError` if the array was changed, truncated or deleted since it was opened."""

    @abc.abstractmethod
    def identity(self) -> Hashable:
        """Strings and integers that are equal, in any process, while the contents are the same."""


class Sink(abc.ABC):
    """An array being written. Threads, and processes that unpickled it, may write disjoint boxes.

    If the layout has chunks, concurrent writers must not share one.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Layout
    shared: bool = True  # whether other processes may write it

    def buffer(self, start: Index, size: Index) -> np.ndarray:
        """Return an array to fill and then `write` at ``start``, which costs no copy if it is in place."""
        return np.empty(size, self.dtype)

    @abc.abstractmethod
    def write(self, start: Index, block: np.ndarray) -> None:
        """Store ``block`` at ``start``, leaving none of it in this process's memory."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Make what has been written survive a crash."""
