"""`BoundedArray`: how an array of dynamic size enters and leaves `dynamic`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, register_pytree_with_keys_class

from outsize.bounded.checks import SizeError
from outsize.errors import UnsupportedError


@register_pytree_with_keys_class
class BoundedArray:
    """Padded ``data``, of which the leading corner of ``shape`` is the array.

    It is a pytree of ``data`` and one integer for each dynamic axis, so it passes through ``jax.jit``.
    ``jax.vmap`` adds leading axes to both. In results of `dynamic` the padding is zero.

    ``jax.grad`` with respect to one needs ``allow_int=True``. A tangent has no sizes of its own: use
    ``BoundedArray(tangent.data, value.shape)``.

    >>> import jax.numpy as jnp, outsize as oz
    >>> kept = oz.dynamic(lambda x: oz.compress(x > 0, x))(jnp.array([3, -1, 4]))
    >>> kept.data.tolist(), kept.shape, kept.to_array().tolist()
    ([3, 4, 0], (2,), [3, 4])
    """

    data: Any
    # Axes count from the end, so that they hold when vmap adds leading ones.
    _sizes: dict[int, Any]

    def __init__(self, data: Any, shape: Sequence[Any]) -> None:
        """An axis is dynamic unless its entry in ``shape`` is a Python int equal to that of ``data``."""
        self.data = data if hasattr(data, "shape") else jnp.asarray(data)
        self._sizes = {}
        if len(shape) != self.ndim:
            raise SizeError(
                f"The shape {tuple(shape)} must have one entry for each of {self.ndim} axes of data."
            )
        for axis, (size, bound) in enumerate(zip(shape, self.data.shape), -self.ndim):
            if not jnp.issubdtype(jnp.result_type(size), jnp.integer):
                raise SizeError(f"The shape of a BoundedArray must hold integers, not {size!r}.")
            if not isinstance(size, jax.core.Tracer):
                _check_within(np.asarray(size), bound)
            if not (isinstance(size, int) and size == bound):
                self._sizes[axis] = size

    @property
    def sizes(self) -> dict[int, Any]:
        """The true size of each dynamic axis, as the leaves of the pytree hold them."""
        return {self.ndim + axis: size for axis, size in self._sizes.items()}

    @property
    def shape(self) -> tuple[Any, ...]:
        """The true shape. A size is an int, or an array if it is traced or differs across a batch."""
        sizes = self.sizes
        return tuple(_int_if_known(sizes.get(axis, bound)) for axis, bound in enumerate(self.data.shape))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.data.shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self.data.dtype

    def to_array(self) -> Any:
        """The array without its padding."""
        if self._batch_shape():
            raise SizeError(
                "Each example of this batch has its own size: use to_list() in place of to_array()."
            )
        return self._trim(self.data, self._known_sizes())

    def to_list(self) -> list[Any]:
        """The examples of a batch, each without its padding; nested lists for nested ``vmap``s."""
        if not self._batch_shape():
            return list(self.to_array())

        def split(data: Any, sizes: dict[int, Any]) -> Any:
            if not any(size.ndim for size in sizes.values()):
                return self._trim(data, sizes)
            return [split(row, {axis: size[i] for axis, size in sizes.items()}) for i, row in enumerate(data)]

        return split(self.data, self._known_sizes())

    def _batch_shape(self) -> tuple[int, ...]:
        return max(map(np.shape, self._sizes.values()), key=len, default=())

    def _known_sizes(self) -> dict[int, np.ndarray]:
        try:
            sizes = {axis: np.asarray(size) for axis, size in self._sizes.items()}
        except jax.errors.JAXTypeError:
            raise UnsupportedError(
                "The size of this BoundedArray is being traced, so it cannot be trimmed here. Pass it to a "
                "function wrapped in oz.dynamic, or return it and trim it outside jax.jit."
            ) from None
        if any(size.dtype == jax.dtypes.float0 for size in sizes.values()):
            raise UnsupportedError(
                "A tangent or gradient does not know its sizes. "
                "Take them from the value: oz.BoundedArray(tangent.data, value.shape)."
            )
        for axis, size in sizes.items():
            _check_within(size, self.data.shape[axis])
        return {axis: np.broadcast_to(size, self._batch_shape()) for axis, size in sizes.items()}

    @staticmethod
    def _trim(data: Any, sizes: dict[int, Any]) -> Any:
        return data[tuple(slice(int(sizes.get(axis, data.shape[axis]))) for axis in range(-data.ndim, 0))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_array(), dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        sizes = {axis: _int_if_known(size) for axis, size in self._sizes.items()}
        return f"BoundedArray(data={self.data!r}, sizes={sizes})"

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[int, ...]]:
        """The leaves, and the dynamic axes."""
        sizes = [(GetAttrKey(f"shape[{axis}]"), size) for axis, size in self._sizes.items()]
        return [(GetAttrKey("data"), self.data), *sizes], tuple(self._sizes)

    @classmethod
    def tree_unflatten(cls, axes: tuple[int, ...], leaves: Sequence[Any]) -> "BoundedArray":
        """Rebuild from leaves of any kind, which are not inspected."""
        array = object.__new__(cls)
        array.data, *sizes = leaves
        array._sizes = dict(zip(axes, sizes, strict=True))
        return array


def _check_within(size: np.ndarray, bound: int) -> None:
    if np.any((size < 0) | (size > bound)):
        raise SizeError(
            f"A true size of {size} does not fit an axis of {bound}: it must be from 0 to {bound}."
        )


def _int_if_known(size: Any) -> Any:
    is_known = isinstance(size, jax.Array | np.ndarray | np.integer) and not isinstance(size, jax.core.Tracer)
    return int(size) if is_known and size.ndim == 0 and size.dtype.kind in "iu" else size
