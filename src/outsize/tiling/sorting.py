"""Sorting and selection."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import DType, Node
from outsize.tiling.limits import require_index_fits
from outsize.tiling.reductions import neutral
from outsize.tiling.rules import (
    INDEXING,
    Factor,
    Flow,
    Kind,
    Reduction,
    TileContext,
    Tiling,
    along,
    rule,
)


@rule("sort")
def sort(node: Node) -> Tiling:
    """Parallel along batch axes; a long axis goes through a stable external merge sort."""
    axis = node.params["dimension"]
    cost = 4 * INDEXING * math.log2(node.inputs[0].shape[axis] + 1)
    flow = Flow.SELECTS if len(node.inputs) == 1 else Flow.JUMPS
    return along(node, {axis: Kind.WHOLE}, cost=cost, workspace=2, flow=flow)


def _lowest(dtype: DType) -> np.ndarray:
    """The last element in top_k's order, which for floats on a CPU is a NaN with its sign set."""
    if jnp.issubdtype(dtype, jnp.floating) and jax.default_backend() == "cpu":
        return np.full(dtype.itemsize, 0xFF, np.uint8).view(dtype)[0]
    return neutral("max", dtype)


@rule("top_k")
def top_k(node: Node) -> Tiling:
    """Reduced along its axis, ties going to the lower index; a large k goes through a sort."""
    k, axis, operand = node.params["k"], node.params["axis"], node.inputs[0]
    require_index_fits(node, operand.shape[axis] - 1, node.outputs[1].dtype)

    def partial(tile: TileContext, x: Array) -> list[Array]:
        x = tile.masked(x, 0, [axis], _lowest(x.dtype))
        if x.shape[axis] < k:  # only the last tile is this short, so the padding loses every tie
            x = lax.pad(
                x, _lowest(x.dtype), [(0, k - n if a == axis else 0, 0) for a, n in enumerate(x.shape)]
            )
        values, indices = tile.bind(x)
        return [values, (indices + tile.coords.start(tile.domain[axis])).astype(indices.dtype)]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        values, indices = (jnp.concatenate(pair, axis) for pair in zip(lower, higher))
        best, chosen = lax.top_k(values, k, axis=axis)
        return [best, jnp.take_along_axis(indices, chosen, axis)]

    tiling = along(node, {}, reduction=Reduction(partial, merge), cost=INDEXING, workspace=2, flow=Flow.JUMPS)
    tiling.factors = [
        Factor(n, Kind.REDUCED, k) if a == axis else Factor(n) for a, n in enumerate(operand.shape)
    ]
    tiling.results = [[None if a == axis else a for a in range(operand.ndim)]] * 2
    return tiling
