"""Fourier transforms that fit in a tile, and the parts from which longer ones are made."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.lax import FftType

from outsize.ir.graph import DType, Node
from outsize.ir.primitives import internal_primitive
from outsize.tiling.rules import TRANSCENDENTAL, Axis, Factor, TileContext, Tiling, batched, parallel, rule

INVERSES = FftType.IFFT, FftType.IRFFT
FFT_WORK = 4 * TRANSCENDENTAL  # for each point
_LARGEST_RADIX = 100
_TABULATED_COLUMNS = 32


def fast_length(least: int) -> int:
    """Return the first length from ``least`` on that has no prime factor over 5."""
    odd = [3**i * 5**j for i in range(6) for j in range(4)]
    return min(n << (-(-least // n) - 1).bit_length() for n in odd)


def has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length > 1


def fft_workspace(kind: FftType, lengths: Sequence[int]) -> float:
    """Return the memory that a transform takes unknown to XLA, relative to its operand and result."""
    # A length with a large prime factor is padded to over twice its size, in several complex buffers.
    padded = 4.5 if kind in (FftType.FFT, FftType.IFFT) else 9
    return padded if any(map(has_large_factor, lengths)) else 1


@rule("fft")
def fft(node: Node) -> Tiling:
    """Parallel along batch axes."""
    lengths = node.params["fft_lengths"]
    workspace = fft_workspace(node.params["fft_type"], lengths)
    return batched(
        node, node.inputs[0].ndim - len(lengths), cost=FFT_WORK * math.prod(lengths), workspace=workspace
    )


class Twiddle(NamedTuple):
    """Factors that turn the element at k on an axis, and j on the next, by ``k j / period`` of a circle."""

    period: int
    comes_first: bool = False  # they apply to the operand of a transform, and not to its result


@dataclass(frozen=True)
class AxisTransform:
    """A transform along any one axis, which spares the passes that would move that axis to the end and back.

    ``AxisTransform(0, FftType.RFFT, len(x), np.dtype("complex64"))(x)`` is ``jnp.fft.rfft(x, axis=0)``.
    """

    axis: int
    kind: FftType
    length: int
    dtype: DType  # of the spectrum; the operand is converted to its precision
    twiddle: Twiddle | None = None

    def __call__(self, x: Array) -> Array:
        return _fft_along_p.bind(x, transform=self)

    @property
    def real_dtype(self) -> DType:
        return np.finfo(self.dtype).dtype

    @property
    def result_length(self) -> int:
        return self.length // 2 + 1 if self.kind == FftType.RFFT else self.length

    def result_type(self, x: ShapedArray) -> ShapedArray:
        shape = (*x.shape[: self.axis], self.result_length, *x.shape[self.axis + 1 :])
        return ShapedArray(shape, self.real_dtype if self.kind == FftType.IRFFT else self.dtype)

    def by_transposing(self, x: Array) -> Array:
        """Compute it with JAX's own primitive, without its twiddle."""
        x = jnp.moveaxis(x, self.axis, -1).astype(
            self.real_dtype if self.kind == FftType.RFFT else self.dtype
        )
        return jnp.moveaxis(lax.fft(x, self.kind, (self.length,)), -1, self.axis)


_fft_along_p = internal_primitive("fft_along", lambda x, *, transform: transform.result_type(x))


@rule("fft_along")
def fft_along(node: Node) -> Tiling:
    transform: AxisTransform = node.params["transform"]
    axis, twiddle, shape = transform.axis, transform.twiddle, node.outputs[0].shape

    def turned(tile: TileContext, x: Array, period: int) -> Array:
        first = tile.coords.start(tile.domain[axis])  # of the next axis, since `axis` has no factor
        factors = _twiddles(
            x.shape[axis : axis + 2], jnp.asarray(first, tile.coords.index_dtype), period, x.dtype
        )
        factors = factors.conj() if transform.kind in INVERSES else factors
        return x * lax.broadcast_in_dim(factors, x.shape, [axis, axis + 1])

    def emit(tile: TileContext, x: Array) -> list[Array]:
        if twiddle and twiddle.comes_first:
            return [transform.by_transposing(turned(tile, x, twiddle.period))]
        x = transform.by_transposing(x)
        return [turned(tile, x, twiddle.period) if twiddle else x]

    axes = [*range(axis), None, *range(axis, len(shape) - 1)]
    return Tiling(
        parallel(shape[:axis] + shape[axis + 1 :]),
        [axes],
        [axes],
        emit,
        cost=FFT_WORK * transform.length,
        workspace=fft_workspace(transform.kind, [transform.length]),
        max_index=4 * twiddle.period if twiddle else 0,
    )


