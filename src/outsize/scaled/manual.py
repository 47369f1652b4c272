"""Control by hand: reading a value's data and scale, changing its scale, and leaving scaled arithmetic.

Inside `autoscale` a function sees ordinary arrays, so each of these is a marked function. By itself it treats
an array as data with a scale of 1, and its rule gives it its meaning under the `Scaler`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from outsize.ir.interpreter import bind
from outsize.scaled.array import ScaledArray, assemble, is_on_disk, is_scaled
from outsize.scaled.formats import FORMATS, ScalingError, is_float
from outsize.scaled.interpreter import RESULT, Scaler
from outsize.scaled.layout import measured_over
from outsize.scaled.marks import mark, mark_of, marked
from outsize.scaled.movement import unblocked
from outsize.scaled.promotion import as_declared
from outsize.scaled.quantizing import cast, on_grid, straight_through
from outsize.scaled.rounding import AxisChoice, with_float32_scale
from outsize.scaled.transform import call_scaled
from outsize.scaled.values import ScaledValue, narrow, wide

_LEAVE, _SPLIT, _RESCALE, _SHOW = "leave", "split", "rescale", "show"


def as_unscaled(tree: Any, dtype: Any = jnp.float32) -> Any:
    """Turn each `ScaledArray` of a pytree into an ordinary array of ``dtype``, and leave the other leaves.

    Inside `autoscale`, the float arrays of ``tree`` leave scaled arithmetic: what is computed from them alone
    is not rounded, and is returned as an ordinary array.

    >>> import jax.numpy as jnp, outsize as oz
    >>> state = oz.as_scaled({"w": jnp.array([1.0, 2.0]), "step": 7}, jnp.float8_e4m3fn)
    >>> oz.as_unscaled(state)
    {'step': 7, 'w': Array([1., 2.], dtype=float32)}
    >>> oz.autoscale(lambda w: oz.as_unscaled(w) + 0.03125)(state["w"]).tolist()
    [1.03125, 2.03125]
    """

    def unscale(x: Any) -> Any:
        x = x.to_array(dtype) if is_scaled(x) else x
        return straight_through(_leave(x), x) if _is_traced_float(x) else x

    return jax.tree.map(unscale, tree, is_leaf=is_scaled)


def _is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_float(x) and not is_on_disk(x)


@marked(_LEAVE)
def _leave(x: jax.Array) -> jax.Array:
    return x


@Scaler.mark_rule(_LEAVE)
def _leave_rule(scaler: Scaler, eqn: JaxprEqn, x: ScaledValue) -> list[Any]:
    return [as_declared(x, eqn.outvars[0].aval)]


def data_and_scale(
    x: Any, *, axis: AxisChoice = None, block: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Return the data and the positive scale that ``x`` is held with, as ordinary float32 arrays.

    Shapes are fixed before `autoscale` knows the layout, so ``axis`` and ``block`` give the shape of the
    scale, as for `as_scaled`. Where one entry covers several of the value's scales it is the largest, and the
    data makes up for that. A value that is not held narrow has a scale of 1. The derivative of the data is
    that of ``x / scale``, and the scale has none.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.ScaledArray(jnp.array([1, 2], jnp.float16), 4.0)
    >>> data, scale = oz.autoscale(lambda x: oz.data_and_scale(3 * x))(x)
    >>> data.tolist(), float(scale)
    ([1.0, 2.0], 12.0)
    """
    if is_scaled(x):
        return call_scaled(partial(data_and_scale, axis=axis, block=block), x)
    x = _float_array("data_and_scale", x).astype(jnp.float32)
    layout = measured_over(x.shape, axis, block)
    data, own = _split(x)
    largest = layout.reduce(own)
    scale = jnp.where(largest == 0, 1, largest)
    spread = layout.spread(scale)
    return straight_through(jnp.where(own == spread, data, data * (own / spread)), x / spread), scale


def _float_array(caller: str, x: Any) -> jax.Array:
    if not (is_float(x) or isinstance(x, float)):
        given = getattr(x, "dtype", type(x).__name__)
        raise ScalingError(
            f"{caller} takes one float array or ScaledArray, not {given}. For a pytree, use jax.tree.map."
        )
    return jnp.asarray(x)


