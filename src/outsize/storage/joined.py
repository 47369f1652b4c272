"""Several files as one array, joined along axis 0."""

from outsize.errors import StorageError
from outsize.storage.base import Layout, Source
from outsize.storage.views import Concatenation


class JoinedSource(Concatenation):
    def __init__(self, parts: list[Source]) -> None:
        first = parts[0]
        for part in parts:
            if not part.shape or (part.shape[1:], part.dtype) != (first.shape[1:], first.dtype):
                raise StorageError(
                    f"Cannot join {first.name} ({first.dtype}, shape {first.shape}) and {part.name} "
                    f"({part.dtype}, shape {part.shape}). "
                    "They need an axis 0, and the same dtype and other axes."
                )
        super().__init__(parts, 0, first.dtype)
        self.name = f"{first.name} and {len(parts) - 1} more"
        largest = max(parts, key=lambda part: part.shape[0]).layout
        mappable = all(part.layout.mappable for part in parts)
        self.layout = Layout(largest.order, largest.chunks, self.layout.workspace, mappable)
