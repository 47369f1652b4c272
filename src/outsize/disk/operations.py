"""Named forms of common operations, whose results stay on disk however small."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.disk.array import DiskArray, from_reader
from outsize.disk.fused import fused, space_of
from outsize.disk.mode import is_staging, switched_on
from outsize.engine import settings
from outsize.engine.placement import for_disk
from outsize.ir.functions import ArgumentError
from outsize.machine import Machine
from outsize.runtime import arrays
from outsize.storage import is_reader


def _require_disk(name: str, *operands: Any) -> None:
    if not any(isinstance(x, jax.core.Tracer) and space_of(x) in ("disk", None) for x in operands):
        raise ArgumentError(
            f"oz.{name} needs a DiskArray, and was given {' and '.join(type(x).__name__ for x in operands)}. "
            "Use jax.numpy for arrays in memory, or convert one with oz.DiskArray.from_numpy."
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _to_disk(f: Callable[..., Any], options: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
    return for_disk(f(*operands, **dict(options)))


def _apply(name: str, f: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    _require_disk(name, *operands)
    with switched_on():
        return _to_disk(f, tuple(options.items()), *(from_reader(x) if is_reader(x) else x for x in operands))


def add(a: Any, b: Any) -> Any:
    """``a + b`` as a `DiskArray`. One of the two may be a scalar, or an array in memory.

    >>> import outsize as oz
    >>> oz.add(oz.DiskArray.from_numpy([1, 2]), 10).tolist()
    [11, 12]
    """
    return _apply("add", jnp.add, a, b)


def sub(a: Any, b: Any) -> Any:
    """``a - b`` as a `DiskArray`. One of the two may be a scalar, or an array in memory.

    >>> import outsize as oz
    >>> oz.sub(10, oz.DiskArray.from_numpy([1, 2])).tolist()
    [9, 8]
    """
    return _apply("sub", jnp.subtract, a, b)


def mul(a: Any, b: Any) -> Any:
    """``a * b`` as a `DiskArray`. One of the two may be a scalar, or an array in memory.

    >>> import outsize as oz
    >>> oz.mul(oz.DiskArray.from_numpy([1, 2]), 10).tolist()
    [10, 20]
    """
    return _apply("mul", jnp.multiply, a, b)


def dot(a: Any, b: Any) -> Any:
    """``jax.numpy.dot`` as a `DiskArray`. With three axes or more it differs from ``a @ b``, which batches.

    >>> import outsize as oz
    >>> x = oz.DiskArray.from_numpy([[1, 2], [3, 4]])
    >>> oz.dot(x, x).tolist()
    [[7, 10], [15, 22]]
    """
    return _apply("dot", jnp.dot, a, b)


def square(a: Any) -> Any:
    """``a * a`` as a `DiskArray`.

    >>> import outsize as oz
    >>> oz.square(oz.DiskArray.from_numpy([2, 3])).tolist()
    [4, 9]
    """
    return _apply("square", jnp.square, a)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """``jax.numpy.transpose`` as a `DiskArray`.

    >>> import outsize as oz
    >>> oz.transpose(oz.DiskArray.from_numpy([[1, 2]])).tolist()
    [[1], [2]]
    """
    return _apply("transpose", jnp.transpose, a, axes=None if axes is None else tuple(axes))


def sum(a: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Any:
    """The sum over some axes as a `DiskArray`, or over all of them as a ``jax.Array``.

    >>> import outsize as oz
    >>> x = oz.DiskArray.from_numpy([[1, 2], [3, 4]])
    >>> oz.sum(x, axis=0).tolist(), oz.sum(x)
    ([4, 6], Array(10, dtype=int32))
    """
    _require_disk("sum", a)
    axes = tuple(range(a.ndim) if axis is None else np.atleast_1d(axis).tolist())
    if len(axes) == a.ndim:
        return a.sum(axes, keepdims=keepdims)
    return _apply("sum", jnp.sum, a, axis=axes, keepdims=keepdims)


def _identity(x: Any) -> Any:
    return x


_identity.__name__ = "materialize"
_to_device = fused(out_spaces="device")(_identity)


def materialize(a: Any) -> jax.Array:
    """A `DiskArray` as a ``jax.Array``, which must fit in the budget.

    >>> import outsize as oz
    >>> oz.materialize(oz.DiskArray.from_numpy([1, 2]) + 1)
    Array([2, 3], dtype=int32)
    """
    _require_disk("materialize", a)
    if is_staging() or not isinstance(a, DiskArray):
        return _to_device(a)
    a._require_room(a.dtype.itemsize)
    if a._current.step and a.size * a.dtype.itemsize <= Machine(settings.current().budget).results:
        return _to_device(a)  # which leaves room to compute it without a file
    source = a._checked()
    with jax.core.eval_context():
        return arrays.load(source, a.dtype)
