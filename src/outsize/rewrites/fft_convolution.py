"""Convolutions that are written as the inverse transform of a product of transforms, as `fftconvolve` is."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import FftType

from outsize.ir.graph import Node, Replacement, Value
from outsize.rewrites.fft import fits_in_tile, footprint, spectrum_dtype
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, pattern
from outsize.tiling.fft import convolution_p, fast_length, has_large_factor

_FORWARD = {FftType.IFFT: FftType.FFT, FftType.IRFFT: FftType.RFFT}


@pattern("fft")
def linear_convolution(node: Node, context: RewriteContext) -> Proposal:
    kind, lengths, product = node.params["fft_type"], node.params["fft_lengths"], node.inputs[0].node
    if product and product.name == "pad" and not np.any(product.params["padding_config"]):
        product = product.inputs[0].node  # `irfft` pads its operand even if that is long enough
    if kind not in _FORWARD or not product or product.name != "mul" or fits_in_tile(node, context):
        return None
    signals = [s for v in product.inputs if (s := _transformed(v, _FORWARD[kind], lengths))]
    if len(signals) != 2:
        return None
    count, shape = len(lengths), node.outputs[0].shape
    long, short = sorted(signals, key=lambda signal: -math.prod(_support(signal)[-count:]))
    supports = _support(long)[-count:], _support(short)[-count:]
    if any(a + b - 1 > n or not a * b for a, b, n in zip(*supports, lengths)):
        return Declined("the convolution wraps around")

    def unpadded(*padded: Array) -> list[Array]:
        cut = [x[(..., *map(slice, support))] for x, support in zip(padded, supports)]
        return [lax.expand_dims(x, range(len(shape) - x.ndim)) for x in cut]

    def by_tiles(*padded: Array) -> Array:
        x, taps = unpadded(*padded)
        # A transform spreads a NaN or an infinity over its whole result, and not just over a tile.
        is_finite = jnp.isfinite(x).all(range(-count, 0), keepdims=True)
        return jnp.where(is_finite, convolution_p.bind(x, taps, shape=shape, count=count), np.nan)

    def at_fast_lengths(*padded: Array) -> Array:
        forward, back = (
            (jnp.fft.fftn, jnp.fft.ifftn) if kind == FftType.IFFT else (jnp.fft.rfftn, jnp.fft.irfftn)
        )
        (x, y), longer = unpadded(*padded), [fast_length(n) for n in lengths]
        return back(forward(x, longer) * forward(y, longer), longer)[(..., *map(slice, lengths))]

    # The smallest tile that is worth transforming is twice as long as the filter.
    if (
        4 * footprint(kind, [fast_length(2 * n) for n in supports[1]], spectrum_dtype(node))
        <= context.machine.working
    ):
        return Replacement(by_tiles, [long, short])
    return Replacement(at_fast_lengths, [long, short]) if any(map(has_large_factor, lengths)) else None


def _transformed(spectrum: Value, kind: FftType, lengths: Sequence[int]) -> Value | None:
    """Return the signal of which a value is this transform, perhaps with more leading axes."""
    node = spectrum.node
    if node and node.name == "broadcast_in_dim":
        trailing = range(spectrum.ndim - node.inputs[0].ndim, spectrum.ndim)
        is_shared = list(node.params["broadcast_dimensions"]) == list(trailing)
        node = node.inputs[0].node if is_shared and spectrum.size == node.inputs[0].size else None
    is_match = (
        node
        and node.name == "fft"
        and (node.params["fft_type"], node.params["fft_lengths"]) == (kind, lengths)
    )
    return node.inputs[0] if node and is_match else None


def _support(value: Value) -> list[int]:
    """Return the length along each axis from which on a value is known to be zero."""
    node = value.node
    if node and node.name == "convert_element_type":
        return _support(node.inputs[0])
    if node and node.name == "transpose":
        inner = _support(node.inputs[0])
        return [inner[axis] for axis in node.params["permutation"]]
    if node and node.name == "pad" and _is_zero(node.inputs[1]):
        edges = zip(node.params["padding_config"], _support(node.inputs[0]), value.shape)
        return [n if low or gaps else min(inner, n) for (low, _, gaps), inner, n in edges]
    return list(value.shape)


def _is_zero(value: Value) -> bool:
    if value.node and value.node.name == "convert_element_type":
        return _is_zero(value.node.inputs[0])
    return value.literal is not None and bool(value.literal == 0)
