"""A weighted sum of exponentials that finds its own shift, and so need not wait for a maximum."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import Node
from outsize.ir.primitives import internal_primitive
from outsize.tiling import widening
from outsize.tiling.reductions import accumulator_dtype
from outsize.tiling.rules import (
    ARITHMETIC,
    MULTIPLY_ADD,
    TRANSCENDENTAL,
    Factor,
    Flow,
    Kind,
    Reduction,
    TileContext,
    Tiling,
    rule,
)

# For each axis of the values, the axis of the exponents that it runs along. With None it is free.
Pairing = tuple[int | None, ...]


def _types(
    x: ShapedArray, *others: ShapedArray, axes: Sequence[int], pairing: Pairing | None, **_: object
) -> list[ShapedArray]:
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    free = [n for n, axis in zip(others[-1].shape, pairing or ()) if axis is None]
    return [ShapedArray(tuple(shape), accumulator_dtype(x.dtype)) for shape in (kept + free, kept)]


# The operands are `x`, a positive scalar `rate`, `weights` if `is_weighted`, and `values` if there is a
# `pairing`. It gives the sum of `exp(rate * (x - peak)) * weights * values` along `axes`, with the free axes
# of `values` last, and `peak`, the maximum of `x`. Where the peak is not finite, nothing is subtracted.
exp_sum_p = internal_primitive("exp_sum", _types, several=True)


def _shift(peak: Array) -> Array:
    return jnp.where(jnp.isfinite(peak), peak, 0)


def with_axes(x: Array, ndim: int) -> Array:
    """Append axes of length 1, up to ``ndim``."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


@rule("exp_sum")
def exp_sum(node: Node) -> Tiling:
    axes, pairing, is_weighted = (node.params[name] for name in ("axes", "pairing", "is_weighted"))
    shape, total = node.inputs[0].shape, node.outputs[0]
    every = range(len(shape))
    kept = [axis for axis in every if axis not in axes]

    def partial(tile: TileContext, x: Array, rate: Array, *others: Array) -> list[Array]:
        x, rate = tile.masked(x.astype(total.dtype), 0, axes, -np.inf), rate.astype(total.dtype)
        peak = x.max(axes)
        terms = jnp.exp(rate * (x - jnp.expand_dims(_shift(peak), axes)))
        if is_weighted:
            terms = tile.masked(terms * others[0], 0, axes, 0)
        if pairing is None:
            return [terms.sum(axes), peak, rate]
        summed = [pairing.index(axis) for axis in axes]
        values = tile.masked(others[-1], len(node.inputs) - 1, summed, 0)
        return [_product(terms, values, axes, pairing, node.params["precision"]), peak, rate]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        peak, rate = lax.max(lower[1], higher[1]), lower[2]

        def rescaled(part: Array, own: Array) -> Array:
            factor = jnp.where(own == peak, 1, jnp.exp(rate * (own - _shift(peak))))
            return part * with_axes(factor, part.ndim)

        return [rescaled(*lower[:2]) + rescaled(*higher[:2]), peak, rate]

    free = total.shape[len(kept) :]
    return Tiling(
        [Factor(n, Kind.REDUCED if axis in axes else Kind.PARALLEL) for axis, n in enumerate(shape)],
        [every, [], *[every] * is_weighted, *([] if pairing is None else [pairing])],
        [[*kept, *[None] * len(free)], kept],
        lambda tile, *operands: partial(tile, *operands)[:2],
        Reduction(partial, merge),
        cost=TRANSCENDENTAL + 3 * ARITHMETIC + MULTIPLY_ADD * math.prod(free),
        workspace=0.5,
        flow=Flow.SUMS,
    )


def _product(
    terms: Array, values: Array, axes: Sequence[int], pairing: Pairing, precision: lax.PrecisionLike
) -> Array:
    kept = [axis for axis in range(terms.ndim) if axis not in axes]
    batch = [axis for axis in kept if axis in pairing]
    numbers = (axes, list(map(pairing.index, axes))), (batch, list(map(pairing.index, batch)))

    def dot(left: Array, right: Array) -> Array:
        return lax.dot_general(left, right, numbers, precision, preferred_element_type=terms.dtype)

    sides = terms.astype(values.dtype), values
    made = widening.on_any_platform(dot, sides, terms.dtype, lambda s: widening.for_matmul(s, numbers))
    order = batch + [axis for axis in kept if axis not in batch]
    return made.transpose([*map(order.index, kept), *range(len(kept), made.ndim)])
