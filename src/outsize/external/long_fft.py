"""Fourier transforms along an axis that no tile can hold, as a few passes of shorter ones.

The stored axis is seen as a matrix, which takes a pass over its columns, one over its rows and one to
transpose it: Cooley and Tukey's method in its "four-step" form. A length that cannot be folded so, such as a
prime, becomes a convolution of one that can: Bluestein's method.
"""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import FftType

from outsize.external.views import Reshaped
from outsize.ir.graph import DType, Node
from outsize.machine import Machine
from outsize.rewrites.fft import fits_whole, footprint
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.fft import INVERSES, AxisTransform, Twiddle, chirp_p, fast_length

_SHORT = 64  # points that are never worth splitting
_FEW_ROWS = 256  # a tile may always span so many runs of a file
_SHORT_RUN, _LONG_RUN = 256, 4096  # bytes: with less than the first, seeks cost more than further passes


@rewrite("fft_along")
def long_axis(node: Node, context: RewriteContext) -> Proposal:
    transform: AxisTransform = node.params["transform"]
    (operand,), length = node.inputs, transform.length
    if transform.twiddle or length <= _SHORT:
        return None
    folding = _Folding(context.machine, transform.dtype, math.prod(operand.shape[transform.axis + 1 :]))
    fits = fits_whole(transform.kind, [length], transform.dtype, context.machine)
    if fits and folding.has_runs(length, _SHORT_RUN):
        return None
    if rows := folding.rows(length):
        is_complex = jnp.issubdtype(operand.dtype, jnp.complexfloating) and transform.kind != FftType.RFFT
        method = _of_hermitian if transform.kind == FftType.IRFFT else _of_complex if is_complex else _of_real
        return lambda x: method(x, transform, rows, length // rows)
    if fits:
        return transform.by_transposing
    return functools.partial(_bluestein, transform=transform, folding=folding)


class _Folding:
    """Chooses the matrix into which an axis is folded. Each of its elements is a run of ``inner`` numbers."""

    def __init__(self, machine: Machine, dtype: DType, inner: int) -> None:
        self.machine, self.dtype, self.inner = machine, dtype, inner
        self.room = machine.working // 2  # for one tile

    def _holds(self, length: int) -> bool:
        return length <= _SHORT or footprint(FftType.FFT, [length], self.dtype) <= self.room

    def has_runs(self, length: int, run: int) -> bool:
        """Return True if a tile that spans an axis of this length can read it in runs of so many bytes."""
        return length <= _FEW_ROWS or 2 * length * min(run, self.inner * self.dtype.itemsize) <= self.room

    def _suits(self, length: int, run: int) -> bool:
        return self._holds(length) and self.has_runs(length, run)

    def rows(self, length: int) -> int | None:
        """Return the number of rows, or None if the length has too large a prime factor."""
        primes = _prime_factors(length)
        if not self._holds(primes[-1]):
            return None
        divisors = {1}
        for prime in primes:
            divisors |= {prime * divisor for divisor in divisors}
        proper = sorted(divisors)[1:-1]
        columns = _Folding(self.machine, self.dtype, length * self.inner)
        allowed = [n for n in proper if columns._suits(n, _SHORT_RUN)] or proper[:1]
        # Few rows make long runs, and with an even number the half of a spectrum needs no padding.
        for run in (_LONG_RUN, _SHORT_RUN):
            if enough := [n for n in allowed if self._suits(length // n, run)]:
                return min(enough, key=lambda n: n * (1 + n % 2))
        return max(allowed, default=None)  # and the rows are folded in turn


def _prime_factors(number: int) -> list[int]:
    primes, factor = [], 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            primes.append(factor)
            number //= factor
    return [*primes, number]


def _resized(x: Array, axis: int, length: int, first: int = 0) -> Array:
    """Return ``length`` elements along an axis, with zeros after its end."""
    if first or length < x.shape[axis]:
        x = lax.slice_in_dim(x, first, min(first + length, x.shape[axis]), axis=axis)
    missing = [(0, length - n if a == axis else 0) for a, n in enumerate(x.shape)]
    return x if length == x.shape[axis] else jnp.pad(x, missing)


def _fold(x: Array, axis: int, rows: int, columns: int, first: int = 0) -> Array:
    """Show a part of an axis as a matrix. Its columns can only be read from a stored array."""
    return Reshaped((*x.shape[:axis], rows, columns, *x.shape[axis + 1 :]))(
        _resized(x, axis, rows * columns, first)
    )[0]


def _unfold(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def _columns_then_rows(
    matrix: Array, whole: AxisTransform, kinds: tuple[FftType, FftType], columns: int
) -> Array:
    """Transform a folded axis. The result's index at row i and column j is ``i + rows * j``."""
    axis, rows = whole.axis, matrix.shape[whole.axis]
    matrix = AxisTransform(axis, kinds[0], rows, whole.dtype, Twiddle(rows * columns))(matrix)
    return AxisTransform(axis + 1, kinds[1], columns, whole.dtype)(matrix)


def _of_complex(x: Array, whole: AxisTransform, rows: int, columns: int) -> Array:
    axis = whole.axis
    matrix = _columns_then_rows(_fold(x, axis, rows, columns), whole, (whole.kind, whole.kind), columns)
    return _unfold(matrix.swapaxes(axis, axis + 1), axis)


def _of_real(x: Array, whole: AxisTransform, rows: int, columns: int) -> Array:
    """Compute only the upper rows of the spectrum, since the lower are their mirror image."""
    axis, width = whole.axis, -(-whole.result_length // rows)
    upper = _columns_then_rows(_fold(x, axis, rows, columns), whole, (FftType.RFFT, FftType.FFT), columns)
    lower = jnp.flip(_resized(upper, axis, (rows - 1) // 2, first=1), (axis, axis + 1)).conj()
    matrix = jnp.concatenate([_resized(part, axis + 1, width) for part in (upper, lower)], axis)
    spectrum = _resized(_unfold(matrix.swapaxes(axis, axis + 1), axis), axis, whole.result_length)
    return (
        spectrum.conj() * whole.real_dtype.type(1 / whole.length) if whole.kind == FftType.IFFT else spectrum
    )


def _of_hermitian(x: Array, whole: AxisTransform, rows: int, columns: int) -> Array:
    """Transform only the left columns of the full spectrum, whose lower rows mirror ``x``."""
    axis = whole.axis
    upper = _fold(x, axis, (rows + 1) // 2, columns)
    lower = jnp.flip(_fold(x, axis, rows // 2, columns, first=1), (axis, axis + 1)).conj()
    matrix = jnp.concatenate([_resized(part, axis + 1, columns // 2 + 1) for part in (upper, lower)], axis)
    row, column = (lax.broadcasted_iota(np.int32, matrix.shape, a) for a in (axis, axis + 1))
    for frequency in _own_mirrors(whole.length):
        is_there = (row == frequency // columns) & (column == frequency % columns)
        matrix = jnp.where(is_there, matrix.real.astype(whole.dtype), matrix)
    matrix = _columns_then_rows(matrix, whole, (FftType.IFFT, FftType.IRFFT), columns)
    return _unfold(matrix.swapaxes(axis, axis + 1), axis)


def _own_mirrors(length: int) -> list[int]:
    """Return the frequencies whose imaginary parts are ignored, since a real signal cannot have them."""
    return [0] if length % 2 else [0, length // 2]


def _bluestein(x: Array, *, transform: AxisTransform, folding: _Folding) -> Array:
    """Since ``2 j k = j^2 + k^2 - (k - j)^2``, a transform is a convolution with a chirp between two more."""
    axis, kind, length, dtype = transform.axis, transform.kind, transform.length, transform.dtype
    given, wanted = x.shape[axis], transform.result_length
    if kind == FftType.IRFFT:  # each frequency stands for its mirror image too
        frequency = lax.broadcasted_iota(jnp.result_type(int), x.shape, axis)
        is_single = (frequency == 0) | (frequency == _own_mirrors(length)[-1])
        x = jnp.where(is_single, x.real.astype(dtype), 2 * x)
    size = fast_length(given + wanted - 1)
    rows = folding.rows(size) or 1
    columns = size // rows
    chirp = functools.partial(chirp_p.bind, shape=(rows, columns), dtype=dtype, length=length)

    def times(matrix: Array, factors: Array) -> Array:
        factors = _resized(factors, 0, matrix.shape[axis])
        return matrix.astype(dtype) * lax.broadcast_in_dim(factors, matrix.shape, [axis, axis + 1])

    def forward(matrix: Array, axis: int) -> Array:
        return _columns_then_rows(matrix, replace(transform, axis=axis), (FftType.FFT, FftType.FFT), columns)

    # Whole rows of zeros are added after folding, so that they are never stored. A convolution has no need of
    # frequencies in order, so nothing is transposed.
    matrix = _fold(x.conj() if kind in INVERSES else x, axis, -(-given // columns), columns)
    matrix = _resized(times(matrix, chirp(wrap=size)), axis, rows)
    matrix = times(forward(matrix, axis), forward(chirp(wrap=wanted).conj(), 0))
    matrix = AxisTransform(axis + 1, FftType.IFFT, columns, dtype)(matrix)
    matrix = AxisTransform(axis, FftType.IFFT, rows, dtype, Twiddle(size, comes_first=True))(matrix)
    matrix = times(_resized(matrix, axis, -(-wanted // columns)), chirp(wrap=size))
    if kind in INVERSES:
        matrix = (matrix.real if kind == FftType.IRFFT else matrix.conj()) * transform.real_dtype.type(
            1 / length
        )
    return _resized(_unfold(matrix, axis), axis, wanted)
