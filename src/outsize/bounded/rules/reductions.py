"""Reductions, contractions and sorts: the padding takes a value that changes nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, common, without
from outsize.bounded.rules.slotwise import aligned, batched
from outsize.bounded.symbols import shape_of
from outsize.ir.interpreter import bind, source_line
from outsize.tiling.reductions import COMBINERS, neutral


def _neutralised(x: Padded, combiner: str, axes: Sequence[int]) -> Any:
    """The data, with the element that ``combiner`` ignores in the padding of ``axes``."""
    fill = neutral(combiner, x.dtype)
    if combiner in ("max", "min") and jnp.issubdtype(x.dtype, jnp.complexfloating):
        fill = np.asarray(complex(fill.real, fill.real), x.dtype)  # The imaginary part breaks ties.
    return x.masked(fill, axes).data


def _check_not_empty(padding: Padding, eqn: JaxprEqn, x: Padded) -> None:
    for axis in set(eqn.params["axes"]).intersection(x.dynamic_axes):
        padding.check(
            x.layouts[axis].count > 0,
            f"{eqn.primitive.name} at {padding.line} was given an empty selection, for which it has no "
            "answer. Give max or min an initial= value, or test the size with lax.cond.",
        )


def _has_initial(padding: Padding, eqn: JaxprEqn) -> bool:
    """Whether this is ``jnp.max(x, initial=...)``, which is a reduction and a ``max`` from one call."""
    return any(
        eqn.primitive.name == f"reduce_{consumer.primitive.name}"
        and source_line(consumer) == source_line(eqn)
        for consumer in padding.consumers.get(eqn.outvars[0], [])
    )


@Padding.rule(*(f"reduce_{name}" for name in COMBINERS))
def _reduce(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    combiner, axes = eqn.primitive.name.removeprefix("reduce_"), eqn.params["axes"]
    if combiner in ("max", "min") and not _has_initial(padding, eqn):
        _check_not_empty(padding, eqn, x)
    return Padded(bind(eqn, [_neutralised(x, combiner, axes)])[0], without(x.layouts, axes))


@Padding.rule("reduce")
def _custom_reduce(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    axes, half = eqn.params["dimensions"], len(operands) // 2
    arrays, layouts = aligned(operands[:half], shape_of(eqn.invars[0]))
    identities = [x.data for x in operands[half:]]
    inputs = [x.masked(identity, axes).data for x, identity in zip(arrays, identities)]
    return [Padded(data, without(layouts, axes)) for data in bind(eqn, inputs + identities)]


@Padding.rule("argmax", "argmin")
def _search(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    (axis,) = eqn.params["axes"]
    _check_not_empty(padding, eqn, x)
    if not x.layouts[axis].slots:
        return Padded.zeros(without(x.layouts, [axis]), eqn.params["index_dtype"])
    (index,) = bind(eqn, [_neutralised(x, eqn.primitive.name.removeprefix("arg"), [axis])])
    if not x.layouts[axis].is_packed:
        # Padding wins only if everything ties, and then it is the first slot: position 0 is right.
        earlier = lax.broadcasted_iota(index.dtype, x.data.shape, axis) < jnp.expand_dims(index, axis)
        index = jnp.sum(earlier & x.valid([axis]), axis, dtype=index.dtype)
    return Padded(index, without(x.layouts, [axis]))


@Padding.rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    combiner, axes = eqn.primitive.name.removeprefix("cum"), [eqn.params["axis"]]
    (data,) = bind(eqn, [_neutralised(x, "max" if combiner == "logsumexp" else combiner, axes)])
    return Padded(data, x.layouts).gated(axes)


@Padding.rule("sort")
def _sort(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    axis = eqn.params["dimension"]
    arrays, layouts = aligned(operands, shape_of(eqn.invars[0]))
    inputs = [x.data for x in arrays]
    if not layouts[axis].is_dynamic:
        return [Padded(data, layouts) for data in bind(eqn, inputs)]
    # A key of its own sends the padding last: no value could, since NaN sorts after infinity.
    _, *results = bind(eqn, [~arrays[0].valid([axis]), *inputs], num_keys=eqn.params["num_keys"] + 1)
    return [arrays[0].with_axis(axis, layouts[axis].compacted(), data) for data in results]


@Padding.rule("top_k")
def _top_k(padding: Padding, eqn: JaxprEqn, x: Padded) -> list[Padded]:
    axis, k = eqn.params["axis"], eqn.params["k"]
    source = x.layouts[axis]
    if not source.is_dynamic and not is_symbolic_dim(k):
        return batched(padding, eqn, x)
    best = padding.packed(k)
    message = f"top_k at {padding.line} asks for more entries than the {{size}} that there are."
    padding.check(best.count <= source.count, message, source.count)
    # Packed, the padding loses every tie.
    x = x.moved(axis, SlotLayout.packed(source.dim, max(source.slots, best.slots), source.count))
    results = bind(eqn, [_neutralised(x, "max", [axis])], k=best.slots)
    return [x.with_axis(axis, best, data) for data in results]


def _paired(
    lhs: Padded, rhs: Padded, lhs_axes: Sequence[int], rhs_axes: Sequence[int]
) -> tuple[Padded, Padded]:
    for left, right in zip(lhs_axes, rhs_axes):
        if lhs.layouts[left].is_dynamic:
            layout = common([lhs.layouts[left], rhs.layouts[right]])
            lhs, rhs = lhs.moved(left, layout), rhs.moved(right, layout)
    # Free axes too: the gradient contracts over them.
    return lhs.masked(), rhs.masked()


@Padding.rule("dot_general")
def _dot_general(padding: Padding, eqn: JaxprEqn, lhs: Padded, rhs: Padded) -> Padded:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    lhs_axes, rhs_axes = (*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch)
    lhs, rhs = _paired(lhs, rhs, lhs_axes, rhs_axes)
    batch = tuple(lhs.layouts[axis] for axis in lhs_batch)
    layouts = batch + without(lhs.layouts, lhs_axes) + without(rhs.layouts, rhs_axes)
    return Padded(bind(eqn, [lhs.data, rhs.data])[0], layouts).gated()


@Padding.rule("conv_general_dilated")
def _convolution(padding: Padding, eqn: JaxprEqn, lhs: Padded, rhs: Padded) -> Padded:
    lhs_spec, rhs_spec, out_spec = eqn.params["dimension_numbers"]
    is_grouped = eqn.params["feature_group_count"] != 1, eqn.params["batch_group_count"] != 1
    split_by_groups = [axis for axis, grouped in zip(lhs_spec[1::-1], is_grouped) if grouped]
    if (
        set(rhs.dynamic_axes) - {rhs_spec[1]}
        or set(lhs.dynamic_axes).intersection(split_by_groups)
        or any(map(is_symbolic_dim, jax.tree.leaves(eqn.params["padding"])))
    ):
        padding.refuse(eqn, "needs a kernel, groups and padding of static sizes")
    lhs, rhs = _paired(lhs.compacted(lhs_spec[2:]), rhs, lhs_spec[1:2], rhs_spec[1:2])
    (data,) = bind(eqn, [lhs.data, rhs.data])
    layouts = [
        SlotLayout.packed(dim, slots, padding.packed(dim).count)
        for dim, slots in zip(shape_of(eqn.outvars[0]), data.shape)
    ]
    layouts[out_spec[0]] = lhs.layouts[lhs_spec[0]] if not is_grouped[1] else layouts[out_spec[0]]
    return Padded(data, tuple(layouts)).gated()
