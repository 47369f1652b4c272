"""Rounding a value, or its cotangent, to a format: the two casts of FP8 training, and ``astype``."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from outsize.scaled.array import ScaledArray, assemble, is_scaled
from outsize.scaled.formats import (
    FLOAT32,
    NARROW,
    NARROW_FLOATS,
    SCALE_DTYPES,
    checked_dtype,
    holds_exactly,
    is_float,
)
from outsize.scaled.interpreter import RESULT, ROUNDING, Scaler
from outsize.scaled.layout import ScaleLayout, measured_over
from outsize.scaled.marks import mark_of, marked
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import EXACT_CAST, cast, rounded, straight_through
from outsize.scaled.rounding import AxisChoice, map_floats, measure
from outsize.scaled.values import Ancestry, ScaledValue, ancestry_of, descend, result_type, wide


def cast_forward(
    x: Any, dtype: Any, *, axis: AxisChoice = None, block: int | None = None, scale_dtype: Any = None
) -> Any:
    """Round a value to ``dtype`` at a measured scale, and pass its cotangent through unchanged.

    A plain array keeps its own dtype, and its infinities and NaNs. Under `autoscale`, a matmul then takes the
    narrow data. A `ScaledArray` becomes one of ``dtype``, with its own layout unless another is given.
    ``x`` may be a pytree, and the other arguments are those of `as_scaled`.

    >>> import jax, jax.numpy as jnp, outsize as oz
    >>> x = jnp.array([16.0, 19.5]) * 2.0**-90
    >>> (oz.cast_forward(x, jnp.float8_e4m3fn) * 2.0**90).tolist()
    [16.0, 20.0]
    >>> jax.grad(lambda x: oz.cast_forward(x, jnp.float8_e4m3fn) @ jnp.array([16.0, 19.5]))(x).tolist()
    [16.0, 19.5]
    """
    dtype = checked_dtype(dtype, NARROW, "cast_forward's dtype")
    scales = _checked_scale_dtype(scale_dtype)

    def forward(x: Any, layout: ScaleLayout) -> Any:
        if not is_scaled(x):
            return _round_value(x, dtype, layout, scales) if is_float(x) else x
        if axis is None and block is None and scale_dtype is None:
            return x.astype(dtype)
        layout = x.layout if axis is None and block is None else layout
        return measure(x.to_array(), dtype, layout, scales, loud=True)

    return map_floats("cast_forward", forward, x, axis, block)


def cast_backward(
    x: Any, dtype: Any, *, axis: AxisChoice = None, block: int | None = None, scale_dtype: Any = None
) -> Any:
    """Return ``x`` unchanged, and round its cotangent to ``dtype`` at a measured scale.

    Under ``autoscale(jax.grad(f))``, the matmuls of the backward pass then take the narrow data. ``x`` may be
    a pytree, and the other arguments are those of `as_scaled`. Like any `jax.custom_vjp`, this has no
    forward-mode derivative.

    >>> import jax, jax.numpy as jnp, outsize as oz
    >>> weights = jnp.array([16.0, 19.5]) * 2.0**-90
    >>> gradient = jax.grad(lambda x: oz.cast_backward(x, jnp.float8_e5m2) @ weights)(jnp.ones(2))
    >>> (gradient * 2.0**90).tolist()
    [16.0, 20.0]
    """
    dtype = checked_dtype(dtype, NARROW, "cast_backward's dtype")
    scales = _checked_scale_dtype(scale_dtype)

    def backward(x: Any, layout: ScaleLayout) -> Any:
        if not is_scaled(x):
            return _round_cotangent(x, dtype, layout, scales) if is_float(x) else x
        # The cotangent of the data is that of the value times the scale.
        return assemble(
            backward(x.data, x.layout if axis is None and block is None else layout), x.scale, x.layout
        )

    return map_floats("cast_backward", backward, x, axis, block)


def _checked_scale_dtype(scale_dtype: Any) -> np.dtype:
    return FLOAT32 if scale_dtype is None else checked_dtype(scale_dtype, SCALE_DTYPES, "scale_dtype")


def _round_value(x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype) -> jax.Array:
    axis, block = layout.from_the_end()
    return straight_through(_round(x, dtype=dtype.name, axis=axis, block=block, scales=scale_dtype.name), x)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _round_cotangent(x: jax.Array, dtype: np.dtype, layout: ScaleLayout, scale_dtype: np.dtype) -> jax.Array:
    return x


_round_cotangent.defvjp(
    lambda x, *_: (x, None),
    lambda dtype, layout, scale_dtype, _, cotangent: (_round_value(cotangent, dtype, layout, scale_dtype),),
)


def _layout(shape: tuple[int, ...], axis: Any, block: int | None) -> ScaleLayout:
    """Return the layout that `ScaleLayout.from_the_end` described, for an array with any leading axes."""
    return (
        ScaleLayout(shape) if block is None and len(axis) == len(shape) else measured_over(shape, axis, block)
    )


@marked(ROUNDING)
def _round(x: jax.Array, *, dtype: str, axis: Any, block: int | None, scales: str) -> jax.Array:
    return rounded(x, np.dtype(dtype), _layout(x.shape, axis, block), np.dtype(scales))


@Scaler.mark_rule(ROUNDING)
def _round_to_narrow(
    scaler: Scaler, eqn: JaxprEqn, x: Any, *, dtype: str, axis: Any, block: int | None, scales: str
) -> list[ScaledValue]:
    layout = _layout(x.shape, axis, block)
    ancestry = ancestry_of(x) or Ancestry(scaler.dtype, frozenset([layout]))
    if result_type(eqn).dtype.itemsize > 4:  # a narrow form stands for a float32
        return [ScaledValue(ancestry, evaluate(eqn, [x])[0])]
    held = scaler.round(x, np.dtype(dtype), layout, scaler.caller, "operand", np.dtype(scales))
    values = _round(wide(x).astype(jnp.float32), dtype=dtype, axis=axis, block=block, scales=scales)
    return [ScaledValue(ancestry, values, held, is_cast=True)]


@Scaler.rule("convert_element_type")
def _convert(scaler: Scaler, eqn: JaxprEqn, x: Any) -> ScaledValue:
    """A cast to a narrow float rounds at a scale, and one back to float32 changes nothing."""
    dtype = result_type(eqn).dtype
    if not isinstance(x, ScaledValue):
        x = descend(Ancestry(scaler.dtype, frozenset()), jnp.asarray(x))
    if dtype == jnp.float32 and x.narrow is not None:
        return replace(x, wide=None if x.wide is None else evaluate(eqn, [x])[0], is_cast=False)
    if dtype not in NARROW_FLOATS or x.dtype == jnp.bool_:
        return scaler.decline(eqn, x)
    if x.narrow is not None and holds_exactly(dtype, x.narrow.dtype):
        return replace(x, narrow=x.narrow.astype(dtype), is_cast=True)
    [values] = evaluate(eqn, [x])
    if mark_of(eqn)[0] == EXACT_CAST or dtype == jnp.bfloat16:  # which has float32's range
        held = ScaledArray(cast(scaler.detached(values), dtype), 1.0)
    else:
        layout = x.ancestry.layout_for(x.shape) if x.narrow is None else x.narrow.layout
        held = scaler.round(values, dtype, layout, eqn, RESULT)
    return replace(scaler.hold(x.ancestry, held, values), is_cast=True)
