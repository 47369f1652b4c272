"""Arrays on disk."""

from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Trace, Tracer

from outsize.disk import settings
from outsize.running import arrays
from outsize.storage import MemorySource, Source

_TRACE = Trace()


class DiskArray(Tracer):
    """An array in a file."""

    def __init__(self, source: Source, dtype: Any = None) -> None:
        dtype = jax.dtypes.canonicalize_dtype(source.dtype) if dtype is None else dtype
        super().__init__(_TRACE, ShapedArray(source.shape, dtype))
        self._source = source

    def _stored(self) -> Source:
        """What holds the contents."""
        return self._source

    @classmethod
    def from_numpy(cls, array: Any) -> "DiskArray":
        source = MemorySource(np.asarray(array), "The array")
        copy = settings.current().scratch.create(source.shape, source.dtype)
        arrays.copy(source, copy, 2**22)
        return cls(copy)

    def to_memmap(self) -> Any:
        return self._source.memmap()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return arrays.read(self._source, [0] * self.ndim, self.shape, self._source.dtype)

    def block_until_ready(self) -> "DiskArray":
        return self
