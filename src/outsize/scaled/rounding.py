"""Making `ScaledArray`s: measuring a scale and rounding to it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.scaled.array import ScaledArray, assemble, is_scaled
from outsize.scaled.exponents import ScaleFactor, clamp_exponent, factor, power_of_two
from outsize.scaled.formats import (
    E8M0,
    FLOAT32,
    FORMATS,
    NARROW,
    SCALE_DTYPES,
    ScalingError,
    checked_dtype,
    is_float,
)
from outsize.scaled.layout import ScaleLayout, measured_over
from outsize.scaled.quantizing import cast, quantize

AxisChoice = int | tuple[int, ...] | None


def as_scaled(
    x: Any, dtype: Any, *, axis: AxisChoice = None, block: int | None = None, scale_dtype: Any = jnp.float32
) -> Any:
    """Round ``x`` to ``dtype``, with the power-of-two scale that best uses that dtype's range.

    An E8M0 scale follows section 6.3 of version 1.0 of the Microscaling specification, so the largest
    elements of a block can clip, by up to 12.5% in MXFP8 and 25% in MXFP4.

    Args:
        x: An array, a `ScaledArray` to round again, or a pytree. In a pytree each float array is scaled,
            with a single scale if it lacks ``axis``, and other leaves are left alone.
        dtype: float16, bfloat16, a signed FP8 type, float4_e2m1fn, int8 or int4.
        axis: The axis or axes that share a scale; by default all. ``axis=-1`` gives a scale per row.
        block: Gives a scale to each run of this many elements along ``axis`` (by default the last),
            whose length need not be a multiple.
        scale_dtype: float32, or float8_e8m0fnu for scales of one byte that are chosen as the OCP
            Microscaling specification says. With ``block=32`` that gives MXFP8 and MXFP4.

    Inf and NaN are left out of the measurement. A dtype with no inf holds a stray one as NaN. int8 holds it
    as 127 or -128, and a stray NaN as 0. With four bits, either makes its scale NaN. Gradients pass straight
    through the rounding.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.as_scaled(jnp.array([[1.0, 3.0], [2.0**-70, 2.0**-71]]), jnp.float8_e4m3fn, axis=1)
    >>> x
    ScaledArray(float8_e4m3fn[2, 2], scale=float32[2, 1])
    >>> x.data.tolist()
    [[128.0, 384.0], [256.0, 128.0]]
    >>> oz.as_scaled({"w": jnp.full(3, 448.0), "step": 7}, jnp.float8_e4m3fn)
    {'step': 7, 'w': ScaledArray(float8_e4m3fn[3], scale=1)}
    """
    dtype = checked_dtype(dtype, NARROW, "as_scaled's dtype")
    scale_dtype = checked_dtype(scale_dtype, SCALE_DTYPES, "scale_dtype")

    def scale(x: Any, layout: ScaleLayout) -> ScaledArray:
        return measure(x.to_array() if is_scaled(x) else x, dtype, layout, scale_dtype)

    return map_floats("as_scaled", scale, x, axis, block)


def map_floats(
    caller: str, f: Callable[[Any, ScaleLayout], Any], tree: Any, axis: AxisChoice, block: int | None
) -> Any:
    """Replace a lone array, or each float array and `ScaledArray` of a pytree, with ``f(array, layout)``."""
    if _is_one_array(tree):
        x = tree if isinstance(tree, ScaledArray | jax.Array) else _as_array(caller, tree)
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise ScalingError(f"{caller} takes real numbers, not {x.dtype}; scale x.real and x.imag apart.")
        return f(x, measured_over(x.shape, axis, block))

    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_scaled)
    floats = {i: x for i, x in enumerate(leaves) if is_scaled(x) or is_float(x)}
    if floats:  # an axis that no array has is a mistake
        measured_over(max((x.shape for x in floats.values()), key=len), axis, block)
    axes = axis if isinstance(axis, tuple | list) else [axis or 0] * (axis is not None or block is not None)
    for i, x in floats.items():
        has_axes = all(-x.ndim <= a < x.ndim for a in axes)
        layout = measured_over(x.shape, axis, block) if has_axes else ScaleLayout(x.shape)
        leaves[i] = f(x if isinstance(x, ScaledArray | jax.Array) else _as_array(caller, x), layout)
    return structure.unflatten(leaves)


def _is_one_array(x: Any) -> bool:
    """Return True for a leaf, and for nested lists of numbers, which spell an array rather than a pytree."""

    def is_numbers(x: Any) -> bool:
        if type(x) in (list, tuple):
            return all(map(is_numbers, x))
        return isinstance(x, int | float | complex | np.generic)

    return is_scaled(x) or jax.tree_util.all_leaves([x]) or is_numbers(x)


def _as_array(caller: str, x: Any) -> jax.Array:
    try:
        return jnp.asarray(jax.tree.map(_integers_as_floats, x))
    except (TypeError, ValueError) as error:
        raise ScalingError(f"{caller} takes an array of numbers, or a pytree of arrays: {error}") from None


def _integers_as_floats(x: Any) -> Any:
    """JAX would wrap an int64 into an int32."""
    is_integer = not isinstance(x, jax.Array) and np.asarray(x).dtype.kind in "iu"
    return np.asarray(x, np.float32) if is_integer else x


def measure(
    x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype = FLOAT32, loud: bool = False
) -> ScaledArray:
    """Round ``x``. If ``loud``, an inf or NaN that int8 cannot hold turns its scale into NaN."""
    data, scale = quantize(x, dtype, layout, scale_dtype, loud)
    return assemble(data, scale, layout)


@jax.jit
def rescaled(x: ScaledArray, gain: ScaleFactor) -> ScaledArray:
    """``x * gain``. The scale takes the gain; the data takes its sign, and whatever would leave the range."""
    limits = FORMATS[x.dtype]
    mantissa, exponent = factor(x.scale).times(gain)
    shift = power_of_two(exponent - clamp_exponent(exponent))
    # A scale of zero would let no gradient through the data.
    shift, mantissa = jnp.where(mantissa == 0, 0, shift), jnp.where(mantissa == 0, 1, mantissa)
    if not limits.is_integer:  # whose least value has no negative
        shift, mantissa = jnp.where(mantissa < 0, -shift, shift), jnp.abs(mantissa)
    values = x.data.astype(jnp.float32) * x.layout.spread(shift)
    if not (limits.has_inf or limits.is_integer):  # An overflow should decode as inf, not NaN.
        values = jnp.clip(values, -limits.largest, limits.largest)
    return assemble(cast(values, x.dtype), mantissa * power_of_two(exponent), x.layout)


def with_float32_scale(x: ScaledArray) -> ScaledArray:
    """Return ``x`` with a scale that arithmetic can be done on."""
    return rescaled(x, factor(1.0)) if x.scale.dtype == E8M0 else x


def exact_scalar(x: jax.Array, dtype: np.dtype) -> ScaledArray:
    """One number, without rounding: the float32 scale holds its magnitude, and so carries its gradient."""
    sign = jnp.where(x < 0, jnp.float32(-1), jnp.float32(1))
    return ScaledArray(sign.astype(dtype), (x.astype(jnp.float32) * sign).reshape(()))
