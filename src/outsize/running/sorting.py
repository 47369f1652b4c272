"""A stable external merge sort along the last axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from outsize.running.arrays import read
from outsize.storage import Sink, Source
from outsize.tiling.stored import MERGE_WAYS

Columns = list[np.ndarray]


def _codes(keys: Sequence[np.ndarray]) -> Columns:
    """Unsigned integers in the order that `lax.sort` gives to keys: the zeros equal, and NaNs last."""
    codes = []
    for key in keys:
        if key.dtype.kind == "c":
            codes += _codes([key.real, key.imag])
        elif jnp.issubdtype(key.dtype, jnp.floating):
            key = key.astype(np.float64 if key.dtype.itemsize == 8 else np.float32)
            key += 0  # the negative zero becomes positive
            key[np.isnan(key)] = np.nan
            bits = key.view(f"i{key.itemsize}")
            bits ^= (bits >> (8 * key.itemsize - 1)) | np.iinfo(bits.dtype).min
            codes.append(bits.view(f"u{key.itemsize}"))
        elif jnp.issubdtype(key.dtype, jnp.signedinteger):
            size = max(key.dtype.itemsize, 4)
            codes.append((key.astype(f"i{size}") ^ np.iinfo(f"i{size}").min).view(f"u{size}"))
        else:
            codes.append(key.astype(f"u{max(key.dtype.itemsize, 4)}", copy=False))
    return codes


def stable_order(codes: Columns) -> np.ndarray:
    """The stable argsort of unsigned integers, the first column the most significant."""
    if len(codes) > 1 or codes[0].itemsize > 4:
        return np.lexsort(codes[::-1])
    packed = codes[0].astype(np.uint64)  # with its position in the low half, a fast unstable sort will do
    packed <<= np.uint64(32)
    packed |= np.arange(len(packed), dtype=np.uint32)
    packed.sort()
    packed &= np.uint64(0xFFFFFFFF)
    return packed.view(np.int64)


class _Lane:
    """One row of each of several arrays."""

    def __init__(self, arrays: Sequence[Any], index: tuple[int, ...], dtypes: Sequence[np.dtype]) -> None:
        self.arrays, self.index, self.dtypes = arrays, index, dtypes

    def read(self, first: int, count: int) -> Columns:
        shape = *[1] * len(self.index), count
        return [
            read(a, (*self.index, first), shape, dtype).ravel() for a, dtype in zip(self.arrays, self.dtypes)
        ]

    def write(self, first: int, columns: Columns) -> None:
        for array, column in zip(self.arrays, columns):
            array.write((*self.index, first), column.reshape(*[1] * len(self.index), -1))


def sort_rows(
    sources: Sequence[Source], sinks: Sequence[Sink], keys: int, batch: int, scratch: Callable[..., Any]
) -> None:
    """Sort runs of ``batch`` records, then merge them, `MERGE_WAYS` at a time."""
    *rows, length = sources[0].shape
    dtypes = [sink.dtype for sink in sinks]
    for index in np.ndindex(*rows):
        lane, run, width = _Lane(sources, index, dtypes), 0, batch
        while run < length:
            is_last = width >= length
            arrays = sinks if is_last else [scratch([length], dtype) for dtype in dtypes]
            target = _Lane(arrays, index if is_last else (), dtypes)
            for first in range(0, length, width):
                end = min(first + width, length)
                if run:
                    _merge(lane, target, range(first, end, run), keys, batch)
                else:
                    target.write(first, _sorted(lane.read(first, end - first), keys))
            lane, run, width = target, width, width * MERGE_WAYS


def _sorted(columns: Columns, keys: int) -> Columns:
    only = columns[0]
    if len(columns) == 1 and only.dtype.kind in "iuf" and only.itemsize >= 4:
        # With no payload, stability shows only in the order of the two zeros and of different NaNs.
        ordered = np.sort(only)
        has_twins = np.isnan(ordered[-1]) or np.signbit(only[only == 0]).any()
        if not has_twins:
            return [ordered]
    order = stable_order(_codes(columns[:keys]))
    return [column[order] for column in columns]


class _Run:
    """What is left of a sorted run. Its head is in memory, so that each record is read once."""

    def __init__(self, lane: _Lane, first: int, end: int, keys: int) -> None:
        self.lane, self.unread, self.keys = lane, range(first, end), keys
        self.head: Columns = [np.empty(0, dtype) for dtype in lane.dtypes]

    def __len__(self) -> int:
        return len(self.head[0])

    def refill(self, share: int) -> None:
        if self.unread and 2 * len(self) <= share:
            count = min(share - len(self), len(self.unread))
            self.head = [
                np.concatenate(pair) for pair in zip(self.head, self.lane.read(self.unread[0], count))
            ]
            self.unread = self.unread[count:]
            self._note_ends()

    def _note_ends(self) -> None:
        ends = _codes([column[[0, -1]] for column in self.head[: self.keys]])
        self.lowest, self.highest = ([int(code[i]) for code in ends] for i in (0, 1))

    def count_up_to(self, limit: list[int], takes_ties: bool) -> int:
        if self.lowest > limit:
            return 0
        low, high = 0, len(self)
        for code, bound in zip(_codes(self.head[: self.keys]), limit):
            part, bound = code[low:high], code.dtype.type(bound)
            low, high = (
                low + int(part.searchsorted(bound, "left")),
                low + int(part.searchsorted(bound, "right")),
            )
        return high if takes_ties else low

    def take(self, count: int) -> Columns:
        taken, self.head = [column[:count] for column in self.head], [column[count:] for column in self.head]
        if len(self):
            self._note_ends()
        return taken


def _merge(lane: _Lane, target: _Lane, starts: range, keys: int, batch: int) -> None:
    runs = [_Run(lane, first, min(first + starts.step, starts.stop), keys) for first in starts]
    written = starts.start
    while runs := [run for run in runs if len(run) or run.unread]:
        for run in runs:
            run.refill(max(batch // len(runs), 1))
        counts = _safe_counts(runs)
        parts = [run.take(count) for run, count in zip(runs, counts) if count]
        columns = parts[0] if len(parts) == 1 else _sorted([np.concatenate(c) for c in zip(*parts)], keys)
        target.write(written, columns)
        written += sum(counts)
        del parts, columns


def _safe_counts(runs: list[_Run]) -> list[int]:
    """How many records of each head come before everything that has not been read."""
    limits = [(run.highest, i) for i, run in enumerate(runs) if run.unread]
    if not limits:
        return [len(run) for run in runs]
    limit, limiting = min(limits)
    return [run.count_up_to(limit, i <= limiting) for i, run in enumerate(runs)]  # ties go to the earlier run
