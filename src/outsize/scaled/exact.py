"""Arithmetic that a scale passes through without rounding or measuring."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from outsize.ir.spaces import is_transfer
from outsize.scaled.array import assemble
from outsize.scaled.exponents import factor
from outsize.scaled.formats import E8M0, is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.layout import ScaleLayout
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import cast
from outsize.scaled.values import ScaledValue, narrow, promoted, wide


def is_zero(x: Any) -> bool:
    """Whether an operand is a scalar that is known to be zero while tracing."""
    return not isinstance(x, ScaledValue | jax.core.Tracer) and np.ndim(x) == 0 and bool(x == 0)


@Scaler.rule("copy", "name", "stop_gradient")
def _identity(scaler: Scaler, eqn: JaxprEqn, x: ScaledValue) -> Any:
    if x.narrow is None:
        return scaler.decline(eqn, x)
    return x if x.wide is None else replace(x, wide=evaluate(eqn, [x])[0])


@Scaler.rule("device_put")
def _transfer(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> Any:
    # Data in another memory space could not be combined with its scale.
    return operands if all(map(is_transfer, eqn.params["devices"])) else scaler.decline(eqn, *operands)


def _gained(scaler: Scaler, result: ScaledValue, x: Any, scalar: Any, divide: bool = False) -> ScaledValue:
    """``result``, which is ``x`` times or over ``scalar``, with the narrow data of ``x`` if that will do."""
    if narrow(x) is None or x.shape != result.shape or math.prod(getattr(scalar, "shape", ())) != 1:
        return result
    if result.dtype != jnp.float32:
        return result
    before = factor(1.0) if x.gain is None else x.gain
    change = factor(scaler.detached(jnp.reshape(promoted(wide(scalar)), ())))
    gain = before.over(change) if divide else before.times(change)
    return replace(result, narrow=x.narrow, gain=gain, is_cast=x.is_cast)


@Scaler.rule("mul")
def _mul(scaler: Scaler, eqn: JaxprEqn, x: Any, y: Any) -> ScaledValue:
    result = _gained(scaler, scaler.decline(eqn, x, y), x, y)
    return result if result.narrow is not None else _gained(scaler, result, y, x)


@Scaler.rule("div")
def _div(scaler: Scaler, eqn: JaxprEqn, x: Any, y: Any) -> ScaledValue:
    return _gained(scaler, scaler.decline(eqn, x, y), x, y, divide=True)


@Scaler.rule("neg")
def _neg(scaler: Scaler, eqn: JaxprEqn, x: ScaledValue) -> ScaledValue:
    return _gained(scaler, scaler.decline(eqn, x), x, -1.0)


@Scaler.rule("abs", "max", "min", "reduce_max", "reduce_min")
def _homogeneous(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> ScaledValue:
    """``f(data * scale) == f(data * sign(scale)) * abs(scale)``, and ``f`` makes no new magnitudes."""
    result = scaler.decline(eqn, *operands)
    x, *others = [x for x in operands if not is_zero(x)]
    if others or x.narrow is None or not is_float(x.narrow):  # the least integer has no negative
        return result
    held, reduced = x.settled().narrow, eqn.params.get("axes", ())
    if (reduced and held.layout.varying) or (not reduced and x.shape != result.shape):
        return result
    signed, scale = held.data.astype(jnp.float32), held.scale
    if scale.dtype != E8M0:  # which has no sign
        signed, scale = signed * held.layout.spread(jnp.where(scale < 0, -1, 1)), jnp.abs(scale)
    [data] = evaluate(eqn, [signed if operand is x else operand for operand in operands])
    layout = ScaleLayout(result.shape) if reduced else held.layout
    held = assemble(cast(data, held.dtype), scale.reshape(layout.scale_shape), layout)
    return replace(result, narrow=held, is_cast=x.is_cast)
