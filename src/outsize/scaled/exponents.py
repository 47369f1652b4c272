"""Products of scales, which may leave float32's range although the values that they scale do not."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outsize.scaled.formats import E8M0

_FRACTION_BITS = 23
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1
_BIAS = 127  # of float32, and of E8M0, which is its exponent alone
_E8M0_NAN = 0xFF


def _bits(x: Any) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def clamp_exponent(exponent: Any) -> jax.Array:
    """The nearest exponent whose power and its inverse are both normal; XLA flushes denormals to zero."""
    return lax.clamp(np.int32(-126), exponent, np.int32(126))


def power_of_two(exponent: Any) -> jax.Array:
    """Exactly ``2.0 ** clamp_exponent(exponent)``."""
    return lax.bitcast_convert_type((clamp_exponent(exponent) + _BIAS) << _FRACTION_BITS, jnp.float32)


def exponent_of(x: jax.Array) -> jax.Array:
    """Return ``floor(log2(abs(x)))`` for a normal float32, -127 below those, and 128 for inf and NaN."""
    return ((_bits(x) >> _FRACTION_BITS) & 0xFF) - _BIAS


def as_e8m0(exponent: jax.Array, is_nan: Any) -> jax.Array:
    """Return ``2**exponent`` in E8M0, or NaN where ``is_nan``."""
    return lax.bitcast_convert_type(jnp.where(is_nan, _E8M0_NAN, exponent + _BIAS).astype(jnp.uint8), E8M0)


def exponent_to_fit(magnitude: jax.Array, peak: float) -> jax.Array:
    """The least ``k`` with ``magnitude <= peak * 2**k``."""
    return (_bits(magnitude) - np.float32(peak).view(np.int32) + _FRACTION_MASK) >> _FRACTION_BITS


class ScaleFactor(NamedTuple):
    """``mantissa * 2**exponent``. The mantissa's magnitude is in [1, 2), or is zero, inf or NaN."""

    mantissa: jax.Array
    exponent: jax.Array

    def times(self, other: "ScaleFactor") -> "ScaleFactor":
        return factor(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def over(self, other: "ScaleFactor") -> "ScaleFactor":
        return factor(self.mantissa / other.mantissa, self.exponent - other.exponent)


@jax.jit
def factor(x: Any, exponent: Any = 0) -> ScaleFactor:
    """``x * 2**exponent`` as a `ScaleFactor`."""
    if jnp.result_type(x) == E8M0:
        code = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32)
        return ScaleFactor(jnp.where(code == _E8M0_NAN, jnp.nan, jnp.float32(1)), code - _BIAS + exponent)
    x = jnp.asarray(x, jnp.float32)
    biased = (_bits(x) >> _FRACTION_BITS) & 0xFF
    normal = (biased != 0) & (biased != 0xFF)
    own = jnp.where(normal, biased - _BIAS, 0)
    mantissa = lax.bitcast_convert_type(_bits(x) - (own << _FRACTION_BITS), jnp.float32)
    return ScaleFactor(mantissa, jnp.where(normal, own + exponent, 0))


def in_two_steps(by: ScaleFactor) -> tuple[jax.Array, jax.Array]:
    """Split a factor in two that lead the same way, so that neither leaves the range before the product."""
    half = by.exponent >> 1
    return by.mantissa * power_of_two(half), power_of_two(by.exponent - half)


@jax.jit
def multiplied(x: jax.Array, by: ScaleFactor) -> jax.Array:
    """``x * by``."""
    first, second = in_two_steps(by)
    return x * first * second
