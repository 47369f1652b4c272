"""The values of a run: JAX arrays, or sources that are read box by box."""

import math
from typing import Any

import jax
import numpy as np

from outsize.planning.places import Place, Space
from outsize.running import devices
from outsize.storage import Layout, MemorySource, Sink, Source, aligned_empty
from outsize.storage.boxes import fit, tiles

Stored = jax.Array | Source
_COPIED_WHOLE = 64 * 1024  # bytes


def host_dtype(dtype: Any) -> np.dtype:
    """How elements are held outside JAX: random keys as opaque bytes."""
    return dtype if isinstance(dtype, np.dtype) else np.dtype((np.void, dtype.itemsize))


def to_host(array: jax.Array) -> np.ndarray:
    if isinstance(array.dtype, np.dtype):
        return np.asarray(array)
    return np.ascontiguousarray(jax.random.key_data(array)).view(host_dtype(array.dtype))[..., 0]


def to_device(array: np.ndarray, dtype: Any) -> jax.Array:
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


def place_of(layout: Layout, space: Space) -> Place:
    order = None if layout.order == tuple(sorted(layout.order)) else layout.order
    return Place(space, order, layout.chunks, layout.workspace)


def read(source: Source, start: Any, shape: Any, dtype: Any) -> np.ndarray:
    block = aligned_empty(shape, host_dtype(dtype))
    if block.size:
        source.read(start, block)
    return block


def load(stored: Stored, dtype: Any) -> jax.Array:
    """A whole value on the device."""
    if not isinstance(stored, Source):
        return stored
    return to_device(read(stored, [0] * len(stored.shape), stored.shape, dtype), dtype)


def scalar(stored: Stored) -> int:
    return int(read(stored, (), (), stored.dtype) if isinstance(stored, Source) else stored)


def copy(stored: Stored, sink: Sink, nbytes: int, start: Any = None) -> None:
    """Write a value into a sink at ``start``, holding about ``nbytes``, or one of its chunks, at a time."""
    if not math.prod(stored.shape):
        return
    source, chunks = as_source(stored), sink.layout.chunks or [1] * len(stored.shape)
    room = min(nbytes, 2**24) // sink.dtype.itemsize // math.prod(chunks)
    counts = fit([-(-n // chunk) for n, chunk in zip(source.shape, chunks)], max(room, 1))
    for corner, place in tiles(source.shape, [n * chunk for n, chunk in zip(counts, chunks)]):
        block = read(source, corner, [axis.stop - axis.start for axis in place[:-1]], sink.dtype)
        sink.write([a + b for a, b in zip(corner, start)] if start else corner, block)
