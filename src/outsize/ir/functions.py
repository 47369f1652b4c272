"""Function transformations that stack, compare equal and hand back auxiliary outputs."""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax.extend import linear_util, source_info_util
from jax.extend.core import DebugInfo

from outsize.errors import OutsizeError

source_info_util.register_exclusion(__file__)

UNNAMED = DebugInfo("outsize", "<unknown>", None, None)
_NOT_CALLED = object()


class ArgumentError(OutsizeError, TypeError, ValueError):
    """An argument is not of the kind that its place calls for."""


def function_name(f: Any) -> str:
    """What to call ``f`` in a message."""
    while isinstance(f, functools.partial):
        f = f.func
    return getattr(f, "__name__", type(f).__name__)


def can_key_a_cache(f: Any) -> bool:
    """Whether ``f`` can be a key of a weak dictionary."""
    try:
        hash(weakref.ref(f))
    except TypeError:
        return False
    return True


def types_of(value: object) -> object:
    """Return a key that tells apart equal values of different types, within tuples too."""
    return (type(value), *map(types_of, value)) if isinstance(value, tuple) else type(value)


@dataclass(frozen=True)
class Transform:
    """One transformation with its static arguments."""

    rule: Callable[..., Any]
    static: tuple[Any, ...]
    # 1, 1.0 and True are equal, but give different programs.
    types: object = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "types", types_of(self.static))


class Auxiliary:
    """Call it for the auxiliary output of a transformed function's latest call or trace."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._read: Callable[[], Any] = lambda: _NOT_CALLED

    def save(self) -> object:
        """Return the state for `restore`, whether or not there is an output yet."""
        try:
            return self._read()
        except linear_util.StoreException:
            return _NOT_CALLED

    def restore(self, saved: object) -> None:
        self._read = lambda: saved

    def __call__(self) -> Any:
        if (value := self.save()) is _NOT_CALLED:
            raise OutsizeError(
                f"The auxiliary output of {self._name} was read before it was computed. "
                "Call or trace the transformed function first."
            )
        return value


def merge_aux(first: Auxiliary, second: Auxiliary) -> tuple[bool, Any]:
    """Return whether ``first`` is the one of two auxiliary outputs that was filled, and that one's value.

    This is for two functions of which exactly one runs, such as a function and its custom derivative.

    >>> @transformation_with_aux
    ... def counted(f, x):
    ...     results = f(x)
    ...     return results, len(results)
    >>> (as_list, length), (as_set, distinct) = counted(list), counted(set)
    >>> as_set([7, 7, 7]), merge_aux(length, distinct)
    ({7}, (False, 1))
    """
    if not (isinstance(first, Auxiliary) and isinstance(second, Auxiliary)):
        raise ArgumentError(
            f"merge_aux was given {first!r} and {second!r}. "
            "Pass two thunks from transformation_with_aux, without calling them."
        )
    has_first, has_second = (thunk.save() is not _NOT_CALLED for thunk in (first, second))
    if has_first == has_second:
        raise OutsizeError(
            f"Of the auxiliary outputs of {first._name} and {second._name}, "
            f"{'both are' if has_first else 'neither is'} filled. Call or trace exactly one of the functions."
        )
    return has_first, first() if has_first else second()


@linear_util.transformation2
def _apply(f: Callable[..., Any], step: Transform, /, *args: Any, **kwargs: Any) -> Any:
    return step.rule(f, *step.static, *args, **kwargs)


@linear_util.transformation_with_aux2
def _apply_with_aux(f: Callable[..., Any], store: Any, step: Transform, /, *args: Any, **kwargs: Any) -> Any:
    result, auxiliary = step.rule(f, *step.static, *args, **kwargs)
    store.reset()  # An outer transformation may call this one several times.
    store.store(auxiliary)
    return result


@dataclass(frozen=True)
class Transformed:
    """A function under a stack of transformations, the innermost first.

    Two are equal if they apply the same transformations, with equal static arguments, to the same function.

    >>> @transformation
    ... def times(f, factor, x):
    ...     return factor * f(x)
    >>> times(abs, 2) == times(abs, 2), times(abs, 2) == times(abs, 3)
    (True, False)
    """

    function: Callable[..., Any]
    steps: tuple[Transform, ...] = ()
    auxiliaries: tuple[Auxiliary | None, ...] = field(default=(), compare=False, repr=False)

    @property
    def __name__(self) -> str:
        return function_name(self.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrap().f_transformed(*args, **kwargs)

    def wrap(self) -> linear_util.WrappedFun:
        """JAX's form of this function, good for one call: a cache keeps the stores that the call fills."""
        f = self.function if can_key_a_cache(self.function) else functools.partial(self.function)
        wrapped = linear_util.wrap_init(f, debug_info=UNNAMED)
        for depth, (step, auxiliary) in enumerate(zip(self.steps, self.auxiliaries)):
            if not any(self.auxiliaries[:depth]):
                # The rule may trace what it wraps, and only a function that compares equal hits the cache.
                inner = Transformed(f, self.steps[:depth], self.auxiliaries[:depth])
                wrapped.f_transformed = inner if depth else f
            if auxiliary is None:
                wrapped = _apply(wrapped, step)
            else:
                wrapped, auxiliary._read = _apply_with_aux(wrapped, step)
        return wrapped


