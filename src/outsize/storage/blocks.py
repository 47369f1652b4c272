"""Blocks of a stored array as NumPy arrays."""

import numpy as np

from outsize.storage.base import Index, Source
from outsize.storage.boxes import aligned_empty


def host_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which elements are held outside JAX. Random keys are opaque bytes."""
    return dtype if isinstance(dtype, np.dtype) else np.dtype((np.void, dtype.itemsize))


def read_block(source: Source, start: Index, shape: Index, dtype: np.dtype | None = None) -> np.ndarray:
    """Read a box into a new array, by default of the source's dtype."""
    block = aligned_empty(shape, source.dtype if dtype is None else host_dtype(dtype))
    if block.size:
        source.read(start, block)
    return block
