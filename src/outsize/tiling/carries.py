"""Primitives that hand a state from each index to the next, and control flow that can be written out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from outsize.program import compat
from outsize.program.control_flow import loop_signature, rebuild_while
from outsize.program.graph import Node, flatten, inner_bytes
from outsize.program.primitives import ELEMENTWISE
from outsize.tiling.limits import require_count_fits
from outsize.tiling.reductions import COMBINERS, accumulator_dtype, neutral
from outsize.tiling.rules import (
    TRANSCENDENTAL,
    Carry,
    Factor,
    Kind,
    Scope,
    Tile,
    Tiling,
    along,
    expansion,
    rule,
)

_LOCAL = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "gather", "pad", "reshape", "slice", "squeeze"}
_PLATFORMS = {"gpu": ["cuda", "rocm"]}  # what the name of a back end may stand for
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_NODES = 40, 1000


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

    def initial(tile: Tile, x: Array) -> list[Array]:
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return [jnp.full(shape, identity), jnp.zeros(shape, dtype)]

    def step(tile: Tile, carry: list[Array], x: Array) -> tuple[list[Array], list[Array]]:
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

    selects = name in ("max", "min")
    return along(
        node,
        {axis: Kind.CARRIED},
        carry=Carry(initial, step, reverse),
        cost=4 * TRANSCENDENTAL,
        selects=selects,
    )


@rule("scan")
def scan(node: Node) -> Tiling:
    """Carried along the scanned axis if one step fits; else driven step by step, its body planned once."""
    constants, carried = compat.scan_counts(node.params)
    fixed = constants + carried

    def step(tile: Tile, carry: list[Array], *operands: Array) -> tuple[list[Array], list[Array]]:
        results = tile.bind(
            *operands[:constants], *carry, *operands[fixed:], length=tile.site.size(tile.cell[0])
        )
        return results[:carried], results

    def axes(values: Any, unscanned: int) -> list[list[int | None]]:
        return [
            [None] * v.ndim if i < unscanned else [0, *[None] * (v.ndim - 1)] for i, v in enumerate(values)
        ]

    held = inner_bytes(node) + sum(value.nbytes for value in node.outputs[:carried])
    return Tiling(
        [Factor(node.params["length"], Kind.CARRIED)],
        axes(node.inputs, fixed),
        axes(node.outputs, carried),
        carry=Carry(lambda tile, *operands: list(operands[constants:fixed]), step, node.params["reverse"]),
        cost=1e-7 + TRANSCENDENTAL * held / np.dtype(np.float32).itemsize,
        held=held,
        maskable=False,
    )


@expansion("scan")
def unroll(node: Node, scope: Scope) -> Callable[..., Any] | None:
    # A few local steps on a large carry, as in a binary search, then fuse into one pass.
    constants, carried = compat.scan_counts(node.params)
    length, body = node.params["length"], node.params["jaxpr"]
    if carried < len(node.outputs) or length > _MOST_UNROLLED_STEPS or node.has_effects:
        return None
    if not scope.is_large(sum(value.nbytes for value in node.outputs)):
        return None
    names = [inner.name for inner in flatten(body).nodes]
    if length * len(names) > _MOST_UNROLLED_NODES or not _LOCAL.issuperset(names):
        return None

    def steps(*operands: Array) -> Any:
        state = operands[constants : constants + carried]
        for i in range(length)[:: -1 if node.params["reverse"] else 1]:
            state = jaxpr_as_fun(body)(
                *operands[:constants], *state, *(x[i] for x in operands[constants + carried :])
            )
        return state

    return steps


@expansion("while")
def any_lane(node: Node, scope: Scope) -> Callable[..., Any] | None:
    loop = loop_signature(node.name, node.params)
    if not (loop.condition and loop.condition.out_avals[0].shape):
        return None
    return functools.partial(rebuild_while, lambda body, *operands: jaxpr_as_fun(body)(*operands), loop)


@expansion("cond")
def for_this_platform(node: Node, scope: Scope) -> Callable[..., Any] | None:
    # `lax.platform_dependent`, as in `jnp.diagonal`. Driving it would store the operands of every branch.
    choices = zip(node.params.get("branches_platforms") or (), node.params["branches"])
    here = set(_PLATFORMS.get(jax.default_backend(), [jax.default_backend()]))
    for platforms, branch in choices:
        if platforms is None or here.issubset(platforms):
            return functools.partial(_taken, branch)
        if here.intersection(platforms):
            break
    return None


def _taken(branch: Any, index: Array, *operands: Array) -> Any:
    return jaxpr_as_fun(branch)(*operands)
