"""Expressions: what was asked of an array, kept with NumPy's shapes and dtypes until values are wanted."""

import abc
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from outsize.storage.boxes import Shape


def is_time(dtype: np.dtype) -> bool:
    return dtype.kind in "mM"


def can_be_lazy(dtype: object) -> bool:
    """Whether kernels can hold the dtype. Text, objects and long doubles stay with NumPy."""
    if not isinstance(dtype, np.dtype):
        return False
    return dtype.kind in "biumM" or dtype.char in "efdFD"


def carrier(dtype: np.dtype) -> np.dtype:
    """Return the dtype that stands for ``dtype`` in kernels and files: times are their counts."""
    return np.dtype(np.int64) if is_time(dtype) else dtype


class ArrayOp(abc.ABC):
    """A step of an expression. Equal steps compare equal, so that they are computed once."""

    @abc.abstractmethod
    def lower(self, shape: Shape, *operands: Array) -> Array:
        """Return the result, which has ``shape``, in JAX."""

    def operand_axis(self, axis: int) -> int | None:
        """Return the operands' axis that becomes ``axis``, if each position along it is treated alike."""
        return None

    @property
    def form(self) -> Hashable:
        """What is the same when the step is applied to another group of the same size."""
        return self


@dataclass(frozen=True, eq=False)
class Expression:
    """An operation on other expressions. Make one with `expression`, so that equal ones are identical."""

    operation: ArrayOp
    operands: tuple["Expression", ...]
    shape: Shape
    dtype: np.dtype
    form: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __reduce__(self) -> tuple[Callable[..., "Expression"], tuple[object, ...]]:
        return expression, (self.operation, self.operands, self.shape, self.dtype)


_known: weakref.WeakValueDictionary[Hashable, Expression] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def expression(
    operation: ArrayOp, operands: Iterable[Expression], shape: Iterable[int], dtype: DTypeLike
) -> Expression:
    operands, shape, dtype = tuple(operands), tuple(map(int, shape)), np.dtype(dtype).newbyteorder("=")
    key = operation, tuple(map(id, operands)), shape, dtype
    with _lock:
        if (found := _known.get(key)) is None:
            form = hash((operation.form, shape, dtype, *(x.form for x in operands)))
            found = _known[key] = Expression(operation, operands, shape, dtype, form)
        return found


def in_order(roots: Sequence[Expression]) -> list[Expression]:
    """Return all that ``roots`` depend on, operands first. They may be deeper than Python's stack."""
    done: dict[Expression, None] = {}
    pending = list(reversed(roots))
    while pending:
        if missing := [x for x in pending[-1].operands if x not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def replaced(shape: Shape, axis: int, *lengths: int) -> Shape:
    return *shape[:axis], *lengths, *shape[axis + 1 :]


@dataclass(frozen=True)
class Apply(ArrayOp):
    """A JAX function of the operands, and then of ``parameters``."""

    function: Callable[..., Array]
    parameters: tuple[Hashable, ...] = ()

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return self.function(*operands, *self.parameters)


@dataclass(frozen=True)
class Batched(ArrayOp):
    """An operation on each row of those operands that have one for each group."""

    operation: ArrayOp
    has_rows: tuple[bool, ...]

    def lower(self, shape: Shape, *operands: Array) -> Array:
        axes = [0 if has_rows else None for has_rows in self.has_rows]
        return jax.vmap(lambda *xs: self.operation.lower(shape[1:], *xs), axes)(*operands)


@dataclass(frozen=True)
class Require(ArrayOp):
    """The first operand. Computing it raises, as NumPy would, unless all of the second is true."""

    error: type[Exception]
    message: str

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return operands[0]
