"""Primitives that treat each element by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.program.graph import Node
from outsize.program.primitives import COMPARISONS, ELEMENTWISE
from outsize.tiling.rules import (
    ARITHMETIC,
    TRANSCENDENTAL,
    Scope,
    Tile,
    Tiling,
    along,
    batched,
    expansion,
    parallel,
    rule,
)

# The identity at the edge of a fused region. Its parameters are `region`, `entering` and `space`.
BOUNDARY = "fused_boundary"
_CHOICES = frozenset({"select_n", "max", "min", "neg", "abs", "convert_element_type"})
_CHEAP = COMPARISONS | _CHOICES | {"add", "add_any", "sub", "mul", "and", "or", "not", "xor", "square"}


@rule(*ELEMENTWISE)
def elementwise(node: Node) -> Tiling:
    """Parallel along every axis."""
    shape = node.outputs[0].shape
    operands = [
        [axis if length == shape[axis] else None for axis, length in enumerate(value.shape)]
        for value in node.inputs
    ]
    return Tiling(
        parallel(shape),
        operands,
        [range(len(shape))] * len(node.outputs),
        emit=_convert if node.name == "convert_element_type" else Tile.bind,
        cost=ARITHMETIC if node.name in _CHEAP else TRANSCENDENTAL,
        moves=node.name in _CHOICES,
        compares=node.name in COMPARISONS,
        contrasts=node.name in ("sub", "div"),
    )


def _convert(tile: Tile, x: Array) -> list[Array]:
    return tile.bind(decoded(x))


def decoded(x: Array) -> Array:
    """FP8 as float32, by moving bits, which on a CPU is much faster than XLA's conversion."""
    if x.dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2) or jax.default_backend() != "cpu":
        return x
    bits = lax.bitcast_convert_type(x, np.uint8).astype(np.uint16)
    if x.dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(bits << 8, np.float16).astype(np.float32)
    magnitude = bits & 0x7F
    half = jnp.where(magnitude == 0x7F, np.uint16(0x7E00), magnitude << 7) | ((bits & 0x80) << 8)
    return lax.bitcast_convert_type(half, np.float16).astype(np.float32) * np.float32(256)


@rule("bitcast_convert_type")
def bitcast(node: Node) -> Tiling:
    """Parallel along every axis but the one that holds the parts of a wider type."""
    return batched(node, min(node.inputs[0].ndim, node.outputs[0].ndim))


@rule("store", "result", BOUNDARY)
def copy(node: Node) -> Tiling:
    return along(node, {}, emit=lambda tile, x: [x], cost=0, moves=True)


@expansion(
    "copy", "device_put", "layout_constraint", "name", "optimization_barrier", "random_clone", "relayout",
    "reshard", "sharding_constraint", "stage", "stop_gradient",
)  # fmt: skip
def identity(node: Node, scope: Scope) -> Callable[..., Any]:
    """Dropped, since it changes no value."""
    return _same


def _same(*operands: Array) -> tuple[Array, ...]:
    return operands
