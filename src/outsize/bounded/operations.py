"""The operations whose results have a size that depends on the data."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from outsize.bounded.array import BoundedArray
from outsize.bounded.checks import SizeError
from outsize.bounded.primitives import compress_p
from outsize.bounded.symbols import Dim
from outsize.bounded.tracing import SymbolicSizes
from outsize.errors import UnsupportedError


def compress(mask: Any, x: Any, axis: int | None = 0) -> jax.Array:
    """The slices of ``x`` along ``axis`` where the vector ``mask`` is true: ``x[mask]``, for `dynamic`.

    With ``axis=None``, ``x`` is flattened first. Arrays filtered by one mask have one size.

    >>> import jax.numpy as jnp, outsize as oz
    >>> float(oz.dynamic(lambda x: oz.compress(x > 0, x).mean())(jnp.array([3.0, -1.0, 4.0])))
    3.5
    """
    x, selector = as_array(x), _as_mask(mask)
    if axis is None:
        x, axis = x.ravel(), 0
    if not -x.ndim <= axis < x.ndim:
        raise SizeError(f"oz.compress cannot filter axis {axis} of an array of shape {x.shape}.")
    axis %= x.ndim
    if selector.shape != (x.shape[axis],):
        # A plain TypeError lets tracing try whether two symbols are one size.
        error = TypeError if all(map(is_symbolic_dim, (*selector.shape, x.shape[axis]))) else SizeError
        raise error(
            f"oz.compress needs a mask of shape {(x.shape[axis],)} for axis {axis} of an array of shape "
            f"{x.shape}, not {selector.shape}. For a mask of several axes, ravel both."
        )
    return _select("compress", mask, selector, [x], axis)[0]


def nonzero(mask: Any) -> tuple[jax.Array, ...]:
    """The indices of the elements that are not zero, as one array for each axis.

    >>> import jax.numpy as jnp, outsize as oz
    >>> (indices,) = oz.dynamic(oz.nonzero)(jnp.array([0, 7, 0, 2]))
    >>> indices.to_array().tolist()
    [1, 3]
    """
    selector = _as_mask(mask)
    if selector.ndim == 0:
        raise SizeError("oz.nonzero needs an array with at least one axis: use jnp.atleast_1d.")
    grids = [lax.broadcasted_iota(int, selector.shape, axis).ravel() for axis in range(selector.ndim)]
    return tuple(_select("nonzero", mask, selector.ravel(), grids, 0))


def unique(x: Any, return_counts: bool = False) -> Any:
    """The sorted distinct elements of ``x``, and optionally how often each occurs. NaNs count as one.

    >>> import jax.numpy as jnp, outsize as oz
    >>> values, counts = oz.dynamic(lambda x: oz.unique(x, return_counts=True))(jnp.array([5, 2, 5]))
    >>> values.to_array().tolist(), counts.to_array().tolist()
    ([2, 5], [1, 2])
    """
    ordered = jnp.sort(as_array(x).ravel())
    previous = jnp.roll(ordered, 1)
    position = jnp.arange(ordered.size)
    is_first = (position == 0) | ((ordered != previous) & ~(jnp.isnan(ordered) & jnp.isnan(previous)))
    values, starts = _select("unique", is_first, is_first, [ordered, position], 0)
    if not return_counts:
        return values
    is_last = jnp.arange(starts.size) == jnp.asarray(starts.size) - 1
    return values, jnp.where(is_last, jnp.asarray(ordered.size), jnp.roll(starts, -1)) - starts


def iota(n: Any, *, bound: int) -> jax.Array:
    """``0, 1, ..., n - 1`` for an ``n`` that may be traced. It is an error if ``n`` exceeds ``bound``.

    >>> import outsize as oz
    >>> oz.dynamic(lambda n: oz.iota(n, bound=8))(3).to_array().tolist()
    [0, 1, 2]
    """
    return jnp.arange(_size("iota", n, bound))


def broadcast(x: Any, n: Any, *, bound: int) -> jax.Array:
    """``n`` copies of ``x`` along a new leading axis. It is an error if ``n`` exceeds ``bound``.

    >>> import outsize as oz
    >>> oz.dynamic(lambda n: oz.broadcast(1.5, n, bound=8))(2).to_array().tolist()
    [1.5, 1.5]
    """
    return lax.broadcast(as_array(x), (_size("broadcast", n, bound),))


def as_array(x: Any, name: str = "a BoundedArray") -> jax.Array:
    """``x`` as an array; while tracing, a `BoundedArray` becomes one of symbolic size."""
    if not isinstance(x, BoundedArray):
        return jnp.asarray(x)
    if not (sizes := SymbolicSizes.active()):
        return x.to_array()
    data = jnp.asarray(x.data)
    for axis, count in x.sizes.items():
        if np.ndim(count):
            raise SizeError(f"{name} is a batch in which each example has its own size: use jax.vmap.")
        selector = jnp.asarray(count).astype(int)
        source = count if isinstance(count, jax.Array) else selector
        size = sizes.define(source, selector, data.shape[axis], argument=f"axis {axis} of {name}")
        data = compress_p.bind(data, selector, axis=axis, size=size)
    return data


def _as_mask(mask: Any) -> jax.Array:
    # JAX would keep a reference to a NumPy array, which may be changed before the program runs.
    return as_array(mask.astype(bool) if isinstance(mask, np.ndarray) else mask).astype(bool)


def _select(
    caller: str, mask: Any, selector: jax.Array, arrays: list[jax.Array], axis: int
) -> list[jax.Array]:
    if sizes := SymbolicSizes.active():
        size = sizes.define(selector if isinstance(mask, list | tuple) else mask, selector, selector.size)
        return [compress_p.bind(x, selector, axis=axis, size=size) for x in arrays]
    indices = np.flatnonzero(_concrete(caller, mask))
    return [jnp.take(x, indices, axis) for x in arrays]


def _size(caller: str, n: Any, bound: int) -> Dim:
    if isinstance(bound, jax.core.Tracer) or not isinstance(bound, int | np.integer) or bound < 0:
        raise SizeError(
            f"The bound of oz.{caller} sets a shape: it must be a Python int >= 0, not {bound!r}."
        )
    sizes = SymbolicSizes.active()
    if not is_symbolic_dim(n) and (np.ndim(n) or not jnp.issubdtype(jnp.result_type(n), jnp.integer)):
        raise SizeError(f"oz.{caller} needs an integer scalar for n, not {n!r}.")
    if sizes and is_symbolic_dim(n):
        value = jnp.asarray(n)
        sizes.define(value, value, bound)  # Only to check the bound.
        return n
    if sizes and isinstance(n, jax.Array):
        return sizes.define(n, n.astype(int), bound)
    count = operator.index(_concrete(caller, n))
    if not 0 <= count <= bound:
        raise SizeError(
            f"oz.{caller} was given n = {count}, outside 0 to its bound of {bound}. Raise the bound."
        )
    return count


def _concrete(caller: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except jax.errors.JAXTypeError:
        raise UnsupportedError(
            f"The size of the result of oz.{caller} depends on a traced value. "
            "Wrap the function that calls it in oz.dynamic, as in jax.jit(oz.dynamic(f))."
        ) from None
