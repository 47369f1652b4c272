"""From an array to narrow data and a scale, and back. This works on plain arrays, below `ScaledArray`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outsize.errors import UnsupportedError
from outsize.scaled.exponents import (
    as_e8m0,
    exponent_of,
    exponent_to_fit,
    factor,
    in_two_steps,
    power_of_two,
)
from outsize.scaled.formats import E8M0, FLOAT32, FORMATS
from outsize.scaled.layout import ScaleLayout
from outsize.scaled.marks import mark

EXACT_CAST = "exact_cast"
_INF_BITS = 0x7F800000
_MASK_EXPONENT = 126  # under this scale, the largest value of every format decodes as inf


@partial(jax.jit, static_argnames=("dtype", "layout", "scale_dtype", "loud"))
def quantize(
    x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype = FLOAT32, loud: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Return the data and the measured scale of ``x``. The data has the derivative of ``x / scale``.

    An inf or NaN that the data cannot hold turns its scale into NaN; for int8, only if ``loud``.
    """
    x = x.astype(jnp.float32)
    values, exponent, has_stray = _fitted(lax.stop_gradient(x), dtype, layout, scale_dtype)
    is_lost = has_stray if not FORMATS[dtype].has_nan and (loud or dtype != jnp.int8) else False
    if scale_dtype == E8M0:
        scale = as_e8m0(exponent, is_lost)
    else:
        scale = jnp.where(is_lost, jnp.nan, power_of_two(exponent))
    return straight_through(cast(values, dtype), _shifted(x, -exponent, layout, scale_dtype)), scale


def rounded(x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype) -> jax.Array:
    """Return the values that `quantize` would hold, in the dtype of ``x``. Inf and NaN stay as they are."""
    single = x.astype(jnp.float32)
    values, exponent, _ = _fitted(single, dtype, layout, scale_dtype)
    values = _shifted(on_grid(values, dtype), exponent, layout, scale_dtype)
    if x.dtype.itemsize < 4:  # whose own largest value may have been rounded up
        values = jnp.clip(values, -float(jnp.finfo(x.dtype).max), float(jnp.finfo(x.dtype).max))
    return jnp.where(jnp.isfinite(single), values.astype(x.dtype), x)


def _fitted(
    x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return ``x`` over its scales, their exponents, and which of them cover a stray inf or NaN.

    No full-size mask has two users, or the engine would store it between measuring and rounding.
    """
    limits = FORMATS[dtype]
    magnitude = layout.reduce(jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), 0))
    if scale_dtype == E8M0:  # Section 6.3 of the OCP Microscaling specification, under which values may clip.
        exponent = jnp.maximum(exponent_of(magnitude) - math.floor(math.log2(limits.peak)), -127)
    else:
        exponent = exponent_to_fit(magnitude, limits.peak)
    exponent = jnp.where(magnitude > 0, exponent, 0)

    # As integers, the magnitudes of NaN lie above that of inf.
    top = layout.reduce(lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF)
    has_stray, infinity = top >= _INF_BITS, jnp.float32(jnp.inf)
    if not limits.has_inf:
        # Zeros and infinities alone, as in a mask, are held exactly by data that overflows when decoded.
        is_mask = (magnitude == 0) & (top == _INF_BITS)
        exponent, has_stray = jnp.where(is_mask, _MASK_EXPONENT, exponent), has_stray & ~is_mask
        infinity = layout.spread(jnp.where(is_mask, limits.largest, infinity))

    values = _shifted(jnp.clip(x, -limits.ceiling, limits.ceiling), -exponent, layout, scale_dtype)
    # A value that XLA computes twice, once to measure it, may come out larger the second time.
    values = jnp.clip(values, -limits.largest, limits.largest)
    return jnp.where(jnp.isinf(x), jnp.clip(x, -infinity, infinity), values), exponent, has_stray


def _shifted(x: jax.Array, exponent: jax.Array, layout: ScaleLayout, scale_dtype: np.dtype) -> jax.Array:
    """Return ``x * 2**exponent``, with the exponents that a scale of ``scale_dtype`` can have."""
    if scale_dtype != E8M0:
        return x * layout.spread(power_of_two(exponent))
    first, second = in_two_steps(factor(1.0, exponent))
    return x * layout.spread(first) * layout.spread(second)


def dequantize(data: jax.Array, scale: jax.Array, layout: ScaleLayout) -> jax.Array:
    """Return ``data * scale`` in float32."""
    values = jnp.astype(data, jnp.float32)
    if scale.dtype != E8M0:
        return values * layout.spread(scale)
    first, second = in_two_steps(factor(scale))  # since 2**-127 is a denormal, which XLA flushes to zero
    return values * layout.spread(first) * layout.spread(second)


def on_grid(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Round float32 values to the spacing of ``dtype``, ties to even, with no limit on their size.

    Two casts would not do: on a GPU, XLA drops a cast to a narrow float that is at once cast back.
    """
    if FORMATS[dtype].is_integer:
        return jnp.round(values)
    info = jnp.finfo(dtype)
    last_bit = jnp.maximum(exponent_of(values), info.minexp) - info.nmant
    return jnp.round(values * power_of_two(-last_bit)) * power_of_two(last_bit)


def cast(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Round float32 values to ``dtype`` with no further scale, even under an enclosing `autoscale`."""
    limits = FORMATS[dtype]
    if limits.is_integer:
        values = jnp.round(jnp.where(jnp.isnan(values), 0, values))
        values = jnp.clip(values, -limits.largest - 1, limits.largest)
    with mark(EXACT_CAST):
        return lax.convert_element_type(values, dtype)


def halved(x: jax.Array) -> jax.Array:
    """Return float32 values in 16 bits, from which any format of up to 6 significant bits rounds alike.

    The last bit that is kept is set if any that is dropped was. So rounding again is not double rounding.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    upper = (bits >> 16) | jnp.minimum(bits & 0xFFFF, 1)
    return lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)


@jax.custom_jvp
def straight_through(value: jax.Array, ideal: jax.Array) -> jax.Array:
    """``value``, with the derivative of ``ideal``."""
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, ideal = primals
    limits = FORMATS.get(value.dtype)
    if limits is not None and (limits.is_integer or limits.bits < 8):
        cause = "integers no derivative" if limits.is_integer else "its cotangent the same four bits"
        raise UnsupportedError(
            f"A gradient cannot pass through the {value.dtype} data of a ScaledArray, since JAX gives "
            f"{cause}. Differentiate inside, as autoscale(jax.grad(f)), or use cast_forward on a plain array."
        )
    return straight_through(value, ideal), tangents[1].astype(value.dtype)
