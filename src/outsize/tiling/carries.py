"""Primitives that hand a state from each index to the next."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.control_flow import loop_signature
from outsize.ir.graph import Node, Value, inner_bytes
from outsize.tiling.limits import require_count_fits
from outsize.tiling.reductions import COMBINERS, accumulator_dtype, neutral
from outsize.tiling.rules import (
    ARITHMETIC,
    TRANSCENDENTAL,
    Carry,
    Factor,
    Flow,
    Kind,
    TileContext,
    Tiling,
    along,
    rule,
)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def cumulative(node: Node) -> Tiling:
    """Carried along its axis, in either direction, with sums compensated; parallel along the others."""
    axis, reverse, operand = node.params["axis"], node.params["reverse"], node.inputs[0]
    name = node.name.removeprefix("cum")
    combine: Any = COMBINERS.get(name, jnp.logaddexp)
    dtype = accumulator_dtype(operand.dtype)
    identity = neutral("max" if name == "logsumexp" else name, dtype)
    if name == "sum":
        require_count_fits(node, operand, operand.shape[axis])

    def initial(tile: TileContext, x: Array) -> list[Array]:
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return [jnp.full(shape, identity), jnp.zeros(shape, dtype)]

    def step(tile: TileContext, carry: list[Array], x: Array) -> tuple[list[Array], list[Array]]:
        (running,) = tile.bind(tile.masked(x.astype(dtype), 0, [axis], identity))
        last = lax.index_in_dim(running, 0 if reverse else -1, axis)
        before, lost = carry
        if name == "sum" and jnp.issubdtype(dtype, jnp.inexact):
            running, last = running + lost, last + lost
            total = before + last
            share = total - before
            lost = jnp.where(jnp.isfinite(total), (before - (total - share)) + (last - share), 0)
        else:
            total = combine(before, last)
        return [total, lost], [combine(before, running).astype(operand.dtype)]

    return along(
        node,
        {axis: Kind.CARRIED},
        carry=Carry(initial, step, reverse),
        cost=4 * TRANSCENDENTAL,
        flow={"max": Flow.SELECTS, "min": Flow.SELECTS, "sum": Flow.SUMS}.get(name, Flow.SMOOTH),
    )


@rule("scan")
def scan(node: Node) -> Tiling:
    """Carried along the scanned axis if one step fits; else driven step by step, its body planned once."""
    *_, constants, carried = loop_signature(node.name, node.params)
    fixed = constants + carried

    def step(tile: TileContext, carry: list[Array], *operands: Array) -> tuple[list[Array], list[Array]]:
        results = tile.bind(
            *operands[:constants], *carry, *operands[fixed:], length=tile.coords.size(tile.domain[0])
        )
        return results[:carried], results

    def axes(values: list[Value], unscanned: int) -> list[list[int | None]]:
        return [
            [None] * v.ndim if i < unscanned else [0, *[None] * (v.ndim - 1)] for i, v in enumerate(values)
        ]

    held = inner_bytes(node) + sum(value.nbytes for value in node.outputs[:carried])
    return Tiling(
        [Factor(node.params["length"], Kind.CARRIED)],
        axes(node.inputs, fixed),
        axes(node.outputs, carried),
        carry=Carry(lambda tile, *operands: list(operands[constants:fixed]), step, node.params["reverse"]),
        cost=1000 * ARITHMETIC + TRANSCENDENTAL * held / np.dtype(np.float32).itemsize,
        fixed_bytes=held,
        maskable=False,
        steps_through=True,
    )