def as_transformed(f: Callable[..., Any]) -> Transformed:
    """``f`` as a stack of transformations, which may be empty."""
    return f if isinstance(f, Transformed) else Transformed(f)


def steps_of(transforms: Any) -> list[Transform]:
    """The steps in ``Transformed.wrap().transforms``, the outermost first."""
    return [step for _, (step,) in transforms]


def seal_stores(wrapped: linear_util.WrappedFun) -> None:
    """Mark the auxiliary outputs that a call did not reach, since a cache hit copies every store."""
    for store in wrapped.stores:
        if store is not None and not store:
            store.store(_NOT_CALLED)


def _stack(f: Callable[..., Any], step: Transform, auxiliary: Auxiliary | None) -> Transformed:
    for position, value in enumerate(step.static):
        try:
            hash(value)
        except TypeError:
            name = dict(enumerate(inspect.signature(step.rule).parameters, -1)).get(position, position)
            raise ArgumentError(
                f"The static argument {name!r} of {function_name(step.rule)} is a "
                f"{type(value).__name__}, which is not hashable. Static arguments key the cache of traces: "
                "pass a tuple or another immutable value."
            ) from None
    inner = as_transformed(f)
    return Transformed(inner.function, (*inner.steps, step), (*inner.auxiliaries, auxiliary))


def transformation(rule: Callable[..., Any]) -> Callable[..., Transformed]:
    """Turn ``rule(f, *static, *args, **kwargs)`` into a transformation ``(f, *static) -> function``.

    Transformations stack. Static arguments must be hashable, and ``1``, ``1.0`` and ``True`` count as
    different.

    >>> @transformation
    ... def times(f, factor, x):
    ...     return factor * f(x)
    >>> times(times(abs, 2), 5)(-3)
    30
    """

    @functools.wraps(rule)
    def transform(f: Callable[..., Any], /, *static: Any) -> Transformed:
        return _stack(f, Transform(rule, static), None)

    return transform


def transformation_with_aux(rule: Callable[..., Any]) -> Callable[..., tuple[Transformed, Auxiliary]]:
    """As `transformation`, for a rule that returns ``(result, auxiliary output)``.

    The transformation gives the function, and a thunk for the auxiliary output. That output is cached
    with the trace, so it should describe the call (a pytree structure, a shape) and hold no traced array.

    >>> @transformation_with_aux
    ... def first(f, x):
    ...     results = f(x)
    ...     return results[0], len(results)
    >>> g, count = first(sorted)
    >>> g([3, 1, 2]), count()
    (1, 3)
    """

    @functools.wraps(rule)
    def transform(f: Callable[..., Any], /, *static: Any) -> tuple[Transformed, Auxiliary]:
        auxiliary = Auxiliary(f"{function_name(rule)}({function_name(f)})")
        return _stack(f, Transform(rule, static), auxiliary), auxiliary

    return transform
