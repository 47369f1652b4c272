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


def _merge(lane: _Lane, target: _Lane, runs: range, keys: int, batch: int) -> None:
    cursors = {first: first for first in runs}
    written = runs.start
    while cursors:
        ends = {first: min(first + runs.step, runs.stop) for first in cursors}
        heads = {
            first: lane.read(at, min(batch // len(cursors), ends[first] - at))
            for first, at in cursors.items()
        }
        counts = _safe_counts(
            list(heads.values()), [cursors[f] + len(heads[f][0]) < ends[f] for f in heads], keys
        )
        parts = [[column[:count] for column in head] for head, count in zip(heads.values(), counts)]
        columns = [np.concatenate(column) for column in zip(*parts)]
        del heads, parts
        target.write(written, _sorted(columns, keys))
        written += sum(counts)
        cursors = {f: at + count for (f, at), count in zip(cursors.items(), counts) if at + count < ends[f]}


def _safe_counts(heads: list[Columns], have_more: list[bool], keys: int) -> list[int]:
    """How many records of each head come before everything that has not been read."""
    lasts = [[int(code[0]) for code in _codes([column[-1:] for column in head[:keys]])] for head in heads]
    limits = [(last, i) for i, last in enumerate(lasts) if have_more[i]]
    if not limits:
        return [len(head[0]) for head in heads]
    limit, limiting = min(limits)
    counts = []
    for i, head in enumerate(heads):
        low, high = 0, len(head[0])
        for code, bound in zip(_codes(head[:keys]), limit):
            low, high = (
                low + int(np.searchsorted(code[low:high], code.dtype.type(bound), side))
                for side in ("left", "right")
            )
        counts.append(high if i <= limiting else low)  # ties go to the earlier run
    return counts
