"""The product of a tall matrix with its own transpose, of which only about half needs computing."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import internal_primitive
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.reductions import combining
from outsize.tiling.rules import MULTIPLY_ADD, Factor, Flow, Kind, TileContext, Tiling, rule

_MOST_BANDS, _THINNEST_BAND = 8, 32


def bands(side: int) -> list[tuple[int, int]]:
    """The first and last rows of each band of the result."""
    height = -(-side // (_MOST_BANDS * _THINNEST_BAND)) * _THINNEST_BAND
    return [(first, min(first + height, side)) for first in range(0, side, height)]


def _band_types(x: ShapedArray, *, axis: int, precision: lax.PrecisionLike) -> list[ShapedArray]:
    side = x.shape[1 - axis]
    return [ShapedArray((last - first, side - first), x.dtype) for first, last in bands(side)]


# Bands of rows of the product along ``axis``, each from the diagonal to the right edge.
upper_bands_p = internal_primitive("upper_bands", _band_types, several=True)


def _untransposed(value: Value, axis: int) -> tuple[Value, int]:
    if value.node and value.node.name == "transpose":
        return _untransposed(value.node.inputs[0], value.node.params["permutation"][axis])
    return value, axis


@rewrite("dot_general")
def gram(node: Node, context: RewriteContext) -> Proposal:
    """On a CPU, `x.T @ x` of a tall `x` computes the upper half and mirrors it."""
    (summed, batch), result = node.params["dimension_numbers"], node.outputs[0]
    if any(batch) or len(summed[0]) != 1 or any(value.ndim != 2 for value in node.inputs):
        return None
    left, right = (_untransposed(value, axis) for value, (axis,) in zip(node.inputs, summed))
    matrix, side = left[0], result.shape[0]
    if left != right or not context.is_large(matrix.nbytes):
        return None
    if not (matrix.dtype == result.dtype and result.dtype in (np.float32, np.float64)):
        return Declined("it is not all in float32 or float64")
    if context.machine.platform != "cpu" or side < 4 * _THINNEST_BAND:
        return Declined("bands this thin would be slower here")
    if result.nbytes > context.machine.untiled:
        return Declined("the bands are not tiled, and are too large to be held whole")
    chosen = int(node.inputs[1] is matrix)

    def product(*operands: Array) -> Array:
        parts = upper_bands_p.bind(
            operands[chosen], axis=summed[chosen][0], precision=node.params["precision"]
        )
        upper = jnp.concatenate([jnp.pad(band, [(0, 0), (side - band.shape[1], 0)]) for band in parts])
        return jnp.where(jnp.tri(side, dtype=bool), upper.T, upper)

    spared = result.size - sum((last - first) * (side - first) for first, last in bands(side))
    return Replacement(
        product, saving=context.machine.seconds(operations=MULTIPLY_ADD * spared * matrix.size / side)
    )


@rule("upper_bands")
def upper_bands(node: Node) -> Tiling:
    matrix, axis = node.inputs[0], node.params["axis"]
    side, numbers = matrix.shape[1 - axis], (((axis,), (axis,)), ((), ()))

    def emit(tile: TileContext, x: Array) -> list[Array]:
        x = tile.masked(x, 0, [axis], 0)
        return [
            lax.dot_general(
                lax.slice_in_dim(x, first, last, axis=1 - axis),
                lax.slice_in_dim(x, first, side, axis=1 - axis),
                numbers,
                node.params["precision"],
            )
            for first, last in bands(side)
        ]

    return Tiling(
        [Factor(matrix.shape[axis], Kind.REDUCED)],
        [[0 if each == axis else None for each in range(2)]],
        [[None, None]] * len(node.outputs),
        emit,
        combining("sum", emit, matrix.dtype),
        cost=MULTIPLY_ADD * sum(value.size for value in node.outputs),
        workspace=0.125,
        flow=Flow.SUMS,
    )