@marked(_SPLIT)
def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the data, and the magnitude of the scale of each element."""
    return x, jnp.ones_like(x)


@Scaler.mark_rule(_SPLIT)
def _split_rule(scaler: Scaler, eqn: JaxprEqn, x: ScaledValue) -> list[Any]:
    held = _held(x)
    if held is None:
        return bind(eqn, [wide(x)])
    scale, data = jnp.broadcast_to(held.layout.spread(held.scale), x.shape), held.data.astype(jnp.float32)
    return [jnp.where(scale < 0, -data, data), jnp.abs(scale)]


def _held(x: ScaledValue) -> ScaledArray | None:
    held = narrow(x.settled())
    return None if held is None else with_float32_scale(held)


def rescale(
    x: Any, *, to: Any = None, by: Any = None, block: int | None = None, axis: int | None = None
) -> Any:
    """Hold the same value with another scale. Its derivative is unchanged, and so is a plain array.

    The data is rounded to its dtype again. Data that no longer fits becomes inf or NaN, and never clips.

    Args:
        x: A `ScaledArray`, or an array inside `autoscale`.
        to: The new scale, in any shape that `ScaledArray` takes with ``block`` and ``axis``.
        by: A factor by which the scale grows and the data shrinks. It broadcasts against ``x``.
        block: The number of elements that share each entry of ``to``.
        axis: The axis of those blocks; by default the last.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.ScaledArray(jnp.array([1, 2], jnp.float16), 4.0)
    >>> oz.rescale(x, to=0.5).data.tolist()
    [8.0, 16.0]
    >>> oz.autoscale(lambda x: oz.rescale(x, by=2))(x)
    ScaledArray(float16[2], scale=8)
    """
    if (to is None) == (by is None):
        raise ScalingError("rescale takes one of to=, for a new scale, and by=, for a factor.")
    if by is not None and (block is not None or axis is not None):
        raise ScalingError("block and axis describe the scale that to= gives. Leave them out with by=.")
    given = as_unscaled(to if by is None else by)
    if is_scaled(x):
        name = "to" if by is None else "by"
        return call_scaled(lambda x, given: rescale(x, **{name: given}, block=block, axis=axis), x, given)
    x = _float_array("rescale", x)
    # The constructor checks the shape of the scale, and aligns it with the data.
    shell = ScaledArray(jax.ShapeDtypeStruct(x.shape, jnp.float32), _float32(given), block=block, axis=axis)
    scale = shell.scale.reshape(shell.layout.counts)
    return straight_through(_rescale(x, scale, is_factor=by is not None, block=block, axis=shell.axis), x)


def _float32(x: Any) -> jax.Array:
    return jnp.asarray(x).astype(jnp.float32) if hasattr(x, "dtype") else jnp.asarray(x, jnp.float32)


@marked(_RESCALE)
def _rescale(x: jax.Array, scale: jax.Array, *, is_factor: bool, block: int | None, axis: int | None) -> Any:
    return x


@Scaler.mark_rule(_RESCALE)
def _rescale_rule(
    scaler: Scaler, eqn: JaxprEqn, x: Any, scale: Any, *, is_factor: bool, block: int | None, axis: int | None
) -> list[Any]:
    if not isinstance(x, ScaledValue) or x.dtype != jnp.float32:
        return [x]
    held, scale = _held(x), wide(scale)
    if is_factor and held is not None:
        held = unblocked(held, [a for a, count in enumerate(scale.shape) if count != 1])
        scale, block, axis = held.scale * scale, held.block, held.axis
    if scale.size == 1:
        scale, block, axis = scale.reshape(()), None, None
    values = wide(x)
    dtype = x.ancestry.dtype if held is None else held.dtype
    result = _at_scale(ScaledArray(values, scale, block=block, axis=axis), dtype)
    scaler.record(scaler.caller, RESULT, values, result)
    return [replace(scaler.hold(x.ancestry, result, values), is_cast=True)]


def _at_scale(wanted: ScaledArray, dtype: np.dtype) -> ScaledArray:
    """Round the data of ``wanted``, which is not yet divided by its scale, to ``dtype``."""
    layout, scale, limits = wanted.layout, wanted.scale, FORMATS[dtype]
    data = jnp.where(wanted.data == 0, 0, wanted.data / layout.spread(scale))
    if not limits.has_nan:  # The scale must say what the data cannot.
        grid = on_grid(data, dtype)
        fits = (-limits.largest - limits.is_integer <= grid) & (grid <= limits.largest)
        scale = jnp.where(layout.reduce((~fits).astype(jnp.float32)) > 0, jnp.nan, scale)
    return assemble(cast(data, dtype), scale, layout)


def debug_callback(callback: Callable[..., None], *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """`jax.debug.callback`, except that inside `autoscale` it shows how values are held.

    Each float that depends on a scaled argument reaches ``callback`` as a `ScaledArray`. One that is not
    rounded at that point has float32 data and a scale of 1.

    >>> import jax, jax.numpy as jnp, outsize as oz
    >>> x, seen = oz.ScaledArray(jnp.array([1, 2], jnp.float16), 4.0), []
    >>> oz.autoscale(lambda x: oz.debug_callback(seen.append, 3 * x))(x)
    >>> jax.effects_barrier()
    >>> seen
    [ScaledArray(float16[2], scale=12)]
    """

    def protect(x: Any) -> Any:
        """The two leaves of a `ScaledArray` must not become scaled arrays themselves."""
        return jax.tree.map(lambda a: _leave(a) if _is_traced_float(a) else a, x) if is_scaled(x) else x

    args, kwargs = jax.tree.map(protect, (args, kwargs), is_leaf=is_scaled)
    with mark(_SHOW):
        jax.debug.callback(callback, *args, ordered=ordered, **kwargs)


@Scaler.rule("debug_callback")
def _show(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    if mark_of(eqn)[0] != _SHOW:
        return scaler.decline(eqn, *operands)

    def shown(x: Any) -> Any:
        if not isinstance(x, ScaledValue) or x.dtype != jnp.float32:
            return wide(x)
        return ScaledArray(wide(x), 1.0) if x.narrow is None else x.settled().narrow

    tree: Any
    leaves, tree = jax.tree.flatten([shown(x) for x in operands])
    return bind(eqn, leaves, callback=lambda *leaves: eqn.params["callback"](*tree.unflatten(leaves)))
