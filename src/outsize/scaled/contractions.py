"""Matmuls and convolutions: narrow operands, float32 accumulation, and the scales applied afterwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from outsize.ir.interpreter import bind
from outsize.scaled.array import ScaledArray
from outsize.scaled.exponents import ScaleFactor, factor, multiplied
from outsize.scaled.formats import in_whole_bytes, is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.layout import measured_over, split_blocks
from outsize.scaled.movement import unblocked
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import straight_through
from outsize.scaled.values import (
    Ancestry,
    ScaledValue,
    ancestry_of,
    as_operand,
    narrow,
    result_type,
    wide,
    wide_dtype,
)
from outsize.tiling import widening

# A product this long with an operand this thin costs only the reading of its other operand.
_LONG, _THIN = 1024, 32
# Sums per block may always take this many elements, and otherwise as many as the larger operand.
_FEW_PARTIAL_SUMS = 1 << 22
# A scale is at most this many powers of two below the values that it was measured from.
_HEADROOM = 16


@dataclass(frozen=True)
class _Side:
    """One operand of a contraction, and the part that each of its axes plays."""

    value: Any
    summed: tuple[int, ...]
    batch: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def free(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.summed + self.batch)

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def varies_along(self, axes: Sequence[int]) -> bool:
        held = narrow(self.value)
        return held is not None and not held.layout.varying.isdisjoint(axes)

    def values(self) -> jax.Array:
        return jnp.asarray(wide(self.value), jnp.float32)


@dataclass(frozen=True)
class _Operand:
    """What a contraction is given, and the factors that its result then lacks."""

    data: jax.Array
    scale: jax.Array | None = None  # of the data's rank, and of size 1 along the summed axes
    gain: ScaleFactor | None = None


def _as_held(held: ScaledArray, gain: ScaleFactor | None = None) -> _Operand:
    held = unblocked(held, range(held.ndim))
    data = held.data.astype(in_whole_bytes(held.dtype))  # XLA multiplies no four-bit operands
    return _Operand(data, held.scale.reshape(held.layout.counts), gain)


def _unscaled_dtype(dtype: np.dtype) -> Any:
    """The narrowest dtype with float32's range and the precision of ``dtype``; it needs no measuring."""
    return jnp.float32 if dtype in (jnp.float16, jnp.float32) else jnp.bfloat16


def _prepared(scaler: Scaler, eqn: JaxprEqn, sides: Sequence[_Side], dtype: np.dtype) -> list[_Operand]:
    """Both operands, with scales that are constant along the sum."""

    def prepare(side: _Side, other: _Side, role: str) -> _Operand:
        if narrow(side.value) is not None and not side.varies_along(side.summed):
            return _as_held(side.value.narrow, side.value.gain)
        # The small values of one operand may meet the large ones of the other, so both keep their range.
        if side.varies_along(side.summed) or other.varies_along(other.summed):
            return _Operand(side.values().astype(_unscaled_dtype(dtype)))
        # Rounding would save nothing here, and measuring would cost a gradient a second pass over its data.
        long_and_thin = side.size(side.summed) > _LONG and side.size(side.free) <= _THIN
        if long_and_thin and narrow(other.value) is not None and eqn.primitive is lax.dot_general_p:
            return _Operand(side.values())
        # A scale for each row or column needs no pass over the whole operand, and costs the product nothing.
        return _as_held(scaler.round(side.value, dtype, measured_over(side.shape, side.summed), eqn, role))

    left, right = sides
    return [prepare(left, right, "left operand"), prepare(right, left, "right operand")]


def _rescale(product: jax.Array, scales: Sequence[Any], gains: Sequence[ScaleFactor | None]) -> jax.Array:
    factors = [gain for gain in gains if gain is not None] + [factor(s) for s in scales if s is not None]
    return multiplied(product, reduce(ScaleFactor.times, factors)) if factors else product


def _finish(
    scaler: Scaler, eqn: JaxprEqn, product: jax.Array, ancestry: Ancestry, *operands: Any
) -> ScaledValue:
    product = product.astype(wide_dtype(result_type(eqn)))
    if scaler.differentiable:
        product = straight_through(product, evaluate(eqn, operands)[0])
    return ScaledValue(ancestry, product)


@Scaler.rule("dot_general")
def _dot_general(scaler: Scaler, eqn: JaxprEqn, x: Any, y: Any) -> ScaledValue:
    summed, batch = eqn.params["dimension_numbers"]
    sides = [
        _Side(scaler.detached(as_operand(v)), tuple(s), tuple(b)) for v, s, b in zip((x, y), summed, batch)
    ]
    ancestry = ancestry_of(x, y)
    if ancestry is None or not all(is_float(s.value) for s in sides) or sides[0].size(sides[0].summed) < 2:
        return scaler.decline(eqn, x, y)
    product = _dot(scaler, eqn, sides, in_whole_bytes(ancestry.dtype), eqn.params["out_sharding"])
    return _finish(scaler, eqn, product, ancestry, x, y)


