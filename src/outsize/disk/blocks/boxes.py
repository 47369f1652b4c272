"""Stored arrays as a `CustomOp` sees them: read and written a box at a time, by slicing."""

import math
import operator
from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from outsize.disk.blocks.schedule import BlockError
from outsize.errors import BudgetError, OutsizeError, format_bytes
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block
from outsize.storage.boxes import Shape, count_bytes, fit, slices, tiles

_Part = SupportsIndex | slice | EllipsisType
Key = _Part | tuple[_Part, ...]
_MOST_GAPS = 32
# Each of these can hold those before it.
_KINDS: tuple[type, ...] = np.bool_, jnp.integer, jnp.floating, jnp.complexfloating


class BoxError(OutsizeError, IndexError):
    """An index names no box of an array."""


class _Box(NamedTuple):
    start: Shape
    stop: Shape

    @property
    def size(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    def shared(self, other: "_Box") -> "_Box | None":
        box = _Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return box if all(n > 0 for n in box.size) else None

    def without(self, other: "_Box") -> Iterator["_Box"]:
        """Yield disjoint boxes that cover what ``other`` leaves of this one."""
        if (hole := self.shared(other)) is None:
            yield self
            return
        for axis in range(len(self.start)):
            for first, end in (self.start[axis], hole.start[axis]), (hole.stop[axis], self.stop[axis]):
                if first < end:
                    yield _Box(
                        (*hole.start[:axis], first, *self.start[axis + 1 :]),
                        (*hole.stop[:axis], end, *self.stop[axis + 1 :]),
                    )


class BoxReader:
    """An array of which ``x[i:j, k]`` reads a box into a new NumPy array of at most ``budget`` bytes."""

    def __init__(self, source: Source, dtype: np.dtype, name: str, budget: int) -> None:
        self.shape, self.dtype, self.ndim = tuple(source.shape), dtype, len(source.shape)
        self.size = math.prod(self.shape)
        self._source, self._name, self._budget = source, name, budget

    def __len__(self) -> int:
        if not self.shape:
            raise BlockError(f"{self._name} has no axes, and so no length. Read it with [()].")
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Key) -> np.ndarray:
        box, shape = self._locate(key)
        if (nbytes := count_bytes(shape, self.dtype)) > self._budget:
            raise BudgetError(
                f"A box of shape {shape} of {self._name} takes {format_bytes(nbytes)}, and the operation has "
                f"{format_bytes(self._budget)}. Read smaller boxes, or declare more in its method `memory`."
            )
        return self._read(box).reshape(shape)

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        raise BlockError(f"{self._name} is read-only. Write to the operation's results instead.")

    def _read(self, box: _Box) -> np.ndarray:
        return read_block(self._source, box.start, box.size, self.dtype)

    def _locate(self, key: Key) -> tuple[_Box, Shape]:
        """Return the box that an index names, and its shape without the axes that integers index."""
        parts = list(key) if isinstance(key, tuple) else [key]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        rest = parts[at + 1 :]
        parts = [*parts[:at], *[slice(None)] * (self.ndim - at - len(rest)), *rest]
        if len(parts) != self.ndim:
            raise BoxError(f"The index {key!r} has too many axes for {self._name}, of shape {self.shape}.")
        ranges = [self._range(part, length) for part, length in zip(parts, self.shape)]
        box = _Box(tuple(r.start for r in ranges), tuple(r.start + len(r) for r in ranges))
        return box, tuple(len(r) for r, part in zip(ranges, parts) if isinstance(part, slice))

    def _range(self, part: _Part, length: int) -> range:
        if isinstance(part, slice) and part.step in (None, 1):
            return range(length)[part]
        if (given := np.asarray(part)).ndim or not np.issubdtype(given.dtype, np.integer):
            raise BoxError(
                f"{self._name} takes integers and slices with no step, and was given {part!r}. "
                "Take a whole box, and index that with NumPy."
            )
        index = int(given)
        if not -length <= index < length:
            raise BoxError(f"The index {index} is outside {self._name}, of shape {self.shape}.")
        return range(index % length, index % length + 1)


class BoxWriter(BoxReader):
    """A result, which starts as zeros. ``x[i:j] = block`` writes a box, and ``x[i:j] += block`` adds to one.

    Zeros are stored only where nothing else is, so a result that is filled in order is written once. What
    the sink held before is never seen, so a task that was interrupted can run again.
    """

    def __init__(self, source: Source, sink: Sink, name: str, budget: int) -> None:
        super().__init__(source, sink.dtype, name, budget)
        self._sink = sink
        self._gaps = [_Box((0,) * self.ndim, self.shape)] if self.size else []  # not yet written

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        box, shape = self._locate(key)
        block = np.asarray(value)
        if _kind(block.dtype) > _kind(self.dtype):
            raise BlockError(
                f"{self._name} holds {self.dtype}, and was given {block.dtype}. Convert it first."
            )
        try:
            block = np.broadcast_to(block, shape).reshape(box.size)
        except ValueError:
            raise BlockError(
                f"A box of shape {shape} of {self._name} was given a block of shape {block.shape}. "
                "Take sizes from the boxes that you read: those at an edge are smaller."
            ) from None
        if block.size and _kind(self.dtype) == _KINDS.index(jnp.integer) and block.dtype != self.dtype:
            limits = jnp.iinfo(self.dtype)
            if not limits.min <= int(block.min()) <= int(block.max()) <= limits.max:
                raise BlockError(
                    f"{self._name} holds {self.dtype}, and was given integers from {block.min()} to "
                    f"{block.max()}. Declare a wider dtype in output_type."
                )
        self._write(box.start, block)
        self._gaps = [rest for gap in self._gaps for rest in gap.without(box)]
        if len(self._gaps) > _MOST_GAPS:
            self.fill_gaps()

    def _write(self, start: Shape, block: np.ndarray) -> None:
        """Write in parts, since converting or broadcasting a block makes a copy."""
        if not block.size:
            return
        for corner, place in tiles(block.shape, fit(block.shape, self._budget // 8 // self.dtype.itemsize)):
            part = np.asarray(block[place], self.dtype, order="C")
            self._sink.write(tuple(map(operator.add, start, corner)), part)

    def _read(self, box: _Box) -> np.ndarray:
        unwritten = [shared for gap in self._gaps if (shared := gap.shared(box)) is not None]
        if box in unwritten:
            return np.zeros(box.size, self.dtype)
        block = super()._read(box)
        for gap in unwritten:
            block[slices(tuple(map(operator.sub, gap.start, box.start)), gap.size)] = 0
        return block

    def fill_gaps(self) -> None:
        """Store zeros wherever nothing has been written."""
        for gap in self._gaps:
            self._write(gap.start, np.broadcast_to(np.zeros((), self.dtype), gap.size))
        self._gaps = []


def _kind(dtype: np.dtype) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))
