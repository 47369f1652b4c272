"""Gather and scatter. Both relate an operand to a *slab*: the result of one, the updates of the other."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode as Mode

from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, slots_of, without
from outsize.bounded.rules.slices import check_in_range, clamped, in_quantile, known, window
from outsize.bounded.symbols import Dim, shape_of
from outsize.ir.interpreter import bind


@dataclass(frozen=True)
class _Lookup:
    """A gather or scatter on padded data, in which no index is out of range."""

    operand: Padded
    indices: jax.Array
    numbers: tuple[tuple[int, ...], ...]  # As in GatherDimensionNumbers and ScatterDimensionNumbers alike.
    slab: tuple[SlotLayout, ...]
    batch_dims: list[int]  # The axes of the slab that are axes of the indices.
    valid: jax.Array  # For each index vector, whether it is not padding.
    in_range: dict[int, jax.Array]  # By axis of the operand, whether each index was in range.

    def on_slab(self, flags: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(flags, slots_of(self.slab), self.batch_dims)

    def all_in_range(self) -> jax.Array:
        return reduce(jnp.logical_and, self.in_range.values(), self.valid)


def _lookup(
    padding: Padding, eqn: JaxprEqn, x: Padded, indices: Padded, slab_shape: tuple[Dim, ...]
) -> _Lookup:
    window_dims, points, indexed, x_batch, index_batch = _numbers(eqn)
    if indices.layouts[-1].is_dynamic:
        padding.refuse(eqn)
    for x_axis, index_axis in zip(x_batch, index_batch):
        indices = indices.moved(index_axis, x.layouts[x_axis])
    windows = dict(
        zip((axis for axis in range(len(x.layouts)) if axis not in (*points, *x_batch)), window_dims)
    )
    index_dims = [dim for dim in range(len(slab_shape)) if dim not in window_dims]
    slab = dict(zip(index_dims, indices.layouts))
    partial = [axis for axis, dim in windows.items() if slab_shape[dim] != x.layouts[axis].dim]
    for axis, dim in windows.items():
        slab[dim] = padding.packed(slab_shape[dim]) if axis in partial else x.layouts[axis]

    # XLA's windows are static, so a run along a dynamic axis is looked up entry by entry.
    runs = [axis for axis in partial if x.layouts[axis].is_dynamic or slab[windows[axis]].is_dynamic]
    x = x.compacted([*points, *runs])
    batch_dims = sorted([*index_dims, *(windows[axis] for axis in runs)])
    batch = tuple(slab[dim] for dim in batch_dims)
    shape, old_places = slots_of(batch), [batch_dims.index(dim) for dim in index_dims]

    columns, in_range = {}, {}
    for axis in sorted({*indexed, *runs}):
        start = jnp.zeros(shape, int)
        if axis in indexed:
            column = lax.index_in_dim(indices.data, indexed.index(axis), -1, keepdims=False)
            start = lax.broadcast_in_dim(column.astype(int), shape, old_places)
        size = slab[windows[axis]].count if axis in windows else 1
        columns[axis] = clamped(start, size, x.layouts[axis])
        in_range[axis] = (start >= 0) & (start <= x.layouts[axis].count - size)
        if axis in runs:
            columns[axis] += lax.broadcasted_iota(int, shape, batch_dims.index(windows[axis]))
    numbers = (
        tuple(dim for dim in window_dims if dim not in batch_dims),
        tuple(sorted([*points, *runs])),
        tuple(columns),
        tuple(x_batch),
        tuple(old_places[axis] for axis in index_batch),
    )
    vectors = jnp.stack(list(columns.values()), -1) if columns else jnp.zeros((*shape, 0), int)
    layouts = tuple(slab[dim] for dim in range(len(slab_shape)))
    return _Lookup(x, vectors, numbers, layouts, batch_dims, Padded(None, batch).valid(), in_range)


def _numbers(eqn: JaxprEqn) -> tuple[tuple[int, ...], ...]:
    return tuple(eqn.params["dimension_numbers"])


def _as_slices(padding: Padding, eqn: JaxprEqn, x: Padded, indices: Any) -> Padded:
    """A gather with one index vector, which is how JAX writes any slice of an array of symbolic size."""
    _, points, indexed, _, _ = _numbers(eqn)
    vector = indices if isinstance(indices, jax.core.Tracer) else np.asarray(indices)
    for axis, dim in enumerate(eqn.params["slice_sizes"]):
        start = known(vector[indexed.index(axis)]) if axis in indexed else 0
        if not x.layouts[axis].is_dynamic:
            start = clamped(start, padding.packed(dim).count, x.layouts[axis])
        x = window(padding, x, axis, start, dim)
    return Padded(lax.squeeze(x.data, points), without(x.layouts, points))


@Padding.rule("gather")
def _gather(padding: Padding, eqn: JaxprEqn, x: Padded, indices: Padded) -> Padded:
    mode = eqn.params["mode"]
    if len(indices.layouts) == 1 and mode == Mode.PROMISE_IN_BOUNDS:
        return _as_slices(padding, eqn, x, indices.data)
    lookup = _lookup(padding, eqn, x, indices, shape_of(eqn.outvars[0]))
    window_dims, points, _, x_batch, _ = lookup.numbers
    source, widths = lookup.operand.data, (lookup.slab[dim].slots for dim in window_dims)
    sizes = [1 if axis in (*points, *x_batch) else next(widths) for axis in range(source.ndim)]
    if 0 in source.shape:
        data = jnp.zeros(slots_of(lookup.slab), x.dtype)
    else:
        data = lax.gather(
            source, lookup.indices, lax.GatherDimensionNumbers(*lookup.numbers), sizes, mode="clip"
        )

    if mode == Mode.FILL_OR_DROP or (in_quantile(padding) and jnp.issubdtype(x.dtype, jnp.inexact)):
        fill = eqn.params["fill_value"] if mode == Mode.FILL_OR_DROP else jnp.nan
        data = lax.select(lookup.on_slab(lookup.all_in_range()), data, lax.full_like(data, fill))
    else:
        for axis in set(lookup.in_range).intersection(x.dynamic_axes):
            layout, size = x.layouts[axis], eqn.params["slice_sizes"][axis]
            ok = layout.count >= padding.value(size) if mode == Mode.CLIP else lookup.in_range[axis]
            check_in_range(padding, jnp.all(ok | ~lookup.valid), layout)
    return Padded(data, lookup.slab).gated()


@Padding.rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(padding: Padding, eqn: JaxprEqn, x: Padded, indices: Padded, updates: Padded) -> Padded:
    lookup = _lookup(padding, eqn, x, indices, shape_of(eqn.invars[2]))
    target = lookup.operand
    if 0 in target.data.shape:
        return target
    keep = lookup.valid if eqn.params["mode"] == Mode.CLIP else lookup.all_in_range()
    # Each dropped update has an index of its own, in case the others are promised to be unique.
    beyond = max(target.data.shape) + jnp.arange(keep.size).reshape(*keep.shape, 1)
    vectors = jnp.where(keep[..., None], lookup.indices, beyond)
    (data,) = bind(
        eqn,
        [target.data, vectors, updates.arranged(lookup.slab).gated().data],
        dimension_numbers=lax.ScatterDimensionNumbers(*lookup.numbers),
        indices_are_sorted=False,
        mode=Mode.FILL_OR_DROP,
    )
    return Padded(data, target.layouts)
