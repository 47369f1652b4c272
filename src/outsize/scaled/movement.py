"""Primitives that only move elements. They move the narrow data, and its scales with it."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.ir.interpreter import bind
from outsize.scaled.array import ScaledArray, assemble
from outsize.scaled.exact import is_zero
from outsize.scaled.formats import E8M0, FORMATS
from outsize.scaled.interpreter import Scaler
from outsize.scaled.promotion import evaluate
from outsize.scaled.values import ScaledValue, ancestry_of, narrow, result_type, wide

Movement = Callable[..., ScaledArray | list[ScaledArray] | None]


def _moves(*names: str) -> Callable[[Movement], Movement]:
    """Register ``move(eqn, scaled_array, *other_operands)``, which returns None if it cannot be exact."""

    def register(move: Movement) -> Movement:
        @Scaler.rule(*names)
        def rule(scaler: Scaler, eqn: JaxprEqn, x: Any, *rest: Any) -> Any:
            if narrow(x) is not None and eqn.params.get("fill_value"):  # which a gain must not multiply
                x = x.settled()
            others = [wide(operand) for operand in rest]
            moved = None if narrow(x) is None else move(eqn, x.narrow, *others)
            if moved is None:
                return scaler.decline(eqn, x, *rest)
            parts = moved if isinstance(moved, list) else [moved]
            wides = [None] * len(parts) if x.wide is None else evaluate(eqn, [x, *others])
            ancestry = ancestry_of(x, *rest)
            results = [
                _compact(replace(x, ancestry=ancestry, wide=w, narrow=p)) for w, p in zip(wides, parts)
            ]
            return results if eqn.primitive.multiple_results else results[0]

        return move

    return register


def _compact(x: ScaledValue) -> ScaledValue:
    """Drop a narrow form that has come to have a scale for every element."""
    if x.narrow is not None and x.narrow.size > 1 and x.narrow.layout.scale_shape == x.shape:
        return ScaledValue(x.ancestry, wide(x))
    return x


def unblocked(x: ScaledArray, axes: Container[int | None]) -> ScaledArray:
    """``x`` with no blocks along ``axes``, so that those can be cut anywhere."""
    return ScaledArray(x.data, x.layout.spread(x.scale)) if x.layout.axis in axes else x


def _cut_axes(x: ScaledArray, shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, (before, after) in enumerate(zip(x.shape, shape)) if before != after]


def _window(x: ScaledArray, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """How many scales a window of the data covers; along the blocks it must start at zero."""
    block, axis = x.block or 1, x.layout.axis
    sizes = tuple(-(-size // block) if i == axis else size for i, size in enumerate(sizes))
    return tuple(size if count != 1 else 1 for size, count in zip(sizes, x.layout.counts))


def _relabelled(data: Any, x: ScaledArray, new_axes: dict[int, int]) -> ScaledArray:
    """``data``, which is that of ``x`` with axes reordered, and others added or dropped, and its scale."""
    layout, scale = x.layout, x.scale
    if layout.scale_shape:
        counts = {new: layout.counts[old] for old, new in new_axes.items()}
        order = sorted(range(x.ndim), key=lambda old: new_axes.get(old, -1))
        scale = jnp.transpose(scale, order).reshape([counts.get(i, 1) for i in range(data.ndim)])
    return _with_blocks_of(x, data, scale, new_axes)


def _with_blocks_of(x: ScaledArray, data: Any, scale: Any, new_axes: dict[int, int]) -> ScaledArray:
    """A `ScaledArray` with the blocks of ``x``, if ``new_axes`` says where their axis has gone."""
    axis = None if x.layout.axis is None else new_axes.get(x.layout.axis)
    return ScaledArray(data, scale, block=None if axis is None else x.block, axis=axis)


@_moves("transpose")
def _transpose(eqn: JaxprEqn, x: ScaledArray) -> ScaledArray:
    new_axes = {old: new for new, old in enumerate(eqn.params["permutation"])}
    return _relabelled(bind(eqn, [x.data])[0], x, new_axes)


@_moves("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: ScaledArray) -> ScaledArray:
    return _relabelled(bind(eqn, [x.data])[0], x, dict(enumerate(eqn.params["broadcast_dimensions"])))


@_moves("squeeze")
def _squeeze(eqn: JaxprEqn, x: ScaledArray) -> ScaledArray:
    kept = [axis for axis in range(x.ndim) if axis not in eqn.params["dimensions"]]
    return _relabelled(bind(eqn, [x.data])[0], x, {old: new for new, old in enumerate(kept)})


def _matching_runs(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes in two shapes that hold the same elements, ignoring axes of size 1."""
    old_axes, new_axes = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    while old_axes:
        source, target = [old_axes.pop(0)], [new_axes.pop(0)]
        while excess := math.prod(old[a] for a in source) - math.prod(new[a] for a in target):
            (target if excess > 0 else source).append((new_axes if excess > 0 else old_axes).pop(0))
        yield source, target


