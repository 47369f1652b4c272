"""The operators and methods that a `DiskArray` takes from ``jax.Array``, made to work with the mode off."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from outsize.disk.mode import switched_on
from outsize.storage import is_reader

Opener = Callable[[object], Tracer]  # makes a DiskArray of another library's array


def _under_mode(method: Callable[..., Any], opener: Opener) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with switched_on():
            return method(*(opener(x) if is_reader(x) else x for x in args), **kwargs)

    return wrapped


class Indexer:
    """``x.at`` and ``x.at[index]``, whose methods work with the mode off."""

    def __init__(self, indexer: Any, opener: Opener) -> None:
        self._indexer, self._opener = indexer, opener

    def __getitem__(self, index: Any) -> "Indexer":
        return Indexer(self._indexer[index], self._opener)

    def __getattr__(self, name: str) -> Any:
        return _under_mode(getattr(self._indexer, name), self._opener)


def _through_numpy(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: convert(np.asarray(self), *args)


def add_array_methods(cls: type, opener: Opener) -> None:
    """Conversions to Python values read the array; the rest are JAX's own, run under the mode."""
    conversions: list[Any] = [bool, int, float, complex, operator.index]
    for convert in conversions:
        setattr(cls, f"__{convert.__name__}__", _through_numpy(convert))
    for name in ("item", "tolist", "tobytes"):
        setattr(cls, name, _through_numpy(getattr(np.ndarray, name)))
    for name, member in vars(Tracer).items():
        if name in vars(cls) or not getattr(vars(jax.Array).get(name), "__isabstractmethod__", False):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(_under_mode(member.fget, opener)))
        elif callable(member):
            setattr(cls, name, _under_mode(member, opener))
