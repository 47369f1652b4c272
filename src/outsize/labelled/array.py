"""The lazy array that xarray holds where it would hold Dask's."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType, ModuleType
from typing import Any, Self, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from outsize.disk.array import DiskArray
from outsize.engine import settings
from outsize.errors import UnsupportedError, format_bytes
from outsize.ir.tracing import TreeDef
from outsize.labelled import elementwise, evaluation, indexing, namespace, shaping
from outsize.labelled.expression import Expression, can_be_lazy, is_time
from outsize.labelled.leaves import from_source
from outsize.planner.plan import Plan
from outsize.storage import Source
from outsize.storage.boxes import Shape

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

_FUNCTIONS: dict[Function | None, Function] = {}


class NotLazy(Exception):
    """These arguments need NumPy itself."""


def implements(*functions: Function | None) -> Callable[[_F], _F]:
    """Register the lazy form of NumPy's functions. That of None takes any other, and then its arguments."""

    def register(implementation: _F) -> _F:
        _FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _method(function: Any) -> Function:
    return functools.wraps(function)(lambda self, *args, **kwargs: function(self, *args, **kwargs))


class ChunkedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that behaves as NumPy's, and is computed within the budget when its values are asked for.

    >>> import numpy as np, xarray as xr
    >>> x = xr.DataArray(np.arange(4.0), dims="t").chunk(chunked_array_type="outsize")
    >>> (x - x.mean()).data
    outsize.ChunkedArray(shape=(4,), dtype=float64)
    >>> (x - x.mean()).values
    array([-1.5, -0.5,  0.5,  1.5])
    """

    __array_priority__ = 11  # above NumPy's and below xarray's, as Dask's is

    def __init__(self, expression: Expression, hint: Mapping[int, int] | None = None) -> None:
        self._expression = expression
        self._hint = dict(hint or {})  # the chunk lengths that the user named, for when it is written

    @property
    def shape(self) -> Shape:
        return self._expression.shape

    @property
    def dtype(self) -> np.dtype:
        return self._expression.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def chunks(self) -> tuple[Shape, ...]:
        """One chunk along each axis. The planner does the cutting, so no operation needs a rechunk first."""
        return tuple((n,) for n in self.shape)

    def rechunk(self, chunks: object, **options: object) -> "ChunkedArray":
        """Note the chunks that `to_zarr` is to write."""
        if not isinstance(chunks, Mapping):
            chunks = dict(enumerate(chunks if isinstance(chunks, tuple | list) else [chunks] * self.ndim))
        hint = dict(self._hint)
        for axis, length in chunks.items():
            length = max(length) if isinstance(length, tuple | list) else length
            if isinstance(length, int | np.integer):
                whole = self.shape[axis]
                hint[axis % self.ndim] = max(1, whole if length < 0 else min(int(length), whole))
        return ChunkedArray(self._expression, hint)

    def compute(self, **options: object) -> np.ndarray:
        return evaluation.compute([self._expression])[0]

    def explain(self) -> Plan:
        """Return the plan that would compute the array, without reading any data."""
        return evaluation.explain([self._expression], [None])

    def _as_source(self) -> Source:
        if is_time(self.dtype):
            raise UnsupportedError(f"JAX has no {self.dtype}. Subtract an origin and divide by a unit first.")
        return evaluation.sources([self._expression])[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.compute(), dtype)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return namespace

    def __array_function__(
        self, function: Function, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if any(map(_wraps_arrays, types)):
            return NotImplemented
        kwargs = {name: x for name, x in kwargs.items() if not (name == "out" and x is None)}
        try:
            if "out" in kwargs:
                raise NotLazy
            if function in _FUNCTIONS:
                return _with_hint(_FUNCTIONS[function](*args, **kwargs), args)
            return _FUNCTIONS[None](function, *args, **kwargs)
        except NotLazy:
            return in_memory(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outs = options.pop("out", ())
        if any(_wraps_arrays(type(x)) for x in (*inputs, *outs)):
            return NotImplemented
        if method == "at" or (outs and "where" in options):
            raise UnsupportedError(f"This form of {ufunc.__name__} writes in place. Use where instead.")
        try:
            results = _lazy_ufunc(ufunc, method, inputs, options)
        except NotLazy:
            results = in_memory(getattr(ufunc, method), *inputs, **options)
        for out, result in zip(outs, results if ufunc.nout > 1 else [results]):
            if not np.can_cast(result.dtype, out.dtype, options.get("casting", "same_kind")):
                raise TypeError(f"Cannot put the {result.dtype} of {ufunc.__name__} into {out.dtype}.")
            out[...] = result
        return (outs if len(outs) > 1 else outs[0]) if outs else results

    def __getitem__(self, key: object) -> "ChunkedArray":
        return _with_hint(ChunkedArray(indexing.getitem(self._expression, _entries(key))), [self])

    def __setitem__(self, key: object, value: object) -> None:
        values = expression_of(value if isinstance(value, ChunkedArray) else np.asarray(value, self.dtype))
        if isinstance(key, ChunkedArray) and (key.dtype, key.shape, values.size) == (bool, self.shape, 1):
            self._expression = expression_of(np.where(key, ChunkedArray(values).astype(self.dtype), self))
        else:
            self._expression = indexing.setitem(self._expression, _entries(key), values)

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", **options: object) -> Any:
        np.empty(0, self.dtype).astype(dtype, casting=casting)  # NumPy's own refusals
        if not can_be_lazy(np.dtype(dtype)):
            return in_memory(np.asarray, self, dtype)
        return ChunkedArray(elementwise.cast(self._expression, dtype), self._hint)

    def copy(self, order: object = None) -> "ChunkedArray":
        return ChunkedArray(self._expression, self._hint)

    def __deepcopy__(self, memo: object) -> "ChunkedArray":
        return self.copy()

    def reshape(self, *shape: Any) -> Self:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]

    def transpose(self, *axes: Any) -> Self:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[return-value]

    def clip(self, min: object = None, max: object = None, out: None = None) -> Self:
        return _FUNCTIONS[np.clip](self, min, max)

    T, real, imag = property(np.transpose), property(np.real), property(np.imag)
    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    argsort, cumprod, cumsum, dot = map(_method, (np.argsort, np.cumprod, np.cumsum, np.dot))
    max, mean, min, prod, std, sum, var = map(
        _method, (np.max, np.mean, np.min, np.prod, np.std, np.sum, np.var)
    )
    ravel, repeat, round, searchsorted = map(_method, (np.ravel, np.repeat, np.round, np.searchsorted))
    squeeze, swapaxes, take, flatten = map(_method, (np.squeeze, np.swapaxes, np.take, np.ravel))
    conj = conjugate = _method(np.conjugate)

    def item(self) -> object:
        return self.reshape(()).compute().item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("The truth value of an array is ambiguous. Use any() or all().")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.reshape(()).compute())

    def __float__(self) -> float:
        return float(self.reshape(()).compute())

    def __complex__(self) -> complex:
        return complex(self.reshape(()).compute())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array without axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["ChunkedArray"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"outsize.ChunkedArray(shape={self.shape}, dtype={self.dtype})"

    def _repr_inline_(self, width: int) -> str:
        return "outsize.ChunkedArray"


def _wraps_arrays(kind: type) -> bool:
    """Whether a type, such as xarray's or pint's, is to unwrap its arrays and call again."""
    return getattr(kind, "__array_ufunc__", None) is not None and not (
        issubclass(kind, ChunkedArray | np.ndarray | jax.Array) or kind.__module__.startswith("pandas")
    )


def _lazy_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if method == "outer":
        first, second = map(lazy, inputs)
        return ufunc(first[(..., *[None] * second.ndim)], second, **options)
    if method != "__call__" or ufunc.signature:
        function = _AS_FUNCTIONS.get((ufunc, method))
        if not function:
            raise NotLazy
        return function(*inputs, **({"axis": 0} if method != "__call__" else {}) | dict(options))
    if options.keys() - {"dtype", "casting"}:
        raise NotLazy
    operands = [x if type(x) in (int, float, complex) else expression_of(x) for x in inputs]
    results = elementwise.apply_ufunc(ufunc, operands, options.get("dtype"))
    arrays = tuple(_with_hint(ChunkedArray(result), inputs) for result in results)
    return arrays if ufunc.nout > 1 else arrays[0]


_AS_FUNCTIONS: dict[tuple[np.ufunc, str], Function] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.minimum, "reduce"): np.min,
    (np.maximum, "reduce"): np.max,
    (np.fmin, "reduce"): np.nanmin,
    (np.fmax, "reduce"): np.nanmax,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
    (np.matmul, "__call__"): lambda *args, **kwargs: _FUNCTIONS[None](np.matmul, *args, **kwargs),
}


def _with_hint(result: Any, arguments: Sequence[object]) -> Any:
    """Pass the chunks that the user named on to a result of the same shape."""
    if isinstance(result, ChunkedArray):
        for x in arguments:
            if isinstance(x, ChunkedArray) and x.shape == result.shape:
                result._hint = x._hint | result._hint
    return result


def _entries(key: object) -> list[indexing.Entry]:
    def entry(x: Any) -> indexing.Entry:
        if isinstance(x, slice | EllipsisType | None):
            return x
        # A mask decides the shape, so it is needed now.
        return x._expression if isinstance(x, ChunkedArray) and x.dtype != bool else np.asarray(x)

    return list(map(entry, key if isinstance(key, tuple) else [key]))


def expression_of(x: Any) -> Expression:
    if isinstance(x, ChunkedArray):
        return x._expression
    if isinstance(x, DiskArray):
        return from_source(x._stored(), x._stored().dtype)
    array = x if isinstance(x, np.memmap) else np.asarray(x)
    if not can_be_lazy(array.dtype) or isinstance(x, np.ma.MaskedArray):
        raise NotLazy
    return shaping.from_array(array)


def lazy(x: object) -> ChunkedArray:
    return x if isinstance(x, ChunkedArray) else ChunkedArray(expression_of(x))


def in_memory(function: Function, /, *args: object, **kwargs: object) -> Any:
    """Call a function that has no lazy form, if its arguments fit the budget."""
    structure: TreeDef
    values, structure = jax.tree.flatten((args, kwargs))
    arrays = {k: x for k, x in enumerate(values) if isinstance(x, ChunkedArray)}
    needed, budget = sum(x.nbytes for x in arrays.values()), settings.current().budget
    if needed > budget:
        raise UnsupportedError(
            f"{getattr(function, '__name__', 'This function')} needs these arguments in memory. They take "
            f"{format_bytes(needed)}, and the budget is {format_bytes(budget)}. Call compute() on them, "
            'or run it block by block with xarray.apply_ufunc(..., dask="parallelized").'
        )
    loaded = dict(zip(arrays, evaluation.compute([x._expression for x in arrays.values()])))
    args, kwargs = structure.unflatten(loaded.get(k, x) for k, x in enumerate(values))
    return function(*args, **kwargs)