def _twiddles(shape: Sequence[int], first: Array, period: int, dtype: DType) -> Array:
    """Return ``exp(-2 pi i k j / period)``, for the rows k from 0 and the columns j from ``first``."""
    # Sines are slow, so each serves several columns, through a table of the steps between those.
    (rows, columns), step = shape, min(shape[1], _TABULATED_COLUMNS)
    table = np.exp(-2j * np.pi / period * np.outer(np.arange(rows), np.arange(step))).astype(dtype)
    starts = first + step * lax.iota(first.dtype, -(-columns // step))
    phases = jnp.outer(lax.iota(first.dtype, rows), starts)
    coarse = _unit_roots(jnp.where(phases > period // 2, phases - period, phases), period, dtype)
    return (coarse[:, :, None] * table[:, None, :]).reshape(rows, -1)[:, :columns]


def _unit_roots(phases: Array, period: int, dtype: DType) -> Array:
    """Return ``exp(-2 pi i phases / period)``, for integers within half a period of zero."""
    real = np.finfo(dtype).dtype
    angles = phases.astype(real) * real.type(-2 * np.pi / period)
    return lax.complex(jnp.cos(angles), jnp.sin(angles))


# The matrix that holds exp(-pi i j^2 / length) in C order, for j from 0. From the position `wrap` on, j
# counts from the matrix' end instead, and so is negative.
chirp_p = internal_primitive("chirp", lambda *, shape, dtype, length, wrap: ShapedArray(shape, dtype))


@rule("chirp")
def chirp(node: Node) -> Tiling:
    (result,), period = node.outputs, 2 * node.params["length"]

    def emit(tile: TileContext) -> list[Array]:
        row, column = (tile.coords.positions(tile.domain[axis], tile.shape, axis) for axis in (0, 1))
        j = row * result.shape[1] + column
        j = jnp.where(j < node.params["wrap"], j, j - result.size)
        # The square may wrap around, but so does the multiple of the period, and their difference is small.
        turns = jnp.round(jnp.square(j.astype(np.float64)) / period).astype(np.int64)
        return [_unit_roots(j * j - turns * period, period, result.dtype)]

    return Tiling(parallel(result.shape), [], [[0, 1]], emit, cost=4 * TRANSCENDENTAL, max_index=2**63)


# The convolution of a signal with a short filter along the last `count` axes, followed by zeros up to
# `shape`. The other axes broadcast.
convolution_p = internal_primitive(
    "fft_convolution", lambda x, taps, *, shape, count: ShapedArray(shape, x.dtype)
)


@rule("fft_convolution")
def overlap_save(node: Node) -> Tiling:
    (signal, taps), (result,) = node.inputs, node.outputs
    axes = range(result.ndim - node.params["count"], result.ndim)
    is_complex = jnp.issubdtype(result.dtype, jnp.complexfloating)
    forward, back = (jnp.fft.fftn, jnp.fft.ifftn) if is_complex else (jnp.fft.rfftn, jnp.fft.irfftn)

    def emit(tile: TileContext, x: Array, weights: Array) -> list[Array]:
        lengths = [fast_length(x.shape[axis]) for axis in axes]
        circular = back(forward(tile.masked(x, 0, axes, 0), lengths) * forward(weights, lengths), lengths)
        return [circular[(..., *(slice(taps.shape[axis] - 1, x.shape[axis]) for axis in axes))]]

    def window(axis: int) -> Axis:
        return lambda domain: domain[axis].windows(1, 1 - taps.shape[axis], taps.shape[axis])

    batches = [[a if v.shape[a] == result.shape[a] else None for a in range(axes[0])] for v in (signal, taps)]
    factors = [Factor(result.shape[a], least=min(taps.shape[a], result.shape[a])) for a in axes]
    return Tiling(
        parallel(result.shape[: axes[0]]) + factors,
        [batches[0] + [window(axis) for axis in axes], batches[1] + [None] * len(axes)],
        [range(result.ndim)],
        emit,
        cost=3 * FFT_WORK,
        workspace=1,
    )
