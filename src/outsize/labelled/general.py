"""Any other NumPy function, through its namesake in `jax.numpy`, with NumPy's dtypes."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.labelled.array import ChunkedArray, NotLazy, expression_of, implements
from outsize.labelled.elementwise import InJax, cast
from outsize.labelled.expression import Apply, ArrayOp, Expression, can_be_lazy, expression, is_time
from outsize.storage.boxes import Shape

_MODULES = {"numpy": (jnp, ""), "numpy.fft": (jnp.fft, "fft."), "numpy.linalg": (jnp.linalg, "linalg.")}
# JAX fills or clamps where these raise or write in place in NumPy.
_UNLIKE = frozenset({"choose", "fill_diagonal", "place", "put", "put_along_axis"})
_SAMPLE = 3  # the longest axis of the arrays from which NumPy's dtypes are learnt


class _Slot:
    """The place of an array among a call's arguments."""

    def __repr__(self) -> str:
        return "array"


@dataclass(frozen=True)
class _Call(ArrayOp):
    """A call whose other arguments are fixed. It lowers to a list of results."""

    function: Callable[..., Any]
    text: str  # of the arguments, since 1, 1.0 and True are equal, and NaN is not
    arguments: tuple[Any, Any] = field(compare=False)

    def apply(self, function: Callable[..., Any], arrays: Sequence[object]) -> Any:
        given = iter(arrays)
        args, kwargs = jax.tree.map(lambda x: next(given) if isinstance(x, _Slot) else x, self.arguments)
        return function(*args, **kwargs)

    def lower(self, shape: Shape, *operands: Array) -> Any:
        return jax.tree.leaves(self.apply(self.function, operands))


def _result(results: Sequence[Array], position: int, dtype: np.dtype) -> Array:
    return results[position].astype(dtype)


@functools.lru_cache(maxsize=256)
def _types(call: _Call, original: Callable[..., Any], operands: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    """Return the shapes that JAX gives, with the dtypes that NumPy gives on small arrays."""
    try:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            types, structure = jax.tree.flatten(
                jax.eval_shape(lambda *xs: call.apply(call.function, xs), *operands)
            )
    except (TypeError, NotImplementedError):  # a shape that depends on values, or an option that JAX lacks
        raise NotLazy from None
    samples = [np.ones([min(n, _SAMPLE) for n in x.shape], x.dtype) for x in operands]
    with (
        contextlib.suppress(ValueError, IndexError, ArithmeticError),
        warnings.catch_warnings(action="ignore"),
    ):
        dtypes = [np.asarray(x).dtype for x in jax.tree.leaves(call.apply(original, samples))]
        types = [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(types, dtypes, strict=True)]
    return jax.tree.unflatten(structure, types)


def _is_array(x: object) -> bool:
    return isinstance(x, ChunkedArray | jax.Array) or (isinstance(x, np.ndarray) and x.ndim > 0)


@implements(None)
def _through_jax(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    name, (module, prefix) = (
        function.__name__,
        _MODULES.get(getattr(function, "__module__", "numpy"), (None, "")),
    )
    operands = [expression_of(x) for x in jax.tree.leaves((args, kwargs)) if _is_array(x)]
    if not hasattr(module, name) or name in _UNLIKE or any(is_time(x.dtype) for x in operands):
        raise NotLazy
    arguments = jax.tree.map(lambda x: _Slot() if _is_array(x) else x, (args, kwargs))
    call = _Call(InJax(prefix + name), repr(arguments), arguments)
    types = _types(call, function, _described(operands))
    if not all(can_be_lazy(x.dtype) for x in jax.tree.leaves(types)):
        raise NotLazy
    # JAX would compute on small integers in float32, where NumPy takes float64.
    if all(x.dtype.kind in "fc" for x in jax.tree.leaves(types)):
        real = np.result_type(*(np.finfo(x.dtype).dtype for x in jax.tree.leaves(types)))
        widened = [cast(x, real) if x.dtype.kind in "biu" else x for x in operands]
        with contextlib.suppress(NotLazy, ValueError):  # they may be indices
            _types(call, function, _described(widened))
            operands = widened
    results = expression(call, operands, (), bool)
    places = itertools.count()
    return jax.tree.map(
        lambda x: ChunkedArray(
            expression(Apply(_result, (next(places), x.dtype)), [results], x.shape, x.dtype)
        ),
        types,
    )


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    """JAX would count in floats."""
    if isinstance(bins, str):
        raise NotLazy
    weights = np.ones_like(a, np.int64) if weights is None else weights
    bins = bins if isinstance(bins, int | ChunkedArray) else np.asarray(bins)
    return _through_jax(np.histogram, a, bins, range, weights=weights, density=density)


def _described(operands: Sequence[Expression]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
