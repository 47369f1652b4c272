"""How an array of dynamic size lies in a padded one, and how to move it.

An axis has a fixed number of *slots*, of which the *valid* ones hold its entries, in order. Filtering
only changes which are valid. The *position* of an entry is its index in the true array.

Other slots may hold anything, NaN included, and so may their cotangents. So whatever mixes slots, in
either direction of differentiation, must select the valid ones first: see `Padded.masked`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from outsize.bounded.symbols import Dim

Arrangement = Literal["static", "packed", "filtered", "joined", "merged", "reversed"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SlotLayout:
    """The valid slots of one axis. Layouts that are equal have the same ones."""

    dim: Dim = field(metadata={"static": True})
    slots: int = field(metadata={"static": True})
    kind: Arrangement = field(metadata={"static": True})
    parts: tuple["SlotLayout", ...] = ()  # The layouts that this one was made from.
    tally: Any = None  # The number of valid slots, unless static.
    mask: Any = None  # The valid slots, if filtered.

    @staticmethod
    def static(size: int) -> "SlotLayout":
        """Every slot is valid."""
        return SlotLayout(size, size, "static")

    @staticmethod
    def packed(dim: Dim, slots: int, count: Any) -> "SlotLayout":
        """The first ``count`` slots are valid."""
        return (
            SlotLayout(dim, slots, "packed", tally=count) if is_symbolic_dim(dim) else SlotLayout.static(dim)
        )

    @staticmethod
    def joined(parts: Sequence["SlotLayout"]) -> "SlotLayout":
        """One axis after another, as in a concatenation."""
        return SlotLayout._combined("joined", sum, parts)

    @staticmethod
    def merged(parts: Sequence["SlotLayout"]) -> "SlotLayout":
        """Several axes flattened into one."""
        return SlotLayout._combined("merged", math.prod, parts)

    @staticmethod
    def _combined(kind: Arrangement, total: Any, parts: Sequence["SlotLayout"]) -> "SlotLayout":
        if len(parts) == 1:
            return parts[0]
        dim, slots = total([part.dim for part in parts]), total([part.slots for part in parts])
        if not any(part.is_dynamic for part in parts):
            return SlotLayout.static(slots)
        return SlotLayout(dim, slots, kind, tuple(parts), total([part.count for part in parts]))

    def filtered(self, dim: Dim, keep: Any) -> "SlotLayout":
        """The valid slots where ``keep`` is true."""
        mask = keep & self.valid() if self.is_dynamic else keep
        return SlotLayout(dim, self.slots, "filtered", (self,), jnp.sum(mask, dtype=int), mask)

    def reversed(self) -> "SlotLayout":
        """The layout of the padded axis read backwards."""
        if self.kind == "reversed":
            return self.parts[0]
        return SlotLayout(self.dim, self.slots, "reversed", (self,), self.tally) if self.is_dynamic else self

    def compacted(self) -> "SlotLayout":
        """The same entries, with slots and positions alike."""
        return self if self.is_packed else SlotLayout.packed(self.dim, self.slots, self.count)

    @property
    def count(self) -> Any:
        """The true size."""
        return self.tally if self.is_dynamic else self.slots

    @property
    def is_dynamic(self) -> bool:
        """Whether some slots may not be valid."""
        return self.kind != "static"

    @property
    def is_packed(self) -> bool:
        """Whether each entry is in the slot that its position names."""
        return self.kind in ("static", "packed")

    # What follows is never cached: a value made inside a loop's body must not outlive its trace.

    def valid(self) -> jax.Array:
        """Whether each slot is valid."""
        masks = (part.valid() for part in self.parts)
        match self.kind:
            case "filtered":
                return self.mask
            case "joined":
                return jnp.concatenate(list(masks))
            case "merged":
                return reduce(lambda outer, inner: (outer[:, None] & inner).ravel(), masks)
            case "reversed":
                return jnp.flip(next(masks))
        return jnp.arange(self.slots) < self.count

    def positions(self) -> jax.Array:
        """The position of the entry in each slot."""
        return jnp.arange(self.slots) if self.is_packed else jnp.cumsum(self.valid(), dtype=int) - 1

    def slots_at(self, positions: jax.Array) -> jax.Array:
        """The slot of the entry at each of ``positions``."""
        if self.is_packed:
            return positions
        targets = jnp.where(self.valid(), self.positions(), self.slots)
        table = jnp.zeros(self.slots, int).at[targets].add(jnp.arange(self.slots), mode="drop")
        return take(table, positions, 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SlotLayout) and self._key() == other._key()

    def _key(self) -> tuple[Any, ...]:
        return self.kind, self.slots, self.dim, self.parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Padded:
    """An array, as padded data and a layout for each axis."""

    data: Any
    layouts: tuple[SlotLayout, ...]

    @staticmethod
    def of(value: Any) -> "Padded":
        """``value`` itself, or an ordinary array with static layouts."""
        return (
            value
            if isinstance(value, Padded)
            else Padded(value, tuple(map(SlotLayout.static, np.shape(value))))
        )

    @staticmethod
    def zeros(layouts: Sequence[SlotLayout], dtype: Any) -> "Padded":
        """An array of zeros."""
        return Padded(jnp.zeros(slots_of(layouts), dtype), tuple(layouts))

    def plain(self) -> Any:
        """The data alone if no axis is dynamic."""
        return self if self.dynamic_axes else self.data

    @property
    def dynamic_axes(self) -> list[int]:
        """The axes that have padding."""
        return [axis for axis, layout in enumerate(self.layouts) if layout.is_dynamic]

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return jax.typeof(self.data).dtype

    def valid(self, axes: Sequence[int] | None = None) -> jax.Array:
        """Whether each element is valid along ``axes``, by default all."""
        shape = slots_of(self.layouts)
        masks = [
            lax.broadcast_in_dim(self.layouts[axis].valid(), shape, (axis,))
            for axis in self.dynamic_axes
            if axes is None or axis in axes
        ]
        return reduce(jnp.logical_and, masks) if masks else jnp.ones(shape, bool)

    def masked(self, fill: Any = 0, axes: Sequence[int] | None = None) -> "Padded":
        """With ``fill`` in the padding of ``axes``. Its transpose clears the padding of the cotangent."""
        has_padding = any(axes is None or axis in axes for axis in self.dynamic_axes)
        if (
            not has_padding
            or self.dtype == jax.dtypes.float0
            or jnp.issubdtype(self.dtype, jax.dtypes.extended)
        ):
            return self
        return Padded(lax.select(self.valid(axes), self.data, lax.full_like(self.data, fill)), self.layouts)

    def gated(self, axes: Sequence[int] | None = None) -> "Padded":
        """Masked only for the sake of the cotangent, so not if there can be none."""
        return self.masked(0, axes) if is_differentiable(self.data) else self

    def with_axis(self, axis: int, layout: SlotLayout, data: Any) -> "Padded":
        """Other data, which differs in the layout of one axis."""
        return Padded(data, (*self.layouts[:axis], layout, *self.layouts[axis + 1 :]))

    def picked(self, axis: int, layout: SlotLayout, positions: jax.Array) -> "Padded":
        """Each slot of ``layout`` takes the entry of ``axis`` at one of ``positions``."""
        data = take(self.data, self.layouts[axis].slots_at(positions), axis)
        return self.with_axis(axis, layout, data).gated([axis])

    def moved(self, axis: int, layout: SlotLayout) -> "Padded":
        """The same array with another layout for ``axis``."""
        if self.layouts[axis] == layout:
            return self
        if self.layouts[axis].is_packed and layout.is_packed:
            return self.with_axis(axis, layout, resize(self.data, axis, 0, layout.slots))
        return self.picked(axis, layout, layout.positions())

    def arranged(self, layouts: Sequence[SlotLayout]) -> "Padded":
        """The same array with other layouts."""
        return reduce(lambda array, change: array.moved(*change), enumerate(layouts), self)

    def compacted(self, axes: Sequence[int] | None = None) -> "Padded":
        """With the entries of ``axes``, by default all, moved to the front."""
        return self.arranged(
            [
                each.compacted() if axes is None or axis in axes else each
                for axis, each in enumerate(self.layouts)
            ]
        )


Layouts = Sequence[tuple[SlotLayout, ...]]  # Those of several arrays.


def slots_of(layouts: Sequence[SlotLayout]) -> tuple[int, ...]:
    """The padded shape."""
    return tuple(layout.slots for layout in layouts)


def without(layouts: Sequence[SlotLayout], axes: Sequence[int]) -> tuple[SlotLayout, ...]:
    """The layouts of the other axes."""
    return tuple(layout for axis, layout in enumerate(layouts) if axis not in axes)


def data_in(layouts: Layouts, values: Sequence[Padded]) -> list[Any]:
    """The padded data of each value, in the given layouts."""
    return [value.arranged(each).data for each, value in zip(layouts, values, strict=True)]


def with_layouts(layouts: Layouts, data: Sequence[Any]) -> list[Padded]:
    """The inverse of `data_in`."""
    return [Padded(array, each) for each, array in zip(layouts, data, strict=True)]


def common(layouts: Sequence[SlotLayout]) -> SlotLayout:
    """The layout in which to combine axes of one size."""
    return next((layout for layout in layouts if layout.is_packed), layouts[0])


def is_differentiable(data: Any) -> bool:
    """Whether a cotangent could reach ``data``."""
    return isinstance(data, jax.core.Tracer) and jnp.issubdtype(data.dtype, jnp.inexact)


def take(data: Any, indices: jax.Array, axis: int) -> jax.Array:
    """The slices of ``data`` at ``indices``, which are clamped."""
    return jnp.take(data if data.shape[axis] else resize(data, axis, 0, 1), indices, axis, mode="clip")


def resize(data: Any, axis: int, start: int, length: int) -> jax.Array:
    """``length`` slots of an axis from ``start``, with zeros beyond its end."""
    size = data.shape[axis]
    data = lax.slice_in_dim(data, min(start, size), min(start + length, size), axis=axis)
    if missing := length - data.shape[axis]:
        zeros = jnp.zeros((*data.shape[:axis], missing, *data.shape[axis + 1 :]), data.dtype)
        return lax.concatenate([data, zeros], axis)
    return data
