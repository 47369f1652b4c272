"""Large 64-bit NumPy arrays that a function closes over, kept from being copied whole.

With x64 off, JAX converts such an array to 32 bits as soon as an operation meets it, before any trace can
step in. So the function is traced with a stand-in for each, which JAX takes as a `DiskArray` and which is
still the original to NumPy.
"""

import copy
import dataclasses
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from outsize.disk.array import DiskArray
from outsize.ir.functions import Transformed, transformation
from outsize.storage import MemorySource
from outsize.storage.boxes import is_numeric, native

T = TypeVar("T")

_SMALLEST = 2**22  # bytes; the compiler's allowance covers copies of smaller arrays
_DEEPEST, _LONGEST_CONTAINER = 12, 1000
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_KEPT = {"aval", "device", "dtype", "ndim", "shape", "size"}  # what JAX asks of any operand
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift".split()  # noqa: SIM905
_OPERATORS = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)]
_OPERATORS += "eq ne lt le gt ge neg pos abs invert getitem setitem iter contains array".split()  # noqa: SIM905


class Captured(DiskArray):
    """A NumPy array in a closure. What involves no JAX value is left to NumPy, at full precision."""

    _attracts_results = False

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(MemorySource(array, "An array that the function closes over"))
        self._original = array


def _by_numpy(name: str) -> Callable[..., Any]:
    def method(self: Captured, *args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs))
        if any(isinstance(leaf, jax.Array) and not isinstance(leaf, Captured) for leaf in leaves):
            return getattr(DiskArray, name)(self, *args, **kwargs)
        result = getattr(self._original, name)(*args, **kwargs)
        return result if name == "__array__" else _stand_in(result)

    return method


for _name in [
    *(n for n in vars(np.ndarray) if n[0] != "_" and n not in _KEPT),
    *map("__{}__".format, _OPERATORS),
]:
    if callable(getattr(np.ndarray, _name)):
        setattr(Captured, _name, _by_numpy(_name))
    else:
        setattr(Captured, _name, property(lambda self, name=_name: _stand_in(getattr(self._original, name))))  # type: ignore[misc]


def _stand_in(value: T) -> T | Captured:
    if type(value) not in (np.ndarray, np.memmap):
        return value
    assert isinstance(value, np.ndarray)
    is_large = value.nbytes >= _SMALLEST and is_numeric(value.dtype)
    return (
        Captured(value)
        if is_large and jax.dtypes.canonicalize_dtype(value.dtype) != native(value.dtype)
        else value
    )


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class _Substitution:
    """Copies just the functions and containers that lead to a large array. All else is shared."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, Any]] = {}

    def __call__(self, value: T, depth: int = 0) -> T:
        if id(value) not in self._seen and depth <= _DEEPEST:
            self._seen[id(value)] = value, value  # ends a cycle
            self._seen[id(value)] = value, self._copy(value, depth + 1)
        return self._seen.get(id(value), (value, value))[1]

    def _changes(self, items: dict[Any, Any], depth: int) -> dict[Any, Any]:
        if len(items) > _LONGEST_CONTAINER:
            return {}
        return {key: new for key, old in list(items.items()) if (new := self(old, depth)) is not old}

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return _stand_in(value)
        if kind is types.FunctionType:
            return self._function(value, depth)
        if kind is types.MethodType:
            parts = self(value.__func__, depth), self(value.__self__, depth)
            return value if parts[0] is value.__func__ and parts[1] is value.__self__ else kind(*parts)
        if kind is functools.partial:
            old = value.func, value.args, value.keywords
            return value if (new := self(old, depth)) is old else kind(new[0], *new[1], **new[2])
        if kind is Transformed:
            inner = self(value.function, depth)
            return value if inner is value.function else dataclasses.replace(value, function=inner)
        if kind is dict:
            return value | changes if (changes := self._changes(value, depth)) else value
        if issubclass(kind, tuple | list) and len(value) <= _LONGEST_CONTAINER:
            changes = self._changes(dict(enumerate(value)), depth)
            items = [changes.get(i, item) for i, item in enumerate(value)]
            return getattr(kind, "_make", kind)(items) if changes else value
        is_instance = kind.__dictoffset__ and not issubclass(kind, type | types.ModuleType | jax.core.Tracer)
        # The objects of libraries rely on their arrays being NumPy's.
        if is_instance and _is_users(kind) and (changes := self._changes(vars(value), depth)):
            value = copy.copy(value)
            vars(value).update(changes)
        return value

    def _function(self, f: types.FunctionType, depth: int) -> types.FunctionType:
        cells, is_library = f.__closure__ or (), f.__code__.co_filename.startswith(_LIBRARIES)
        names = [] if is_library else [name for name in _global_names(f.__code__) if name in f.__globals__]
        in_globals = self._changes({name: f.__globals__[name] for name in names}, depth)
        filled = {i: cell.cell_contents for i, cell in enumerate(cells) if cell != types.CellType()}
        in_cells = self._changes(filled, depth)
        defaults = self(old_defaults := (f.__defaults__, f.__kwdefaults__), depth)
        if not (in_globals or in_cells) and defaults is old_defaults:
            return f
        closure = tuple(types.CellType(in_cells[i]) if i in in_cells else c for i, c in enumerate(cells))
        scope = f.__globals__ | in_globals if in_globals else f.__globals__
        made = types.FunctionType(f.__code__, scope, f.__name__, defaults[0], closure)
        made.__kwdefaults__ = defaults[1]
        vars(made).update(vars(f))
        return made


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind is types.SimpleNamespace or not file.startswith(_LIBRARIES)


@transformation
def with_stand_ins(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``f``, or a copy of it that closes over stand-ins for its large 64-bit arrays."""
    return (f if jax.config.jax_enable_x64 else _Substitution()(f))(*args, **kwargs)
