"""Sorting and selection."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.program.graph import Node
from outsize.tiling.limits import require_index_fits
from outsize.tiling.reductions import neutral
from outsize.tiling.rules import (
    INDEXING,
    Factor,
    Kind,
    Reduction,
    Scope,
    Tile,
    Tiling,
    along,
    expansion,
    rule,
)
from outsize.tiling.stored import sort_rows_p


@rule("sort")
def sort(node: Node) -> Tiling:
    """Parallel along batch axes; a long axis goes through a stable external merge sort."""
    axis = node.params["dimension"]
    cost = 4 * INDEXING * math.log2(node.inputs[0].shape[axis] + 1)
    return along(node, {axis: Kind.WHOLE}, cost=cost, workspace=2, selects=True)


@expansion("sort")
def external_sort(node: Node, scope: Scope) -> Callable[..., Any] | None:
    axis, shape = node.params["dimension"], node.inputs[0].shape
    record = sum(value.dtype.itemsize for value in node.inputs)
    is_long = scope.is_large(4 * record * shape[axis])
    is_strided = axis < len(shape) - 1 and scope.is_large(record * math.prod(shape[axis:]))
    if not (is_long or is_strided) or 0 in shape:
        return None

    def by_rows(*operands: Array) -> list[Array]:
        rows, keys = [jnp.moveaxis(x, axis, -1) for x in operands], node.params["num_keys"]
        ordered = (
            sort_rows_p.bind(*rows, keys=keys)
            if is_long
            else lax.sort(rows, -1, node.params["is_stable"], keys)
        )
        return [jnp.moveaxis(x, -1, axis) for x in ordered]

    return by_rows


def _lowest(dtype: Any) -> np.ndarray:
    """The last element in top_k's order, which for floats on a CPU is a NaN with its sign set."""
    if jnp.issubdtype(dtype, jnp.floating) and jax.default_backend() == "cpu":
        return np.full(dtype.itemsize, 0xFF, np.uint8).view(dtype)[0]
    return neutral("max", dtype)


@rule("top_k")
def top_k(node: Node) -> Tiling:
    """Reduced along its axis, ties going to the lower index; a large k goes through a sort."""
    k, axis, operand = node.params["k"], node.params["axis"], node.inputs[0]
    require_index_fits(node, operand.shape[axis] - 1, node.outputs[1].dtype)

    def partial(tile: Tile, x: Array) -> list[Array]:
        x = tile.masked(x, 0, [axis], _lowest(x.dtype))
        if x.shape[axis] < k:  # only the last tile is this short, so the padding loses every tie
            x = lax.pad(
                x, _lowest(x.dtype), [(0, k - n if a == axis else 0, 0) for a, n in enumerate(x.shape)]
            )
        values, indices = tile.bind(x)
        return [values, (indices + tile.site.start(tile.cell[axis])).astype(indices.dtype)]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        values, indices = (jnp.concatenate(pair, axis) for pair in zip(lower, higher))
        best, chosen = lax.top_k(values, k, axis=axis)
        return [best, jnp.take_along_axis(indices, chosen, axis)]

    tiling = along(node, {}, reduction=Reduction(partial, merge), cost=INDEXING, workspace=2, selects=True)
    tiling.factors = [
        Factor(n, Kind.REDUCED, k) if a == axis else Factor(n) for a, n in enumerate(operand.shape)
    ]
    tiling.results = [[None if a == axis else a for a in range(operand.ndim)]] * 2
    return tiling


@expansion("approx_top_k")
def exact_top_k(node: Node, scope: Scope) -> Callable[..., Any] | None:
    """An exact `top_k`, if its operand is large."""
    operand, k = node.inputs[0], node.params["k"]
    axis = node.params["reduction_dimension"] % operand.ndim
    if not scope.is_large(operand.nbytes) or node.outputs[0].shape[axis] != k:
        return None

    def select(x: Array) -> list[Array]:
        sign = 1 if node.params["is_max_k"] else -1
        values, indices = lax.top_k(sign * x, k, axis=axis)
        return [sign * values, indices.astype(node.outputs[1].dtype)]

    return select


@expansion("top_k")
def top_k_by_sorting(node: Node, scope: Scope) -> Callable[..., Any] | None:
    k, axis = node.params["k"], node.params["axis"]
    if not scope.is_large(128 * k):
        return None

    def by_sorting(x: Array) -> list[Array]:
        key = x
        if jnp.issubdtype(x.dtype, jnp.floating):  # top_k orders by bits: -0 is below 0
            key = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
            key = jnp.where(key < 0, key ^ jnp.iinfo(key.dtype).max, key)
        ordered = lax.sort([~key, x, lax.broadcasted_iota(node.outputs[1].dtype, x.shape, axis)], axis)
        return [lax.slice_in_dim(column, 0, k, axis=axis) for column in ordered[1:]]

    return by_sorting