@_moves("reshape")
def _reshape(eqn: JaxprEqn, x: ScaledArray) -> Any:
    layout, shape = x.layout, result_type(eqn).shape
    if not layout.varying:
        return ScaledArray(bind(eqn, [x.data])[0], x.scale.reshape(()))
    if eqn.params["dimensions"] is not None or x.size == 0:
        return None
    before, after, new_axes = list(layout.counts), [1] * len(shape), {}
    for source, target in _matching_runs(x.shape, shape):
        if layout.varying.isdisjoint(source):
            continue
        if layout.axis not in source:
            for axis in source:
                before[axis] = x.shape[axis]
            for axis in target:
                after[axis] = shape[axis]
        elif len(source) == len(target) == 1:
            new_axes[source[0]], after[target[0]] = target[0], before[source[0]]
        else:
            return _reshape(eqn, unblocked(x, source))
    scale = jnp.broadcast_to(x.scale, before).reshape(after)
    return _with_blocks_of(x, bind(eqn, [x.data])[0], scale, new_axes)


@_moves("rev")
def _reverse(eqn: JaxprEqn, x: ScaledArray) -> ScaledArray:
    x = unblocked(x, eqn.params["dimensions"])
    return assemble(
        bind(eqn, [x.data])[0], bind(eqn, [x.scale])[0] if x.layout.varying else x.scale, x.layout
    )


@_moves("slice")
def _slice(eqn: JaxprEqn, x: ScaledArray) -> ScaledArray:
    [data] = bind(eqn, [x.data])
    cut = _cut_axes(x, data.shape)
    x = unblocked(x, cut)
    starts, limits, strides = (eqn.params[key] for key in ("start_indices", "limit_indices", "strides"))
    scale = x.scale
    for axis in x.layout.varying.intersection(cut):
        scale = lax.slice_in_dim(scale, starts[axis], limits[axis], strides[axis] if strides else 1, axis)
    return assemble(data, scale, x.layout)


@_moves("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, x: ScaledArray, *starts: Any) -> ScaledArray:
    [data] = bind(eqn, [x.data, *starts])
    x = unblocked(x, _cut_axes(x, data.shape))
    if not x.layout.varying:
        return assemble(data, x.scale, x.layout)
    # A start is clamped, so it becomes zero along every axis of the scale that is taken whole.
    return assemble(data, bind(eqn, [x.scale, *starts], slice_sizes=_window(x, data.shape))[0], x.layout)


@_moves("split")
def _split(eqn: JaxprEqn, x: ScaledArray) -> list[ScaledArray]:
    x = unblocked(x, [eqn.params["axis"]])
    parts = bind(eqn, [x.data])
    scales = bind(eqn, [x.scale]) if eqn.params["axis"] in x.layout.varying else [x.scale] * len(parts)
    return [assemble(data, scale, x.layout) for data, scale in zip(parts, scales)]


@_moves("gather")
def _gather(eqn: JaxprEqn, x: ScaledArray, indices: Any) -> ScaledArray | None:
    numbers, sizes, fill = (eqn.params[key] for key in ("dimension_numbers", "slice_sizes", "fill_value"))
    if 0 in result_type(eqn).shape:
        return None
    indexed = {*numbers.start_index_map, *numbers.operand_batching_dims}
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # Most data can hold a NaN for a missing row. Any other fill value is 1 in the data, times the scale.
    scale_fills = fills and not (FORMATS[x.dtype].has_nan and np.isnan(fill))
    if scale_fills and x.scale.dtype == E8M0 and not np.isnan(fill):
        return None
    [data] = bind(eqn, [x.data, indices], fill_value=1 if scale_fills else fill)
    x = unblocked(x, indexed)
    if not scale_fills and not x.layout.varying:
        return ScaledArray(data, x.scale.reshape(()))

    whole = indexed if scale_fills else numbers.operand_batching_dims
    counts = [x.shape[axis] if axis in whole else count for axis, count in enumerate(x.layout.counts)]
    x = assemble(x.data, jnp.broadcast_to(x.scale, counts), x.layout)
    mode = eqn.params["mode"] if scale_fills else lax.GatherScatterMode.CLIP
    [scale] = bind(eqn, [x.scale, indices], slice_sizes=_window(x, sizes), mode=mode, unique_indices=False)
    if not scale_fills and indexed.isdisjoint(x.layout.varying):  # every index found the same scales
        limits = [n if axis in numbers.offset_dims else 1 for axis, n in enumerate(scale.shape)]
        scale = lax.slice(scale, [0] * scale.ndim, limits)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    new_axes = dict(zip([axis for axis in range(x.ndim) if axis not in dropped], numbers.offset_dims))
    return _with_blocks_of(x, data, scale, new_axes)


@_moves("pad")
def _pad(eqn: JaxprEqn, x: ScaledArray, padding: Any) -> ScaledArray | None:
    padded = {axis for axis, config in enumerate(eqn.params["padding_config"]) if any(config)}
    if not is_zero(padding) or padded & x.layout.varying:
        return None
    return assemble(bind(eqn, [x.data, jnp.zeros((), x.dtype)])[0], x.scale, x.layout)