def _dot(scaler: Scaler, eqn: JaxprEqn, sides: list[_Side], dtype: np.dtype, sharding: Any) -> jax.Array:
    if (blocked := _in_blocks(sides)) is not None:
        with_blocks = sharding and sharding.update(spec=PartitionSpec(None, *sharding.spec))
        return _dot(scaler, eqn, blocked, dtype, with_blocks).sum(0)
    left, right = sides
    largest = max(sides, key=lambda side: (narrow(side.value) is not None, math.prod(side.shape)))
    if not largest.varies_along(largest.summed) or largest.varies_along(largest.free):
        lhs, rhs = _prepared(scaler, eqn, sides, dtype)
    elif largest is left:
        lhs, rhs = _folded(left, right, _unscaled_dtype(dtype))
    else:
        rhs, lhs = _folded(right, left, _unscaled_dtype(dtype))
    numbers = ((left.summed, right.summed), (left.batch, right.batch))
    data = [lhs.data, rhs.data]
    left_data, right_data = data if jax.default_backend() == "cpu" else widening.for_matmul(data, numbers)
    product = lax.dot_general(
        left_data, right_data, numbers, preferred_element_type=jnp.float32, out_sharding=sharding
    )
    scales = [
        _in_result(lhs.scale, left, 0, len(right.free)),
        _in_result(rhs.scale, right, len(left.free), 0),
    ]
    return _rescale(product, scales, [lhs.gain, rhs.gain])


def _in_result(scale: Any, side: _Side, before: int, after: int) -> Any:
    """An operand's scale with the result's axes, where its free axes lie between those of the other."""
    if scale is None:
        return None
    batch, free = ([scale.shape[axis] for axis in axes] for axes in (side.batch, side.free))
    return jnp.transpose(scale, side.batch + side.free + side.summed).reshape(
        batch + [1] * before + free + [1] * after
    )


def _folded(first: _Side, second: _Side, dtype: Any) -> list[_Operand]:
    """Move the scale of ``first``, which varies along the sum, into ``second``, which needs its range."""
    held = _as_held(first.value.narrow, first.value.gain)
    assert held.scale is not None
    partners = dict(zip(second.batch + second.summed, first.batch + first.summed))
    order = [partners[axis] for axis in sorted(partners)] + list(first.free)
    counts = [held.scale.shape[partners[a]] if a in partners else 1 for a in range(len(second.shape))]
    folded = multiplied(second.values(), factor(jnp.transpose(held.scale, order).reshape(counts), _HEADROOM))
    return [replace(held, scale=None), _Operand(folded.astype(dtype), gain=factor(1.0, -_HEADROOM))]


def _in_blocks(sides: list[_Side]) -> list[_Side] | None:
    """Both sides with the blocks along the sum as a new first batch axis, if their sums are few enough."""
    left, right = sides
    for side in sides:
        held = narrow(side.value)
        if held is None or held.block is None or held.layout.axis not in held.layout.varying & {*side.summed}:
            continue
        position = side.summed.index(held.layout.axis)
        partial_sums = held.layout.counts[held.layout.axis] * left.size(left.batch + left.free)
        room = max(_FEW_PARTIAL_SUMS, math.prod(left.shape), math.prod(right.shape))
        if partial_sums * right.size(right.free) <= room:
            return [_split_side(s, s.summed[position], held.block) for s in sides]
    return None


def _split_side(side: _Side, axis: int, block: int) -> _Side:
    held = narrow(side.value)
    value: Any
    if held is None:
        value = split_blocks(side.values(), axis, block)
    else:
        if (held.layout.axis, held.block) != (axis, block):
            held = unblocked(held, range(held.ndim))
        scale = held.scale.reshape(held.layout.counts)
        per_element = held.block is None and axis in held.layout.varying
        scale = split_blocks(scale, axis, block) if per_element else jnp.expand_dims(scale, axis + 1)
        values = None if side.value.wide is None else split_blocks(side.value.wide, axis, block)
        value = replace(
            side.value, wide=values, narrow=ScaledArray(split_blocks(held.data, axis, block), scale)
        )
    summed, batch = (tuple(a + (a >= axis) for a in axes) for axes in (side.summed, side.batch))
    return _Side(value, summed, (axis, *batch))


@Scaler.rule("conv_general_dilated")
def _convolution(scaler: Scaler, eqn: JaxprEqn, x: Any, y: Any) -> ScaledValue:
    ancestry = ancestry_of(x, y)
    if ancestry is None or not is_float(eqn.invars[0].aval):
        return scaler.decline(eqn, x, y)
    # Each spec starts with the axis that reaches the result: the examples, and the output features.
    image_spec, kernel_spec, result_spec = eqn.params["dimension_numbers"]
    image_summed = image_spec[1:] if eqn.params["batch_group_count"] == 1 else image_spec
    sides = _Side(scaler.detached(x), image_summed), _Side(scaler.detached(y), kernel_spec[1:])
    operands = _prepared(scaler, eqn, sides, in_whole_bytes(ancestry.dtype))
    dtype = _common_dtype(*(operand.data.dtype for operand in operands))
    data = [operand.data.astype(dtype) for operand in operands]
    if jax.default_backend() != "cpu":
        data = list(widening.to_common_float(data))
    [product] = bind(eqn, data, precision=None, preferred_element_type=np.dtype(jnp.float32))
    scales = [
        operand.scale.reshape([operand.scale.size if a == axis else 1 for a in range(product.ndim)])
        for operand, axis in zip(operands, result_spec)
        if operand.scale is not None
    ]
    return _finish(scaler, eqn, _rescale(product, scales, [o.gain for o in operands]), ancestry, x, y)


def _common_dtype(a: np.dtype, b: np.dtype) -> Any:
    """The narrowest dtype that holds both exactly; a convolution, unlike a matmul, takes only one."""
    if a == b or a.itemsize != b.itemsize:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return jnp.bfloat16 if a.itemsize == 1 else jnp.float32
