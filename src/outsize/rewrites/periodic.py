"""Rolls by a few places, and periodic padding, as the one node that lets a tile's rim wrap round."""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from outsize.ir.graph import Node, Replacement, Value
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.edges import is_thin
from outsize.tiling.periodic import wrap_p


def _range_of(part: Value, axis: int) -> tuple[Value, int]:
    """Return the array of which a value is a range along ``axis``, perhaps itself, and the range's start."""
    node = part.node
    if node and node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
        (whole,) = node.inputs
        if all(a == axis or n == m for a, (n, m) in enumerate(zip(part.shape, whole.shape))):
            return whole, int(node.params["start_indices"][axis])
    return part, 0


def _as_wrap(parts: Sequence[Value], axis: int, context: RewriteContext) -> Replacement | None:
    """Match parts that follow each other round one array, for about one turn."""
    ranges = [_range_of(part, axis) for part in parts]
    x = ranges[0][0]
    if any(part is x for part in parts):
        ranges = [(x, 0) if part is x else found for part, found in zip(parts, ranges)]
    period, length = x.shape[axis], 0
    if not (period and context.is_large(x.nbytes)):
        return None
    low = (period // 2 - ranges[0][1]) % period - period // 2
    for part, (source, start) in zip(parts, ranges):
        if source is not x or (start + low - length) % period:
            return None
        length += part.shape[axis]
    if length < period or not is_thin(max(abs(low), abs(length - period - low)), period):
        return None
    return Replacement(functools.partial(wrap_p.bind, axis=axis, low=low, length=length), [x])


@rewrite("concatenate")
def periodic_edges(node: Node, context: RewriteContext) -> Proposal:
    return _as_wrap(node.inputs, node.params["dimension"], context)


def _padding(value: Value) -> tuple[int, int, int] | None:
    """Return the axis and the two widths, if a value is another with zeros added along one axis."""
    node = value.node
    if not (node and node.name == "pad" and node.inputs[1].literal == 0):
        return None
    match [(axis, *widths) for axis, widths in enumerate(node.params["padding_config"]) if any(widths)]:
        case [(axis, low, high, 0)]:
            return axis, low, high
    return None


@rewrite("add_any")
def transposed_roll(node: Node, context: RewriteContext) -> Proposal:
    # The gradient of a roll pads each of two parts to the whole length, and adds them, perhaps to a third.
    (left, right), others = node.inputs, []
    if left.node and left.node.name == "add_any":
        *others, left = left.node.inputs
    paddings = [
        (_padding(value), value.node.inputs[0]) for value in (left, right) if value.node and _padding(value)
    ]
    match sorted(paddings, key=lambda pair: pair[0] or ()):
        case [((axis, 0, high), first), ((same, low, 0), second)]:
            abut = axis == same and (low, high) == (first.shape[axis], second.shape[axis])
            rolled = _as_wrap([first, second], axis, context) if abut else None
        case _:
            return None
    if rolled is None or not others:
        return rolled

    def added(x: Array, other: Array) -> Array:
        return other + jax.tree.leaves(rolled.function(x))[0]

    return Replacement(added, [*(rolled.operands or ()), *others])
