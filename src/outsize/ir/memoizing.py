"""A cache for what is made from a transformed function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from jax.extend import linear_util

from outsize.ir.functions import (
    ArgumentError,
    Transformed,
    as_transformed,
    function_name,
    seal_stores,
    types_of,
)

T = TypeVar("T")


class Memoized(Generic[T]):
    """A function whose results are cached. See `memoize`."""

    def __init__(self, make: Callable[..., T]) -> None:
        functools.update_wrapper(self, make)
        self._make = make

        def new_entry(wrapped: linear_util.WrappedFun, key: Hashable) -> list[Any]:
            seal_stores(wrapped)
            return []

        # JAX's cache holds the function weakly, adds the configuration to the key, and obeys `clear_caches`.
        self._entry: Any = linear_util.cache(new_entry)

    def __call__(self, f: Callable[..., Any], /, *args: Hashable, **kwargs: Hashable) -> T:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                hash(value)
            except TypeError:
                raise ArgumentError(
                    f"The argument {name!r} of {function_name(self._make)} is a {type(value).__name__}, "
                    "which is not hashable. Arguments key its cache: pass a tuple, or an array's jax.typeof."
                ) from None
        function, key = as_transformed(f), (args, tuple(sorted(kwargs.items())))
        auxiliaries = [auxiliary for auxiliary in function.auxiliaries if auxiliary is not None]
        entry = self._entry(function.wrap(), (key, types_of(key)))
        if not entry:
            result = self._make(f, *args, **kwargs)
            entry.append((result, [auxiliary.save() for auxiliary in auxiliaries]))
        result, saved = entry[0]
        for auxiliary, value in zip(auxiliaries, saved):
            auxiliary.restore(value)
        return result

    def evict(self, f: Callable[..., Any]) -> None:
        """Forget the results for one function, under whatever transformations."""
        self._entry.evict_function(Transformed(as_transformed(f).function).wrap().f)

    def cache_clear(self) -> None:
        """Forget every result."""
        self._entry.cache_clear()


def memoize(make: Callable[..., T]) -> Memoized[T]:
    """Cache ``make(f, *args, **kwargs)`` on ``f``, its transformations, the arguments and JAX's settings.

    A hit restores the auxiliary outputs of ``f``. The entries of a function go when it does, unless a result
    refers to it; ``evict(f)`` drops them at once, and ``cache_clear()`` drops all.

    >>> @memoize
    ... def table(f, length):
    ...     return [f(i) for i in range(length)]
    >>> def square(i):
    ...     return i * i
    >>> first = table(square, 3)
    >>> table(square, 3) is first
    True
    >>> table.evict(square)
    >>> table(square, 3) is first
    False
    """
    return Memoized(make)
