"""Primitives that combine the elements along some axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from outsize.ir import compat
from outsize.ir.graph import DType, Node
from outsize.tiling.limits import require_count_fits, require_index_fits
from outsize.tiling.rules import ARITHMETIC, Emit, Flow, Kind, Reduction, TileContext, Tiling, along, rule

COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}


def neutral(combiner: str, dtype: DType) -> np.ndarray:
    """The element that a combiner leaves others unchanged with."""
    if combiner in ("max", "min"):
        if dtype == np.bool_:
            return np.asarray(combiner == "min")
        if jnp.issubdtype(dtype, jnp.integer):
            return np.asarray(jnp.iinfo(dtype).min if combiner == "max" else jnp.iinfo(dtype).max, dtype)
        has_infinity = np.isinf(np.asarray(np.inf).astype(dtype))
        most = np.inf if has_infinity else float(jnp.finfo(dtype).max)
        return np.asarray(-most if combiner == "max" else most).astype(dtype)
    return np.asarray({"prod": 1, "and": -1}.get(combiner, 0)).astype(dtype)


def accumulator_dtype(dtype: DType) -> DType:
    """Sums across tiles are never held in less than float32."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def combining(combiner: str, partial: Emit, dtype: DType) -> Reduction:
    """The reduction whose state is its results, combined elementwise."""

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        return [COMBINERS[combiner](a, b) for a, b in zip(lower, higher)]

    return Reduction(partial, merge, accumulator_dtype(dtype).itemsize / dtype.itemsize)


def reducing(node: Node, axes: Sequence[int], **options: Any) -> Tiling:
    tiling = along(node, dict.fromkeys(axes, Kind.REDUCED), **options)
    tiling.results = [[axis for axis in range(node.inputs[0].ndim) if axis not in axes]] * len(node.outputs)
    return tiling


@rule(*(f"reduce_{combiner}" for combiner in COMBINERS))
def simple(node: Node) -> Tiling:
    """Reduced along its axes, in a pairwise tree; parallel along the others."""
    combiner, axes, operand = node.name.removeprefix("reduce_"), node.params["axes"], node.inputs[0]
    if combiner == "sum":
        require_count_fits(node, operand, math.prod(operand.shape[axis] for axis in axes))
    selects = combiner in ("max", "min")
    flow = Flow.SELECTS if selects else Flow.SUMS

    def emit(tile: TileContext, x: Array) -> list[Array]:
        (result,) = tile.bind(x)
        if selects and compat.REDUCTIONS_DROP_NAN and jnp.issubdtype(x.dtype, jnp.floating):
            result = jnp.where(jnp.isnan(x).any(axes), np.asarray(np.nan).astype(x.dtype), result)
        return [result]

    def partial(tile: TileContext, x: Array) -> list[Array]:
        x = x.astype(accumulator_dtype(x.dtype))
        return emit(tile, tile.masked(x, 0, axes, neutral(combiner, x.dtype)))

    return reducing(node, axes, emit=emit, reduction=combining(combiner, partial, operand.dtype), flow=flow)


@rule("argmax", "argmin")
def position_of_extreme(node: Node) -> Tiling:
    """Reduced along its axis; ties go to the lowest index and a NaN wins."""
    (axis,), dtype = node.params["axes"], node.outputs[0].dtype
    require_index_fits(node, node.inputs[0].shape[axis] - 1, dtype)
    combiner = node.name.removeprefix("arg")
    beats = jnp.greater if combiner == "max" else jnp.less

    def partial(tile: TileContext, x: Array) -> list[Array]:
        x = tile.masked(x, 0, [axis], neutral(combiner, x.dtype))
        (index,) = tile.bind(x, index_dtype=np.dtype(np.int32))
        best = jnp.take_along_axis(x, jnp.expand_dims(index, axis), axis, mode="promise_in_bounds")
        return [(index + tile.coords.start(tile.domain[axis])).astype(dtype), best.squeeze(axis)]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        wins = beats(higher[1], lower[1]) | ((higher[1] != higher[1]) & (lower[1] == lower[1]))
        return [jnp.where(wins, b, a) for a, b in zip(lower, higher)]

    return reducing(
        node, [axis], reduction=Reduction(partial, merge, 3), cost=4 * ARITHMETIC, flow=Flow.JUMPS
    )


@rule("reduce")
def general(node: Node) -> Tiling:
    """Reduced along its axes with its own function; the initial value is applied once."""
    axes, count = node.params["dimensions"], len(node.outputs)
    function = jaxpr_as_fun(compat.closed(node.params["jaxpr"]))

    # The last array of a state says whether it has met any element, so no identity is needed.
    def merge_scalars(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        merged = function(*lower[:-1], *higher[:-1])
        either = [lax.select(lower[-1], a, b) for a, b in zip(lower, higher)]
        both = lower[-1] & higher[-1]
        return [*(lax.select(both, m, e) for m, e in zip(merged, either)), lower[-1] | higher[-1]]

    def merge(lower: Sequence[Array], higher: Sequence[Array]) -> list[Array]:
        mapped: Any = merge_scalars
        for _ in lower[0].shape:
            mapped = jax.vmap(mapped)
        return mapped(list(lower), list(higher))

    def partial(tile: TileContext, *operands: Array) -> list[Array]:
        met = tile.masked(jnp.ones(operands[0].shape, bool), 0, axes, False)
        state = lax.reduce([*operands[:count], met], [*operands[count:], np.False_], merge_scalars, axes)
        return merge([jnp.broadcast_to(x, tile.shape) for x in (*operands[count:], tile.is_first)], state)

    tiling = reducing(
        node, axes, reduction=Reduction(partial, merge, 2), cost=4 * ARITHMETIC, flow=Flow.SELECTS
    )
    tiling.operands = [*tiling.operands[:count], *[[]] * count]
    return tiling
