"""`ScaledArray`: narrow data and the scale that gives it its meaning."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.scaled.formats import FORMATS, SCALE_DTYPES, ScalingError, checked_dtype, holds_exactly
from outsize.scaled.layout import ScaleLayout, checked_axis, checked_block
from outsize.scaled.quantizing import cast, dequantize, quantize


def is_on_disk(x: Any) -> bool:
    """Return True for a `DiskArray`, a class that this layer cannot import."""
    return hasattr(type(x), "_mode")


def in_mode(f: Callable[..., Any], *args: Any) -> Any:
    """Call ``f``. A leaf that plain JAX takes only in a mode, as a `DiskArray` is, offers that mode."""
    modes = (leaf._mode() for leaf in jax.tree.leaves(args) if is_on_disk(leaf))
    with next(modes, contextlib.nullcontext()):
        return f(*args)


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.reshape(shape)


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray:
    """A pytree of two leaves that means ``data * scale``. `as_scaled` makes one from an ordinary array.

    ``scale`` is float32, or float8_e8m0fnu as in the MX formats. It is a scalar, or broadcasts against
    ``data``, or has one entry for each ``block`` elements along ``axis`` (the last by default). The attribute
    ``axis`` counts from the end, so that it stays true when `jax.vmap` adds or removes leading axes; without
    blocks it is None.

    Operators and indexing act as they do under `autoscale`, and round their result.

    ``jax.numpy`` takes one only under `autoscale`. If the examples of a ``vmap`` share a scale, give
    ``in_axes=ScaledArray(0, None)``. ``ScaledArray(data, scales, block=32)`` joins the two tensors of an MX
    checkpoint. Four-bit data takes four bits an element in a saved file, and a byte elsewhere.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.ScaledArray(jnp.array([1, 2, 3], jnp.float16), 2.0**40)
    >>> x
    ScaledArray(float16[3], scale=1.09951e+12)
    >>> (x / 2.0**39).to_array().tolist()
    [2.0, 4.0, 6.0]
    """

    __slots__ = ("_scale", "axis", "block", "data")
    __array_ufunc__ = None  # makes NumPy's operators defer to ours
    __hash__ = None  # type: ignore[assignment]  # since == compares elements

    # These and the arithmetic operators are calls of `autoscale`, so transform.py attaches them.
    T: "ScaledArray"
    reshape: Callable[..., "ScaledArray"]
    __getitem__: Callable[..., "ScaledArray"]

    def __init__(self, data: Any, scale: Any, *, block: int | None = None, axis: int | None = None) -> None:
        if block is None and axis is not None:
            raise ScalingError("axis says where the blocks lie, so it needs block=. Otherwise leave it out.")
        self.data, self._scale = data, scale
        self.block = None if block is None else checked_block(block)
        self.axis = -1 if block is not None and axis is None else axis
        if all(leaf is None or type(leaf) is int for leaf in (data, scale)):
            return  # a pytree prefix, such as in_axes=ScaledArray(0, None)
        if not hasattr(data, "dtype"):
            self.data = jnp.asarray(data)
        checked_dtype(self.dtype, FORMATS, "The dtype of a ScaledArray's data")
        if not hasattr(scale, "dtype") or scale.dtype not in SCALE_DTYPES:
            scale = in_mode(lambda scale: jnp.asarray(scale, jnp.float32), scale)
        if 0 < len(scale.shape) < self.ndim:
            scale = _reshaped(scale, (1,) * (self.ndim - len(scale.shape)) + scale.shape)
        self._scale = scale
        if self.axis is not None:
            self.axis = checked_axis(self.axis, self.shape) - self.ndim
        self.layout.check()

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        return ((key("data"), self.data), (key("scale"), self._scale)), (self.block, self.axis)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "ScaledArray":
        self = object.__new__(cls)  # JAX puts arbitrary objects in the leaves, so nothing is checked
        self.data, self._scale = leaves
        self.block, self.axis = static
        return self

    @property
    def scale(self) -> Any:
        """A scalar, or an array of the data's rank."""
        scale = self._scale
        if not (hasattr(scale, "shape") and hasattr(self.data, "shape")) or not scale.shape:
            return scale
        missing = self.ndim - len(scale.shape)
        if missing > 0:  # vmap or scan has stacked scalar scales, which belong to the leading axes
            return _reshaped(scale, scale.shape + (1,) * missing)
        if missing < 0 and set(scale.shape[:-missing]) == {1}:  # vmap has mapped the data alone
            return _reshaped(scale, scale.shape[-missing:])
        return scale

    @property
    def layout(self) -> ScaleLayout:
        """Which elements share a scale."""
        axis = None if self.axis is None else checked_axis(self.axis, self.shape)
        return ScaleLayout(self.shape, np.shape(self.scale), self.block, axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the narrow data."""
        return self.data.dtype

    @property
    def aval(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the data and the scale together, with a byte for a four-bit element, as in NumPy."""
        return self.size * self.dtype.itemsize + self.scale.dtype.itemsize * math.prod(
            self.layout.scale_shape
        )

    def to_array(self, dtype: Any = jnp.float32) -> jax.Array:
        """The values that this stands for, as an ordinary array."""
        layout = self.layout
        layout.check()
        return in_mode(lambda x: dequantize(x.data, x.scale, layout).astype(dtype), self)

    def astype(self, dtype: Any) -> "ScaledArray":
        """Hold the same values and layout in data of another dtype. For a plain array, use `to_array`.

        If ``dtype`` holds the data exactly, the scale stays. Otherwise it is measured again.

        >>> import jax.numpy as jnp, outsize as oz
        >>> x = oz.as_scaled(jnp.array([2.0**-70, 3 * 2.0**-70]), jnp.float16).astype(jnp.float8_e5m2)
        >>> x.dtype.name, (x.to_array() * 2.0**70).tolist()
        ('float8_e5m2', [1.0, 3.0])
        """
        dtype, layout = checked_dtype(dtype, FORMATS, "astype's dtype"), self.layout

        def convert(x: ScaledArray) -> ScaledArray:
            if holds_exactly(dtype, x.dtype):
                return assemble(cast(jnp.astype(x.data, jnp.float32), dtype), x.scale, layout)
            data, scale = quantize(x.to_array(), dtype, layout, x.scale.dtype, loud=True)
            return assemble(data, scale, layout)

        return self if dtype == self.dtype else in_mode(convert, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_array(), dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.to_array())

    def __bool__(self) -> bool:
        return bool(self.to_array())

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator["ScaledArray"]:
        return (self[i] for i in range(len(self)))

    def __pos__(self) -> "ScaledArray":
        return self

    def __repr__(self) -> str:
        blocks = f", block={self.block}, axis={self.axis}" if self.block else ""
        if not all(hasattr(leaf, "shape") for leaf in (self.data, self._scale)):
            return f"ScaledArray({self.data!r}, {self._scale!r}{blocks})"
        scale = self.scale
        if scale.shape or isinstance(scale, jax.core.Tracer | jax.ShapeDtypeStruct):
            shown = f"{scale.dtype}{list(scale.shape)}"
        else:
            shown = f"{float(scale):g}"
        return f"ScaledArray({self.dtype}{list(self.shape)}, scale={shown}{blocks})"


def is_scaled(x: Any) -> bool:
    """For ``is_leaf``."""
    return isinstance(x, ScaledArray)


def assemble(data: Any, scale: Any, layout: ScaleLayout) -> ScaledArray:
    """A `ScaledArray` with the blocks of ``layout``."""
    return ScaledArray(data, scale, block=layout.block, axis=layout.axis)
