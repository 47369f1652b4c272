"""The dtypes that scaled data and its scales may have."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from outsize.errors import OutsizeError


class ScalingError(OutsizeError, ValueError):
    """A dtype, scale, axis or block does not describe a scaled array."""


@dataclass(frozen=True)
class NumberFormat:
    """What rounding needs to know about a dtype."""

    bits: int
    precision: int  # significant bits
    peak: float  # Measuring brings the largest magnitude into (peak / 2, peak].
    largest: float
    ceiling: float  # Any larger float32 might round up to 2**128, and so decode as inf.
    is_integer: bool = False
    has_inf: bool = False
    has_nan: bool = False


def _floating(dtype: Any, has_inf: bool = True, has_nan: bool = True) -> NumberFormat:
    info = jnp.finfo(dtype)
    largest, ceiling = float(info.max), (2 - float(info.eps)) * 2.0**127
    # A peak near float32's own limit would overflow in the products of a matmul.
    peak = min(largest, 2.0**16)
    return NumberFormat(info.bits, info.nmant + 1, peak, largest, ceiling, has_inf=has_inf, has_nan=has_nan)


FORMATS = {
    np.dtype(jnp.int8): NumberFormat(8, 7, 127.0, 127.0, 63 * 2.0**122, is_integer=True),
    np.dtype(jnp.float8_e5m2): _floating(jnp.float8_e5m2),
    np.dtype(jnp.float8_e4m3fn): _floating(jnp.float8_e4m3fn, has_inf=False),
    np.dtype(jnp.bfloat16): _floating(jnp.bfloat16),
    np.dtype(jnp.float16): _floating(jnp.float16),
    np.dtype(jnp.float32): _floating(jnp.float32),
    np.dtype(jnp.int4): NumberFormat(4, 3, 7.0, 7.0, 3 * 2.0**126, is_integer=True),
    np.dtype(jnp.float4_e2m1fn): _floating(jnp.float4_e2m1fn, has_inf=False, has_nan=False),
    np.dtype(jnp.float8_e5m2fnuz): _floating(jnp.float8_e5m2fnuz, has_inf=False),
    np.dtype(jnp.float8_e4m3fnuz): _floating(jnp.float8_e4m3fnuz, has_inf=False),
    np.dtype(jnp.float8_e4m3b11fnuz): _floating(jnp.float8_e4m3b11fnuz, has_inf=False),
    np.dtype(jnp.float8_e4m3): _floating(jnp.float8_e4m3),
    np.dtype(jnp.float8_e3m4): _floating(jnp.float8_e3m4),
}
NARROW = tuple(dtype for dtype in FORMATS if dtype.itemsize < 4)
NARROW_FLOATS = frozenset(dtype for dtype in NARROW if not FORMATS[dtype].is_integer)

FLOAT32, E8M0 = np.dtype(jnp.float32), np.dtype(jnp.float8_e8m0fnu)
SCALE_DTYPES = FLOAT32, E8M0


def checked_dtype(dtype: Any, allowed: Iterable[np.dtype], what: str) -> np.dtype:
    """``dtype`` as NumPy's class, if it is one of those allowed."""
    for candidate in allowed:
        try:
            if candidate == dtype:
                return candidate
        except TypeError:  # not a dtype at all
            break
    names = ", ".join(candidate.name for candidate in allowed)
    raise ScalingError(f"{what} is {getattr(dtype, '__name__', dtype)}; use one of {names}.")


def widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The dtype with the most bits, and among those the float with the most precision, then range."""

    def width(dtype: np.dtype) -> tuple[int, bool, int, float, str]:
        limits = FORMATS[dtype]
        return limits.bits, not limits.is_integer, limits.precision, limits.largest, dtype.name

    return max(dtypes, key=width)


def in_whole_bytes(dtype: np.dtype) -> np.dtype:
    """Return ``dtype``, or for a four-bit one the eight-bit dtype that holds all its values."""
    limits = FORMATS[dtype]
    if limits.bits >= 8:
        return dtype
    return np.dtype(jnp.int8 if limits.is_integer else jnp.float8_e4m3fn)


@functools.cache
def holds_exactly(dtype: np.dtype, other: np.dtype) -> bool:
    """Return True if every value of the dtype ``other`` is also a value of ``dtype``."""
    if other.itemsize > 1:
        return dtype in (other, FLOAT32)
    values = np.arange(2 ** FORMATS[other].bits, dtype=np.uint8).view(other).astype(np.float32)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(np.float32), values, equal_nan=True)


def is_float(x: Any) -> bool:
    """Whether an array, an abstract value or a `ScaledValue` holds real floating-point numbers."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
