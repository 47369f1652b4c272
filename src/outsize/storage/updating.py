"""Changing many small windows of one of our own arrays where they lie."""

import itertools
import math
import os
from collections.abc import Callable

import numpy as np

from outsize.storage.boxes import as_bytes
from outsize.storage.files import read_into, write_from, writing
from outsize.storage.raw import RawSink


def update_windows(
    array: RawSink, corners: np.ndarray, parts: np.ndarray, combine: Callable[..., np.ndarray] | None
) -> None:
    """Put each of ``parts`` at its corner, in order, in a file in C order that nobody else is using.

    With ``combine``, a window becomes ``combine(old, part)``. One with a negative corner is dropped.
    """
    at, sizes = array.placement, parts.shape[1:]
    outer = max((axis for axis, n in enumerate(sizes) if n < at.shape[axis]), default=0)
    within = np.array(at.offset, np.int64)
    for count, stride in zip(sizes[:outer], at.strides):
        within = np.add.outer(within, np.arange(count) * stride)
    is_kept = (corners >= 0).all(1)
    offsets = np.add.outer(corners[is_kept].astype(np.int64) @ np.array(at.strides), within).ravel()
    runs = np.ascontiguousarray(parts[is_kept]).reshape(len(offsets), math.prod(sizes[outer:]))
    # Runs that follow each other in the file go together.
    firsts = np.flatnonzero(np.diff(offsets, prepend=-np.inf) != runs.shape[1] * at.dtype.itemsize).tolist()
    with writing(array.file.path, array.file.size), np.errstate(all="ignore"):
        descriptor = os.open(array.file.path, os.O_RDWR)
        try:
            for first, end in itertools.pairwise([*firsts, len(runs)]):
                new, offset = runs[first:end], int(offsets[first])
                if combine:
                    old = np.empty_like(new)
                    read_into(descriptor, as_bytes(old), offset)
                    new = combine(old, new, out=old)
                write_from(descriptor, as_bytes(new), offset)
        finally:
            os.close(descriptor)
