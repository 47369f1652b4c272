"""Measuring a scale and rounding to it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outsize.errors import UnsupportedError
from outsize.scaled.array import ScaledArray, assemble
from outsize.scaled.exponents import ScaleFactor, clamp_exponent, exponent_to_fit, factor, power_of_two
from outsize.scaled.formats import FORMATS, NARROW, ScalingError, checked_dtype
from outsize.scaled.layout import ScaleLayout, measured_over


def as_scaled(x: Any, dtype: Any, *, axis: Any = None, block: int | None = None) -> ScaledArray:
    """Round ``x`` to ``dtype``, with the power-of-two scale that best uses that dtype's range.

    Args:
        x: An array, or a `ScaledArray` to round again.
        dtype: float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8.
        axis: The axis or axes that share a scale; by default all. ``axis=-1`` gives a scale per row.
        block: Gives a scale to each run of this many elements along ``axis`` (by default the last),
            whose length need not be a multiple.

    Inf and NaN are left out of the measurement. float8_e4m3fn holds a stray inf as NaN; int8 holds it as
    127 or -128, and a stray NaN as 0. Gradients pass straight through the rounding.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.as_scaled(jnp.array([[1.0, 3.0], [2.0**-70, 2.0**-71]]), jnp.float8_e4m3fn, axis=1)
    >>> x
    ScaledArray(float8_e4m3fn[2, 2], scale=float32[2, 1])
    >>> x.data.tolist()
    [[128.0, 384.0], [256.0, 128.0]]
    """
    dtype = checked_dtype(dtype, NARROW, "as_scaled's dtype")
    if isinstance(x, ScaledArray):
        x = x.to_array()
    elif not isinstance(x, jax.Array):
        x = jnp.asarray(jax.tree.map(_integers_as_floats, x))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ScalingError(f"as_scaled takes real numbers, not {x.dtype}; scale x.real and x.imag apart.")
    return measure(x, dtype, measured_over(x.shape, axis, block))


def _integers_as_floats(x: Any) -> Any:
    """JAX would wrap an int64 into an int32."""
    is_integer = not isinstance(x, jax.Array) and np.asarray(x).dtype.kind in "iu"
    return np.asarray(x, np.float32) if is_integer else x


@partial(jax.jit, static_argnames=("dtype", "layout", "loud"))
def measure(x: jax.Array, dtype: np.dtype, layout: ScaleLayout, loud: bool = False) -> ScaledArray:
    """Round ``x``. If ``loud``, an inf or NaN that int8 cannot hold turns its scale into NaN."""
    limits = FORMATS[dtype]
    x = x.astype(jnp.float32)
    values = lax.stop_gradient(x)
    finite = jnp.isfinite(values)
    magnitude = layout.reduce(jnp.where(finite, jnp.abs(values), 0))
    exponent = jnp.where(magnitude > 0, exponent_to_fit(magnitude, limits.peak), 0)
    values = jnp.where(finite, jnp.clip(values, -limits.ceiling, limits.ceiling), values)
    if not limits.has_inf:
        # Zeros and infinities alone, as in a mask, are held exactly by data that overflows when decoded.
        is_mask = (magnitude == 0) & (layout.reduce(jnp.isinf(values).astype(jnp.float32)) > 0)
        exponent = jnp.where(is_mask, 126, exponent)
    scale, inverse = power_of_two(exponent), layout.spread(power_of_two(-exponent))
    values = values * inverse
    # A value that XLA computes twice, once to measure it, may come out larger the second time.
    bounded = finite if limits.has_inf else finite | layout.spread(is_mask)
    values = jnp.where(bounded, jnp.clip(values, -limits.largest, limits.largest), values)
    if loud and dtype == jnp.int8:
        scale = jnp.where(
            layout.reduce((~bounded | jnp.isnan(values)).astype(jnp.float32)) > 0, jnp.nan, scale
        )
    return assemble(straight_through(_cast(values, dtype), x * inverse), scale, layout)


def _cast(values: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.int8:
        values = jnp.clip(jnp.round(jnp.where(jnp.isnan(values), 0, values)), -128, 127)
    return values.astype(dtype)


@jax.jit
def rescaled(x: ScaledArray, gain: ScaleFactor) -> ScaledArray:
    """``x * gain``. The scale takes the gain; the data takes its sign, and whatever would leave the range."""
    mantissa, exponent = factor(x.scale).times(gain)
    shift = power_of_two(exponent - clamp_exponent(exponent))
    # A scale of zero would let no gradient through the data.
    shift, mantissa = jnp.where(mantissa == 0, 0, shift), jnp.where(mantissa == 0, 1, mantissa)
    if x.dtype != jnp.int8:  # whose -128 has no negative
        shift, mantissa = jnp.where(mantissa < 0, -shift, shift), jnp.abs(mantissa)
    values = x.data.astype(jnp.float32) * x.layout.spread(shift)
    if x.dtype == jnp.float8_e4m3fn:  # An overflow should decode as inf, not NaN.
        values = jnp.clip(values, -FORMATS[x.dtype].largest, FORMATS[x.dtype].largest)
    return assemble(_cast(values, x.dtype), mantissa * power_of_two(exponent), x.layout)


def exact_scalar(x: jax.Array, dtype: np.dtype) -> ScaledArray:
    """One number, without rounding: the float32 scale holds its magnitude, and so carries its gradient."""
    sign = jnp.where(x < 0, jnp.float32(-1), jnp.float32(1))
    return ScaledArray(sign.astype(dtype), (x.astype(jnp.float32) * sign).reshape(()))


@jax.custom_jvp
def straight_through(value: jax.Array, ideal: jax.Array) -> jax.Array:
    """``value``, with the derivative of ``ideal``."""
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, ideal = primals
    if value.dtype == jnp.int8:
        raise UnsupportedError(
            "A gradient cannot pass through the int8 data of a ScaledArray, since JAX gives integers no "
            "derivative. Differentiate inside, as autoscale(jax.grad(f)), or use a float dtype."
        )
    return straight_through(value, ideal), tangents[1].astype(value.dtype)
