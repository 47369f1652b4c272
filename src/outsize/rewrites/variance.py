"""A variance in the same pass as its mean."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import internal_primitive
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.reductions import reducing
from outsize.tiling.rules import ARITHMETIC, Flow, Reduction, TileContext, Tiling, rule

# The sum of squared deviations from the mean along ``axes``.
deviations_p = internal_primitive(
    "deviations",
    lambda x, *, axes: ShapedArray(tuple(n for a, n in enumerate(x.shape) if a not in axes), x.dtype),
)


@rewrite("reduce_sum")
def variance(node: Node, context: RewriteContext) -> Proposal:
    # `sum((x - mean(x)) ** 2)` becomes a reduction of `x` alone, which need not wait for the mean.
    axes, difference = tuple(node.params["axes"]), _squared(node.inputs[0])
    if not (difference and difference.name == "sub" and _is_mean(difference.inputs, axes)):
        return None
    x = difference.inputs[0]
    if x.dtype not in (np.float32, np.float64):
        return Declined(f"{x.dtype} is neither float32 nor float64")
    if context.fits:
        return Declined("the program runs as one kernel")
    return Replacement(lambda x: deviations_p.bind(x, axes=axes), [x], context.machine.seconds(read=x.nbytes))


def _squared(value: Value) -> Node | None:
    node = value.node
    if node is None:
        return None
    is_square = node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)
    return node.inputs[0].node if is_square or (node.name == "mul" and len(set(node.inputs)) == 1) else None


def _is_mean(pair: Sequence[Value], axes: Sequence[int]) -> bool:
    """Whether the second value is the mean of the first."""
    x, mean = pair
    count, divisors = math.prod(x.shape[axis] for axis in axes), []
    if count < 2 or mean.shape not in ((), tuple(1 if a in axes else n for a, n in enumerate(x.shape))):
        return False
    while (node := mean.node) and node.inputs and node.inputs[0].size == mean.size:
        order = node.params.get("broadcast_dimensions", ())
        if node.name == "div":
            divisors.append(node.inputs[1].literal)
        elif node.name not in ("broadcast_in_dim", "reshape") or list(order) != sorted(order):
            break
        mean = node.inputs[0]
    is_sum = node is not None and node.name == "reduce_sum" and node.inputs[0] is x
    return bool(is_sum and node and tuple(node.params["axes"]) == axes and divisors == [x.dtype.type(count)])


@rule("deviations")
def deviations(node: Node) -> Tiling:
    axes = node.params["axes"]

    # The mean is held as a pivot and what is left of it, or data far from zero would lose digits.
    def partial(tile: TileContext, x: Array) -> list[Array]:
        inside = tile.coords.inside(x.shape, tile.bounds(0, axes))
        whole_count = jnp.asarray(math.prod(x.shape[axis] for axis in axes), x.dtype)
        count = whole_count if inside is None else inside.sum(axes, x.dtype)
        divisor = jnp.maximum(count, 1)
        if inside is None:  # the mean of a part is near enough: taking it away cancels at most five bits
            longest = max(axes, key=x.shape.__getitem__)
            pivot = lax.slice_in_dim(x, 0, -(-x.shape[longest] // 32), axis=longest).mean(axes)
        else:
            pivot = tile.masked(x, 0, axes, 0).sum(axes) / divisor
        centred = tile.masked(x - jnp.expand_dims(pivot, axes), 0, axes, 0)
        rest = centred.sum(axes) / divisor
        return [jnp.maximum(jnp.square(centred).sum(axes) - count * rest * rest, 0), pivot, rest, count]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        count = lower[3] + higher[3]
        share = higher[3] / jnp.maximum(count, 1)
        pivot = jnp.where(lower[3] > 0, lower[1], higher[1])
        gap = (higher[1] - pivot) + (higher[2] - lower[2])
        return [lower[0] + higher[0] + (gap * share) * (gap * lower[3]), pivot, lower[2] + gap * share, count]

    def emit(tile: TileContext, x: Array) -> list[Array]:
        return [jnp.square(x - x.mean(axes, keepdims=True)).sum(axes)]

    return reducing(
        node,
        axes,
        emit=emit,
        reduction=Reduction(partial, merge, 4),
        cost=4 * ARITHMETIC,
        workspace=0.5,
        flow=Flow.SUMS,
    )
