"""Primitives that rearrange axes. They rearrange the masks too, and so rarely move an entry."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, common, slots_of, without
from outsize.bounded.rules.slices import window
from outsize.bounded.rules.slotwise import aligned
from outsize.bounded.symbols import Dim, shape_of
from outsize.ir.interpreter import bind


def _dims(layouts: Sequence[SlotLayout]) -> list[Dim]:
    return [layout.dim for layout in layouts]


@Padding.rule("broadcast_in_dim")
def _broadcast_in_dim(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    kept = {eqn.params["broadcast_dimensions"][axis]: x.layouts[axis] for axis in x.dynamic_axes}
    layouts = tuple(kept.get(axis, new) for axis, new in enumerate(padding.layouts(eqn.params["shape"])))
    result = Padded(bind(eqn, [x.data], shape=slots_of(layouts))[0], layouts)
    return result.gated([axis for axis in result.dynamic_axes if axis not in kept])


@Padding.rule("iota")
def _iota(padding: Padding, eqn: JaxprEqn) -> Padded:
    layouts, axis = padding.layouts(eqn.params["shape"]), eqn.params["dimension"]
    positions = layouts[axis].positions().astype(eqn.params["dtype"])
    return Padded(lax.broadcast_in_dim(positions, slots_of(layouts), (axis,)), layouts)


@Padding.rule("empty")
def _empty(padding: Padding, eqn: JaxprEqn) -> Padded:
    aval: Any = eqn.outvars[0].aval
    return Padded.zeros(padding.layouts(aval.shape), aval.dtype)


@Padding.rule("transpose")
def _transpose(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    return _permuted(x, eqn.params["permutation"])


def _permuted(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(lax.transpose(x.data, order), tuple(x.layouts[axis] for axis in order))


@Padding.rule("squeeze")
def _squeeze(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    return Padded(bind(eqn, [x.data])[0], without(x.layouts, eqn.params["dimensions"]))


@Padding.rule("rev")
def _rev(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    axes = eqn.params["dimensions"]
    layouts = tuple(each.reversed() if axis in axes else each for axis, each in enumerate(x.layouts))
    return Padded(bind(eqn, [x.data])[0], layouts)


def _groups(old: Sequence[Dim], new: Sequence[Dim]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that a reshape turns into one another."""
    old_start = new_start = 0
    for old_stop, new_stop in itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)):
        if math.prod(old[:old_stop]) == math.prod(new[:new_stop]):
            yield slice(old_start, old_stop), slice(new_start, new_stop)
            old_start, new_start = old_stop, new_stop


@Padding.rule("reshape")
def _reshape(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    shape = eqn.params["new_sizes"]
    if 0 in shape:
        return Padded.zeros(padding.layouts(shape), x.dtype)
    if eqn.params["dimensions"] is not None:
        x = _permuted(x, eqn.params["dimensions"])
    old, new = [layout for layout in x.layouts if layout.dim != 1], [dim for dim in shape if dim != 1]
    sources: list[SlotLayout] = []
    targets: list[tuple[SlotLayout, ...]] = []
    for old_axes, new_axes in _groups(_dims(old), new):
        source, dims = SlotLayout.merged(old[old_axes]), new[new_axes]
        sources.append(source)
        if len(dims) == 1:
            targets.append((source,))
        elif source.kind == "merged" and _dims(source.parts) == dims:
            targets.append(source.parts)
        else:
            targets.append(padding.layouts(dims))
    flat = Padded(lax.reshape(x.data, slots_of(sources)), tuple(sources))
    data = flat.arranged([SlotLayout.merged(parts) for parts in targets]).data
    remaining = itertools.chain.from_iterable(targets)
    layouts = tuple(SlotLayout.static(1) if dim == 1 else next(remaining) for dim in shape)
    return Padded(lax.reshape(data, slots_of(layouts)), layouts)


@Padding.rule("tile")
def _tile(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    copies = padding.layouts(eqn.params["reps"])
    pairs = tuple(itertools.chain.from_iterable(zip(copies, x.layouts)))
    data = lax.broadcast_in_dim(x.data, slots_of(pairs), range(1, len(pairs), 2))
    data = Padded(data, pairs).gated(range(0, len(pairs), 2)).data
    layouts = tuple(
        own if count.dim == 1 else SlotLayout.merged([count, own]) for count, own in zip(copies, x.layouts)
    )
    return Padded(lax.reshape(data, slots_of(layouts)), layouts)


@Padding.rule("concatenate")
def _concatenate(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Padded:
    axis = eqn.params["dimension"]
    parts = [x.layouts[axis] for x in operands]
    shared = [common(each) for each in zip(*(x.layouts for x in operands))]
    arrays = [x.arranged([*shared[:axis], x.layouts[axis], *shared[axis + 1 :]]) for x in operands]
    joined = SlotLayout.joined(parts)
    if any(padding.extent(part.dim)[0] < 0 for part in parts):
        padding.check(
            joined.count == padding.packed(joined.dim).count,
            f"The concatenation at {padding.line} takes a slice of an empty selection, whose size JAX "
            "worked out as if it were not empty. Test the size with lax.cond first.",
        )
    result = arrays[0].with_axis(axis, joined, bind(eqn, [x.data for x in arrays])[0])
    # The sizes may cancel, as in those of x[:n] and x[n:].
    return result.moved(axis, SlotLayout.static(joined.dim)) if isinstance(joined.dim, int) else result


@Padding.rule("split")
def _split(padding: Padding, eqn: JaxprEqn, x: Padded) -> list[Padded]:
    axis, dims = eqn.params["axis"], [shape_of(var)[eqn.params["axis"]] for var in eqn.outvars]
    whole = x.layouts[axis]
    if whole.kind == "joined" and _dims(whole.parts) == dims:
        pieces = lax.split(x.data, slots_of(whole.parts), axis)
        return [x.with_axis(axis, part, data) for part, data in zip(whole.parts, pieces)]
    starts = itertools.accumulate(dims, initial=0)
    return [window(padding, x, axis, padding.value(start), dim) for start, dim in zip(starts, dims)]


@Padding.rule("stack")
def _stack(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Padded:
    axis = eqn.params["axis"]
    arrays, layouts = aligned(operands, shape_of(eqn.invars[0]))
    data = jnp.stack([x.data for x in arrays], axis)
    return Padded(data, (*layouts[:axis], SlotLayout.static(len(arrays)), *layouts[axis:]))


@Padding.rule("unstack")
def _unstack(padding: Padding, eqn: JaxprEqn, x: Padded) -> list[Any]:
    return [Padded(data, without(x.layouts, [eqn.params["axis"]])) for data in bind(eqn, [x.data])]
