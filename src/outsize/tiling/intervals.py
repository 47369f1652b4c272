"""Bounds on the elements of a mask in one block, from a few operations on scalars.

For ``rows >= columns``, the rows lie in one interval and the columns in another. If the last row comes before
the first column, the mask is false throughout. Bounds may be too wide, and are never too narrow.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import DType
from outsize.tiling.blocks import RELABELLING, BlockOp, Part
from outsize.tiling.coords import TileCoords


class Interval(NamedTuple):
    """The least and the greatest element. For floats, both are NaN if any element may be."""

    low: Array
    high: Array


def _not(a: Interval) -> Interval:
    return Interval(~a.high, ~a.low)


def _less(a: Interval, b: Interval) -> Interval:
    return Interval(a.high < b.low, ~(a.low >= b.high))


def _at_most(a: Interval, b: Interval) -> Interval:
    return Interval(a.high <= b.low, ~(a.low > b.high))


def _both(a: Interval, b: Interval) -> Interval:
    return Interval(a.low & b.low, a.high & b.high)


def _equal(a: Interval, b: Interval) -> Interval:
    return _both(_at_most(a, b), _at_most(b, a))


def _anything(dtype: DType) -> Interval:
    if jnp.issubdtype(dtype, jnp.integer):
        return Interval(*(jnp.asarray(end, dtype) for end in (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)))
    return Interval(
        *(jnp.asarray(end, dtype) for end in ((False, True) if dtype == np.bool_ else (np.nan,) * 2))
    )


def _unless(is_unsafe: Array, bounds: Interval) -> Interval:
    return Interval(*(jnp.where(is_unsafe, a, b) for a, b in zip(_anything(bounds.low.dtype), bounds)))


def _at_corners(operation: Callable[[Array, Array], Array], a: Interval, b: Interval) -> Interval:
    """Bound a sum, a difference or a product, unless it may wrap around or meet an infinity."""
    corners = [operation(x, y) for x in a for y in b]
    dtype = corners[0].dtype
    if jnp.issubdtype(dtype, jnp.integer):
        rough = [operation(x.astype(np.float32), y.astype(np.float32)) for x in a for y in b]
        wraps = [abs(x - y.astype(np.float32)) > jnp.iinfo(dtype).max / 2 for x, y in zip(rough, corners)]
    else:
        wraps = [~jnp.isfinite(corner) for corner in corners]
    ends = (functools.reduce(extreme, corners) for extreme in (lax.min, lax.max))
    return _unless(functools.reduce(lax.bitwise_or, wraps), Interval(*ends))


def _negated(a: Interval) -> Interval:
    zero = jnp.zeros_like(a.low)
    return _at_corners(lax.sub, Interval(zero, zero), a)


def _magnitude(a: Interval) -> Interval:
    other = _negated(a)
    bounds = Interval(jnp.maximum(lax.max(a.low, other.low), 0), lax.max(a.high, other.high))
    return _unless(other.low != -a.high, bounds)  # the least integer is its own magnitude


def _chosen(which: Interval, a: Interval, b: Interval) -> Interval:
    return Interval(
        *(
            jnp.where(which.low, y, jnp.where(which.high, extreme(x, y), x))
            for extreme, x, y in zip((lax.min, lax.max), a, b)
        )
    )


_OF_MASKS: dict[str, Callable[..., Interval]] = {  # for a first operand of booleans
    "and": _both,
    "not": _not,
    "or": lambda a, b: _not(_both(_not(a), _not(b))),
    "select_n": _chosen,
}
_OF_NUMBERS: dict[str, Callable[..., Interval]] = {
    "abs": _magnitude,
    "add": functools.partial(_at_corners, lax.add),
    "eq": _equal,
    "ge": lambda a, b: _at_most(b, a),
    "gt": lambda a, b: _less(b, a),
    "le": _at_most,
    "lt": _less,
    "mul": functools.partial(_at_corners, lax.mul),
    "ne": lambda a, b: _not(_equal(a, b)),
    "neg": _negated,
    "sub": functools.partial(_at_corners, lax.sub),
}


def _rule(op: BlockOp) -> Callable[..., Interval] | None:
    name, first, result = op.node.name, op.node.inputs[0].dtype, op.node.outputs[0].dtype
    if name in RELABELLING or (name == "convert_element_type" and first == result):
        return lambda a: a
    if name == "convert_element_type" and first == np.bool_:
        return lambda a: Interval(a.low.astype(result), a.high.astype(result))
    if name == "convert_element_type" and result == np.bool_:
        return lambda a: _not(_equal(a, Interval(*[jnp.zeros((), first)] * 2)))
    return (_OF_MASKS if first == np.bool_ else _OF_NUMBERS).get(name)


def _is_ordered(dtype: DType) -> bool:
    """Arithmetic in narrower floats is left out, since XLA may or may not round it."""
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer) or dtype in (np.float32, np.float64)


def can_bound(part: Part, makers: Mapping[Part, BlockOp]) -> bool:
    """Return True if `bounds_of` may know more of a part than its dtype."""
    op = makers.get(part)
    if not _is_ordered(part.value.dtype):
        return False
    if op is None or op.node.name == "iota":
        return True
    parts = op.operands
    return bool(parts and _rule(op)) and (any if parts[0].value.dtype == np.bool_ else all)(
        can_bound(operand, makers) for operand in parts
    )


def bounds_of(
    part: Part, makers: Mapping[Part, BlockOp], coords: TileCoords, inputs: Mapping[Part, Array]
) -> Interval:
    """Return bounds on a part in one block, given the blocks of the ``inputs`` that it is made from."""
    op, dtype = makers.get(part), part.value.dtype
    if not can_bound(part, makers):
        return _anything(dtype)
    if op is None:
        x = inputs[part] if part.value.literal is None else jnp.asarray(part.value.literal)
        return _unless(jnp.isnan(x).any(), Interval(x.min(), x.max()))
    if op.node.name == "iota":
        span = op.domain[op.node.params["dimension"]]
        first = jnp.asarray(coords.start(span))
        return Interval(first.astype(dtype), (first + coords.size(span) - 1).astype(dtype))
    rule = _rule(op)
    assert rule
    return rule(*(bounds_of(operand, makers, coords, inputs) for operand in op.operands))
