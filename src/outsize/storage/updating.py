"""Reading and changing many small windows of one of our own arrays where they lie."""

import itertools
import math
import os
from collections.abc import Callable, Iterator

import numpy as np

from outsize.storage.boxes import as_bytes
from outsize.storage.files import read_into, write_from, writing
from outsize.storage.raw import Placement, RawSink
from outsize.system.files import open_descriptor


def _runs(at: Placement, corners: np.ndarray, parts: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the stretches of contiguous ``parts`` that are contiguous in the file too, with their offsets."""
    sizes = parts.shape[1:]
    outer = max((axis for axis, n in enumerate(sizes) if n < at.shape[axis]), default=0)
    within = np.array(at.offset, np.int64)
    for count, stride in zip(sizes[:outer], at.strides):
        within = np.add.outer(within, np.arange(count) * stride)
    offsets = np.add.outer(corners.astype(np.int64) @ np.array(at.strides), within).ravel()
    runs = parts.reshape(len(offsets), math.prod(sizes[outer:]))
    firsts = np.flatnonzero(np.diff(offsets, prepend=-np.inf) != runs.shape[1] * at.dtype.itemsize).tolist()
    for first, end in itertools.pairwise([*firsts, len(runs)]):
        yield runs[first:end], int(offsets[first])


def read_windows(array: RawSink, corners: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Return the window at each corner of a file in C order. A negative corner counts as 0."""
    parts = np.empty((len(corners), *sizes), array.dtype)
    with array.file.opened() as descriptor:
        for run, offset in _runs(array.placement, corners.clip(0), parts):
            read_into(descriptor, as_bytes(run), offset)
    return parts


def update_windows(
    array: RawSink, corners: np.ndarray, parts: np.ndarray, combine: Callable[..., np.ndarray] | None
) -> None:
    """Put each of ``parts`` at its corner, in order, in a file in C order that nobody else is using.

    With ``combine``, a window becomes ``combine(old, part)``. One with a negative corner is dropped.
    """
    is_kept = (corners >= 0).all(1)
    with writing(array.file.path, array.file.size), np.errstate(all="ignore"):
        descriptor = open_descriptor(array.file.path, writable=True)
        try:
            for new, offset in _runs(array.placement, corners[is_kept], np.ascontiguousarray(parts[is_kept])):
                if combine:
                    old = np.empty_like(new)
                    read_into(descriptor, as_bytes(old), offset)
                    new = combine(old, new, out=old)
                write_from(descriptor, as_bytes(new), offset)
        finally:
            os.close(descriptor)
