"""Several files as one array."""

from dataclasses import replace

import numpy as np

from outsize.errors import StorageError
from outsize.storage.base import Source
from outsize.storage.views import Concatenation


class JoinedSource(Concatenation):
    """Arrays joined along an axis. They must have one dtype, unless ``dtype`` names one for them all."""

    def __init__(self, parts: list[Source], axis: int = 0, dtype: np.dtype | None = None) -> None:
        first = parts[0]
        for part in parts:
            across = [p.shape[:axis] + p.shape[axis + 1 :] for p in (first, part)]
            if (
                len(part.shape) <= axis
                or across[0] != across[1]
                or (dtype is None and part.dtype != first.dtype)
            ):
                raise StorageError(
                    f"Cannot join {first.name} ({first.dtype}, shape {first.shape}) and {part.name} "
                    f"({part.dtype}, shape {part.shape}). "
                    f"They need an axis {axis}, and the same dtype and other axes."
                )
        super().__init__(parts, axis, first.dtype if dtype is None else dtype)
        self.name = f"{first.name} and {len(parts) - 1} more"
        largest = max(parts, key=lambda part: part.shape[axis]).layout
        mappable = all(part.layout.mappable and part.dtype == self.dtype for part in parts)
        self.layout = replace(self.layout, order=largest.order, chunks=largest.chunks, mappable=mappable)

    def within(self, budget: int) -> Source:
        parts = [part.within(budget) for part in self.parts]
        return self if parts == list(self.parts) else JoinedSource(parts, self.axis, self.dtype)
