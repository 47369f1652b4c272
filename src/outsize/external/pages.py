"""A cache of the pages of a stored table, from which a pass takes the rows that each tile asks for."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from outsize.storage import Layout, Source, aligned_empty, views
from outsize.storage.base import Index

_SHORTEST_PAGE, _LONGEST_LINE = 2048, 16 * 1024  # bytes
_FEWEST_PAGES, _BLOCK = 128, 2**14
_SHUFFLE, _SHUFFLE_EACH = 12, 6  # rows that a shuffle moves for a point, and for each of its corners

_may_give_up = contextvars.ContextVar("may_give_up", default=False)


class Scattered(Exception):
    """Indices that were expected to be local are all over their table."""


@contextlib.contextmanager
def giving_up() -> Iterator[None]:
    """Let lookups raise `Scattered`, for a caller that can start again. Otherwise they go on slowly."""
    token = _may_give_up.set(True)
    try:
        yield
    finally:
        _may_give_up.reset(token)


def page_rows(rows: int, row_bytes: int, line: int, memory: int) -> int:
    """Return the rows of a page, a power of two, where ``line`` rows run along the last indexed axis."""
    # Parts of short lines are not worth reading apart, since the gaps between them would be read too.
    wanted = max(_SHORTEST_PAGE, line * row_bytes * (line * row_bytes <= _LONGEST_LINE))
    least = rows * 48 / memory  # each page has an entry in the directory
    return 1 << math.ceil(math.log2(max(min(wanted, memory // _FEWEST_PAGES) / row_bytes, least, 1)))


class Table(Source):
    """Stands for a source whose first axes have ``lengths``. Kernels get a `PageCache` in place of a tile."""

    def __init__(self, base: Source, lengths: Sequence[int], shape: Index, dtype: np.dtype) -> None:
        self.base, self.lengths = base, tuple(lengths)
        self.shape, self.dtype, self.name = tuple(shape), dtype, base.name
        self.layout = Layout(tuple(range(len(shape))), None, base.layout.workspace)

    def read(self, start: Index, out: np.ndarray) -> None:
        raise TypeError("A table is read through its cache.")

    def check(self) -> None:
        self.base.check()

    def identity(self) -> Hashable:
        return self.base.identity(), self.lengths, self.shape


class PageCache:
    """The pages that were used last. It takes no memory before its first use, and any thread may use it."""

    def __init__(self, table: Table) -> None:
        self._table, self._lock = table, threading.Lock()
        self._rows, self._turn = math.prod(table.lengths), 0
        self._width = math.prod(table.base.shape) // self._rows

    def _allocate(self, memory: int) -> None:
        row_bytes = self._width * self._table.dtype.itemsize
        self._page = page_rows(self._rows, row_bytes, self._table.lengths[-1], memory)
        count = -(-self._rows // self._page)
        slots = min(max(memory * 3 // 4 // (self._page * row_bytes), 1), count)
        self._held = np.empty((slots, self._page * self._width), self._table.dtype)
        self._pages, self._used = np.full(slots, -1), np.zeros(slots, np.int64)  # of each slot
        # The directory: for each page that is held, what to add to a row's number to find it there.
        self._shifts = np.zeros(count, np.int64)

    def take(self, requests: Sequence[np.ndarray], memory: int) -> list[np.ndarray]:
        """Return the flat rows for each array of their numbers. Each page is read at most once for all."""
        requests = [numbers.reshape(-1) for numbers in requests]
        found = [aligned_empty([len(numbers), self._width], self._table.dtype) for numbers in requests]
        with self._lock:
            if not self._turn:
                self._allocate(memory)
            bits, slots = self._page.bit_length() - 1, len(self._pages)
            is_wanted = np.zeros(len(self._shifts), bool)
            for numbers, _ in _blocks(requests, found):
                is_wanted[numbers >> bits] = True
            wanted = np.flatnonzero(is_wanted)
            each = self._table.shape[-1] / self._width + _SHUFFLE + _SHUFFLE_EACH * len(requests)
            if len(wanted) > max(slots, each * max(map(len, requests)) / self._page) and _may_give_up.get():
                raise Scattered
            held = self._held.reshape(-1, self._width)
            for pages in np.split(wanted, range(slots, len(wanted), slots)):
                self._load(pages)
                for numbers, out in _blocks(requests, found):
                    own = numbers >> bits
                    if len(pages) == len(wanted):
                        held.take(numbers + self._shifts.take(own), 0, out, "clip")
                    else:
                        met = np.flatnonzero((own >= pages[0]) & (own <= pages[-1]))
                        out[met] = held.take(numbers[met] + self._shifts.take(own[met]), 0)
        return found

    def _load(self, pages: np.ndarray) -> None:
        """Hold these sorted pages, in place of those that were used longest ago."""
        self._turn += 1
        slots = self._shifts[pages] // self._page + pages
        is_held = self._pages.take(slots, mode="clip") == pages
        is_held &= slots < len(self._pages)
        self._used[slots[is_held]] = self._turn
        missing = pages[~is_held]
        free = np.sort(np.argsort(self._used, kind="stable")[: len(missing)])
        self._pages[free] = -1  # in case reading fails
        step = max(len(self._pages) // 16, 1)
        for first in range(0, len(missing), step):
            self._held[free[first : first + step]] = self._read(missing[first : first + step])
        self._pages[free], self._used[free] = missing, self._turn
        self._shifts[missing] = (free - missing) * self._page

    def _read(self, pages: np.ndarray) -> np.ndarray:
        size, length = self._rows * self._width, self._held.shape[1]
        flat, out = views.reshaped(self._table.base, [size]), np.empty((len(pages), length), self._held.dtype)
        full = size // length
        if count := int(np.searchsorted(pages, full)):
            views.reshaped(views.sliced(flat, 0, full * length), [full, length]).take(
                pages[:count], [0], out[:count]
            )
        if count < len(pages):
            flat.read([full * length], out[-1, : size % length])
        return out


def _blocks(requests: list[np.ndarray], found: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield parts that stay in the processor's cache, with numbers of NumPy's own index type."""
    for numbers, out in zip(requests, found):
        for first in range(0, len(numbers), _BLOCK):
            yield numbers[first : first + _BLOCK].astype(np.intp), out[first : first + _BLOCK]
