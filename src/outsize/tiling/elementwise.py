"""Primitives that treat each element by itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import Node
from outsize.ir.primitives import COMPARISONS, ELEMENTWISE
from outsize.tiling.rules import (
    ARITHMETIC,
    TRANSCENDENTAL,
    Flow,
    TileContext,
    Tiling,
    along,
    batched,
    parallel,
    rule,
)

# The identity at the edge of a fused region. Its parameters are `region`, `entering` and `space`.
BOUNDARY = "fused_boundary"
_CHOICES = frozenset({"select_n", "max", "min", "neg", "abs", "convert_element_type"})
_CHEAP = COMPARISONS | _CHOICES | {"add", "add_any", "sub", "mul", "and", "or", "not", "xor", "square"}
_BASIC = frozenset({"add", "add_any", "sub", "mul", "div", "square"})
_STEPS = COMPARISONS | {"ceil", "floor", "reduce_precision", "rem", "round"}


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
        emit=_convert if node.name == "convert_element_type" else TileContext.bind,
        cost=ARITHMETIC if node.name in _CHEAP else TRANSCENDENTAL,
        flow=_flow(node),
    )


def _flow(node: Node) -> Flow:
    if node.name == "convert_element_type" and not jnp.issubdtype(node.outputs[0].dtype, jnp.inexact):
        return Flow.JUMPS if jnp.issubdtype(node.inputs[0].dtype, jnp.inexact) else Flow.COPIES
    if node.name in _STEPS:
        # Whether a value is a NaN or an infinity does not turn on its last bit.
        finds_nan = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        finds_infinity = any(v.literal is not None and np.isinf(v.literal) for v in node.inputs)
        return Flow.SMOOTH if finds_nan or finds_infinity else Flow.JUMPS
    if node.name in _CHOICES or node.name in ("clamp", "real", "imag"):
        return Flow.COPIES
    return Flow.ROUNDS if node.name in _BASIC else Flow.SMOOTH


def _convert(tile: TileContext, x: Array) -> list[Array]:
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
    return batched(node, min(node.inputs[0].ndim, node.outputs[0].ndim), flow=Flow.JUMPS)


@rule("store", "result", BOUNDARY)
def copy(node: Node) -> Tiling:
    return along(node, {}, emit=lambda tile, x: [x], cost=0, flow=Flow.COPIES)


@rule("optimization_barrier")
def barrier(node: Node) -> Tiling | None:
    """Parallel along every axis. Every use of its result sees the same bits."""
    return along(node, {}, flow=Flow.JUMPS) if len(node.inputs) == 1 else None


@rule("rounded")
def rounded(node: Node) -> Tiling:
    def emit(tile: TileContext, x: Array) -> list[Array]:
        bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
        return [lax.bitcast_convert_type(bits ^ tile.coords.zero.astype(bits.dtype), x.dtype)]

    return along(node, {}, emit=emit, flow=Flow.COPIES)
