"""The values of a run: JAX arrays, or sources that are read box by box."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.typing import ArrayLike

from outsize.ir.graph import DType, Value
from outsize.ir.spaces import is_pinned
from outsize.runtime import devices
from outsize.storage import MemorySink, MemorySource, Scratch, ScratchArray, Sink, Source
from outsize.storage.blocks import host_dtype, read_block
from outsize.storage.boxes import fit, tiles

Stored = jax.Array | Source
_COPIED_WHOLE = 64 * 1024  # bytes


class ScratchFiles:
    """The scratch files of one call."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self.require = scratch, scratch.require
        self._arrays: weakref.WeakSet[ScratchArray] = weakref.WeakSet()

    def create(self, like: Value | Stored | Sink) -> ScratchArray:
        array = self._scratch.create(like.shape, host_dtype(like.dtype))
        self._arrays.add(array)
        return array

    def remove_all(self) -> None:
        for array in list(self._arrays):
            with contextlib.suppress(OSError):
                array.file.path.unlink()


def as_stored(array: Source | ArrayLike, dtype: DType, name: str = "An argument") -> Stored:
    """Return any array as a value of a run."""
    if isinstance(array, jax.Array) and is_pinned(array):  # kernels take arrays from the device's memory only
        return MemorySource(to_host(array), name)
    if isinstance(array, Source | jax.Array):
        return array
    return MemorySource(array if isinstance(array, np.ndarray) else np.asarray(array, dtype), name)


def readable(sink: Sink) -> Source:
    """Return what reads one of the run's own sinks. A scratch file reads itself."""
    return MemorySource(sink.array, "An intermediate") if isinstance(sink, MemorySink) else cast(Source, sink)


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array.dtype, np.dtype):
        return np.asarray(array)
    return np.ascontiguousarray(jax.random.key_data(array)).view(host_dtype(array.dtype))[..., 0]


def to_device(array: np.ndarray, dtype: DType) -> jax.Array:
    """On the CPU the result aliases ``array`` if that is aligned."""
    if isinstance(dtype, np.dtype):
        return jax.device_put(array)
    return jax.random.wrap_key_data(jax.device_put(array[..., None].view(np.uint32)), dtype=dtype)


def as_source(stored: Stored) -> Source:
    if isinstance(stored, Source):
        return stored
    is_viewable = devices.is_in_host_memory(stored) or not isinstance(stored.dtype, np.dtype)
    if is_viewable or stored.nbytes <= _COPIED_WHOLE:
        return MemorySource(to_host(stored), "An array in memory")
    return devices.DeviceSource(stored)


def load(stored: Stored, dtype: DType) -> jax.Array:
    """A whole value on the device."""
    if not isinstance(stored, Source):
        return stored
    return to_device(read_block(stored, [0] * len(stored.shape), stored.shape, dtype), dtype)


def scalar(stored: Stored) -> int:
    return int(read_block(stored, (), ()) if isinstance(stored, Source) else stored)


def copy(stored: Stored, sink: Sink, nbytes: int, start: Sequence[int] | None = None) -> None:
    """Write a value into a sink at ``start``, holding about ``nbytes``, or one of its chunks, at a time."""
    if not math.prod(stored.shape):
        return
    source, chunks = as_source(stored), sink.layout.chunks or [1] * len(stored.shape)
    room = min(nbytes, 2**24) // sink.dtype.itemsize // math.prod(chunks)
    counts = fit([-(-n // chunk) for n, chunk in zip(source.shape, chunks)], max(room, 1))
    for corner, place in tiles(source.shape, [n * chunk for n, chunk in zip(counts, chunks)]):
        block = read_block(source, corner, [axis.stop - axis.start for axis in place[:-1]], sink.dtype)
        sink.write([a + b for a, b in zip(corner, start)] if start else corner, block)
