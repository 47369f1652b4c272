"""Matrix products and factorisations."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir import compat
from outsize.ir.graph import DType, Node
from outsize.tiling import widening
from outsize.tiling.elementwise import decoded
from outsize.tiling.reductions import accumulator_dtype, combining
from outsize.tiling.rules import (
    MULTIPLY_ADD,
    TRANSCENDENTAL,
    Factor,
    Flow,
    Kind,
    TileContext,
    Tiling,
    batched,
    parallel,
    rule,
)


@rule("dot_general")
def dot(node: Node) -> Tiling:
    """Parallel along batch and free axes, reduced along contracted ones."""
    (contracted, batch), result = node.params["dimension_numbers"], node.outputs[0]
    free = iter(range(len(batch[0]), result.ndim))
    operands = []
    for side, value in enumerate(node.inputs):
        shared = {axis: i for i, axis in enumerate(batch[side])}
        shared.update({axis: result.ndim + i for i, axis in enumerate(contracted[side])})
        operands.append([shared[axis] if axis in shared else next(free) for axis in range(value.ndim)])
    factors = parallel(result.shape) + [Factor(node.inputs[0].shape[a], Kind.REDUCED) for a in contracted[0]]

    def product(tile: TileContext, sides: Sequence[Array], dtype: DType) -> Array:
        if compat.SMALL_DOTS_LACK_BF16 and node.params["precision"] is lax.DotAlgorithmPreset.BF16_BF16_F32:
            narrow = [decoded(x).astype(jnp.bfloat16) for x in sides]
            return tile.bind(*narrow, precision=None, preferred_element_type=np.dtype("f4"))[0].astype(dtype)
        bind = functools.partial(tile.bind, preferred_element_type=dtype)
        widen = functools.partial(widening.for_matmul, numbers=(contracted, batch))
        return widening.on_any_platform(bind, list(map(decoded, sides)), dtype, widen)[0]

    def partial(tile: TileContext, *sides: Array) -> list[Array]:
        masked = [tile.masked(x, side, contracted[side], 0) for side, x in enumerate(sides)]
        return [product(tile, masked, accumulator_dtype(result.dtype))]

    return Tiling(
        factors,
        operands,
        [range(result.ndim)],
        lambda tile, *sides: [product(tile, sides, result.dtype)],
        combining("sum", partial, result.dtype),
        cost=MULTIPLY_ADD,
        workspace=0.125,
        flow=Flow.SUMS,
    )


@rule(
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr",
    "schur", "svd", "symmetric_product", "tridiagonal",
)  # fmt: skip
def factorisation(node: Node) -> Tiling:
    """Parallel along batch axes; each matrix is whole."""
    rows, columns = node.inputs[0].shape[-2:]
    cost = 8 * MULTIPLY_ADD * rows * columns * min(rows, columns)
    workspace = 3 if node.name in ("eig", "eigh", "schur", "svd") else 0.5
    tiling = batched(node, node.inputs[0].ndim - 2, cost=cost, workspace=workspace)
    return replace(tiling, emit=_scaled_qr) if node.name == "qr" and not node.params["pivoting"] else tiling


def _scaled_qr(tile: TileContext, a: Array) -> list[Array]:
    """Factorise with huge columns scaled down by a power of two, as an SVD that is built on this needs.

    LAPACK divides by each column's length, and XLA flushes a reciprocal that is subnormal to zero.
    """
    factor = 2.0 ** (jnp.finfo(a.dtype).maxexp // 2)
    sizes = jnp.maximum(abs(a.real), abs(a.imag)) if jnp.iscomplexobj(a) else abs(a)
    is_huge = (sizes > factor).any(-2, keepdims=True)
    q, r = tile.bind(jnp.where(is_huge, a * (1 / factor), a))
    return [q, jnp.where(is_huge, r * factor, r)]


@rule("lu_pivots_to_permutation", "tridiagonal_solve")
def vector_batches(node: Node) -> Tiling:
    """Parallel along batch axes."""
    operand = node.inputs[0]
    return batched(node, operand.ndim - 1, cost=TRANSCENDENTAL * operand.shape[-1], workspace=1)


@rule("triangular_solve")
def triangular_solve(node: Node) -> Tiling:
    """Parallel along batch axes and right-hand sides; the triangle is whole."""
    triangle, sides = node.inputs
    count, left = triangle.ndim - 2, node.params["left_side"]
    axes = [*range(count), *([None, count] if left else [count, None])]
    factors = parallel([*sides.shape[:count], sides.shape[-1 if left else -2]])
    operands = [[*range(count), None, None], axes]
    return Tiling(factors, operands, [axes], cost=MULTIPLY_ADD * triangle.shape[-1] ** 2, workspace=0.5)
