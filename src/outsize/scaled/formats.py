"""The dtypes that scaled data may have."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from outsize.errors import OutsizeError


class ScalingError(OutsizeError, ValueError):
    """A dtype, scale, axis or block does not describe a scaled array."""


@dataclass(frozen=True)
class Format:
    """What rounding needs to know about a dtype."""

    peak: float  # Measuring brings the largest magnitude into (peak / 2, peak].
    largest: float
    ceiling: float  # Any larger float32 might round up to 2**128, and so decode as inf.
    has_inf: bool


def _floating(dtype: Any, has_inf: bool = True) -> Format:
    info = jnp.finfo(dtype)
    # A peak near float32's own limit would overflow in the products of a matmul.
    return Format(min(float(info.max), 2.0**16), float(info.max), (2 - float(info.eps)) * 2.0**127, has_inf)


# From the narrowest to the widest.
FORMATS = {
    np.dtype(jnp.int8): Format(127.0, 127.0, 63 * 2.0**122, has_inf=False),
    np.dtype(jnp.float8_e5m2): _floating(jnp.float8_e5m2),
    np.dtype(jnp.float8_e4m3fn): _floating(jnp.float8_e4m3fn, has_inf=False),
    np.dtype(jnp.bfloat16): _floating(jnp.bfloat16),
    np.dtype(jnp.float16): _floating(jnp.float16),
    np.dtype(jnp.float32): _floating(jnp.float32),
}
NARROW = tuple(dtype for dtype in FORMATS if dtype.itemsize < 4)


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
    """The dtype with the most bytes, and among those the float with the most precision."""
    return max(dtypes, key=list(FORMATS).index)


def is_float(x: Any) -> bool:
    """Whether an array, an abstract value or a `ScaledValue` holds real floating-point numbers."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
