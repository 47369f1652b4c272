"""NumPy's ufuncs and casts. JAX computes those in which it agrees with NumPy, and NumPy the others."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from outsize.labelled import shaping
from outsize.labelled.blocks import Core, blockwise
from outsize.labelled.expression import ArrayOp, Expression, expression, is_time
from outsize.labelled.leaves import from_numpy, held
from outsize.storage.boxes import Shape

Scalar = int | float | complex  # Python's own, which take the dtype of the array that they meet

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_NAMES_BY_KINDS = {
    "biufc": "add multiply equal not_equal logical_and logical_or logical_xor logical_not isnan isinf "
    "isfinite absolute",
    "biuf": "less less_equal greater greater_equal minimum maximum fmin fmax",
    "biu": "bitwise_and bitwise_or bitwise_xor invert",
    "iufc": "subtract negative positive square conjugate",
    "iuf": "sign remainder",
    "f": "power sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh "
    "cosh tanh arcsinh arccosh arctanh hypot deg2rad rad2deg degrees radians floor ceil trunc rint fabs "
    "copysign signbit logaddexp",
}


@dataclass(frozen=True)
class InJax:
    """A function of `jax.numpy`, which can be pickled with the expression that uses it."""

    path: str

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return operator.attrgetter(self.path)(jnp)(*args, **kwargs)


def _divide(a: Array, b: Array) -> Array:
    # XLA would multiply by the reciprocal of a divisor that is repeated, and put 0.3 / 0.1 in another bin.
    return a / jnp.where(jnp.isnan(a), a, b)


_IN_JAX: dict[np.ufunc, tuple[str, Callable[..., Array]]] = {
    getattr(np, name): (kinds, InJax(name))
    for kinds, names in _NAMES_BY_KINDS.items()
    for name in names.split()
} | {np.divide: ("f", _divide)}


@dataclass(frozen=True)
class Elementwise(ArrayOp):
    function: Callable[..., Array]
    parameters: tuple[Hashable, ...]

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return self.function(*operands, *self.parameters)

    def operand_axis(self, axis: int) -> int | None:
        return axis


def elementwise(
    function: Callable[..., Array], operands: Sequence[Expression], dtype: DTypeLike, *parameters: Hashable
) -> Expression:
    """Return a JAX function of each element, applied before values are repeated or laid out in windows."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    operands = [shaping.unbroadcast(x) for x in operands]
    varied = [x for x in operands if x.size != 1]
    if len({(x.operation, x.shape) for x in varied}) == 1 and isinstance(
        step := varied[0].operation, shaping.WindowView
    ):
        inner = [shaping.arranged(x, ()) if x.size == 1 else x.operands[0] for x in operands]
        result = shaping.windows(elementwise(function, inner, dtype, *parameters), step.axis, step.length)
    else:
        operands = [shaping.with_rank(x, len(shape)) for x in operands]
        distinct = np.broadcast_shapes(*(x.shape for x in operands))
        result = expression(Elementwise(function, parameters), operands, distinct, dtype)
    return shaping.broadcast(result, shape)


def _convert(x: Array, dtype: np.dtype) -> Array:
    x = x.real if x.dtype.kind == "c" and dtype.kind in "iuf" else x
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8:
        x = x.astype(np.int64)  # XLA would clip where NumPy wraps
    return x.astype(dtype)


def _unchanged(x: Array) -> Array:
    return x


@functools.cache  # one function for each dtype, so that equal casts are equal operations
def _numpy_cast(dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    return functools.partial(np.asarray, dtype=dtype)


def cast(x: Expression, dtype: DTypeLike) -> Expression:
    dtype = np.empty(0, x.dtype).astype(dtype).dtype.newbyteorder("=")  # which settles a unit of time
    if x.dtype == dtype:
        return x
    if x.size == 1 and (values := held(x)) is not None:
        return from_numpy(values.astype(dtype))
    if not (is_time(x.dtype) or is_time(dtype)):
        return elementwise(_convert, [x], dtype, dtype)
    if np.dtype(np.int64) in (x.dtype, dtype):
        return elementwise(_unchanged, [x], dtype)
    return blockwise(_numpy_cast(dtype), [x], [Core((), dtype)])[0]


def _is_not_a_time(x: Array) -> Array:
    return x == np.iinfo(np.int64).min


def apply_ufunc(
    ufunc: np.ufunc, operands: Sequence[Expression | Scalar], dtype: DTypeLike | None = None
) -> list[Expression]:
    """Return the results of a ufunc, with the dtypes that NumPy would give them."""
    if ufunc.__name__ in _COMPARISONS and all(map(_is_integer, operands)):
        operands = [_comparable(x, operands) for x in operands]
    given = tuple(x.dtype if isinstance(x, Expression) else type(x) for x in operands)
    chosen = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    dtypes = ufunc.resolve_dtypes(given + (None,) * ufunc.nout, signature=chosen)
    taken = [
        cast(x, wanted) if isinstance(x, Expression) else from_numpy(np.asarray(x, wanted))
        for x, wanted in zip(operands, dtypes)
    ]
    if ufunc in (np.isnat, np.isnan) and is_time(dtypes[0]):
        return [elementwise(_is_not_a_time, taken, bool)]
    kinds, function = _IN_JAX.get(ufunc, ("", None))
    if function and dtypes[0].kind in kinds and len(set(dtypes[: ufunc.nin])) == 1:
        return [elementwise(function, taken, dtypes[-1])]
    return blockwise(ufunc, taken, [Core((), result) for result in dtypes[ufunc.nin :]])


def _is_integer(x: Expression | Scalar) -> bool:
    return x.dtype.kind in "iu" if isinstance(x, Expression) else isinstance(x, int)


def _comparable(x: Expression | Scalar, operands: Sequence[Expression | Scalar]) -> Expression | Scalar:
    """NumPy compares an integer array with any Python integer, even one outside the array's range."""
    if not isinstance(x, int):
        return x
    ranges = [np.iinfo(other.dtype) for other in operands if isinstance(other, Expression)]
    return x if all(r.min <= x <= r.max for r in ranges) else from_numpy(np.asarray(x, _widest(x)))


def _widest(x: int) -> type[np.generic]:
    return np.int64 if -(2**63) <= x < 2**63 else np.float64
