"""Static arguments, by the rules of ``jax.jit``, and the names of the others."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from jax import api_util
from jax.extend.core import DebugInfo

from outsize.ir.functions import (
    ArgumentError,
    Transform,
    Transformed,
    can_key_a_cache,
    function_name,
    transformation,
)

Positions = tuple[int, ...]
Names = tuple[str, ...]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_inferred: weakref.WeakKeyDictionary[Any, dict[tuple[Positions, Names], tuple[Positions, Names]]]
_inferred = weakref.WeakKeyDictionary()


def split_static(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """``f`` with its static arguments filled in, and the arguments that remain.

    Equal static arguments give equal functions, so `trace` finds them in its cache.

    >>> power, args, kwargs = split_static(lambda x, n: x**n, (2.0, 3), {}, None, "n")
    >>> args, power(*args, **kwargs)
    ((2.0,), 8.0)
    """
    positions, names = _as_positions(static_argnums), _as_names(static_argnames)
    if not positions and not names:
        return f, tuple(args), dict(kwargs)
    known = _inferred.setdefault(f, {}) if can_key_a_cache(f) else {}
    if (positions, names) not in known:
        known[positions, names] = _infer(f, positions, names)
    positions, names = known[positions, names]

    static = {i % len(args) for i in positions if -len(args) <= i < len(args)}
    by_position = tuple((i, args[i]) for i in sorted(static))
    by_name = tuple((name, kwargs[name]) for name in names if name in kwargs)
    for place, value in by_position + by_name:
        _check_hashable(f, place, value)
    return (
        _with_static(f, by_position, by_name),
        tuple(arg for i, arg in enumerate(args) if i not in static),
        {name: arg for name, arg in kwargs.items() if name not in names},
    )


def chosen_arguments(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: int | Iterable[int] | None,
    argnames: str | Iterable[str] | None,
) -> list[Any]:
    """The arguments of a call that a pair of options such as ``donate_argnums`` and its twin name."""
    positions, names = _infer(f, _as_positions(argnums), _as_names(argnames))
    chosen = [args[i] for i in positions if -len(args) <= i < len(args)]
    return chosen + [kwargs[name] for name in names if name in kwargs]


def describe_call(
    f: Callable[..., Any], steps: Sequence[Transform], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DebugInfo:
    """The source of ``f``, and a name for each leaf of a call through ``steps``, the outermost first."""
    if isinstance(f, Transformed):
        return describe_call(f.function, [*steps, *reversed(f.steps)], args, kwargs)
    namer = f
    for step in steps:
        if step.rule is _insert_static:
            # None has no leaves, so it holds a static argument's place and takes no name.
            args = _merge(args, [(i, None) for i, _ in step.static[0]])
            kwargs = {**kwargs, **{name: None for name, _ in step.static[1]}}
            continue
        rule = functools.partial(step.rule, f, *step.static)
        if any(p.kind not in _VARIADIC for p in inspect.signature(rule).parameters.values()):
            namer = rule
            break
    source = api_util.debug_info("outsize", f, (), {}).func_src_info
    return api_util.debug_info("outsize", namer, args, dict(kwargs), sourceinfo=source)


def static_values(f: Callable[..., Any], steps: Sequence[Transform]) -> dict[str, Any]:
    """The static arguments of ``steps``, under the names that a message gives them."""
    values = {}
    for depth, step in enumerate(steps):
        if step.rule is _insert_static:
            places = step.static[0] + step.static[1]
            values.update({f"static argument {_label(f, place)}": value for place, value in places})
        else:
            values[f"transformation {depth} ({function_name(step.rule)})"] = step.static
    return values


def _insert_static(
    f: Callable[..., Any], by_position: Any, by_name: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return f(*_merge(args, by_position), **dict(by_name), **kwargs)


_with_static = transformation(_insert_static)


def _merge(args: Sequence[Any], by_position: Iterable[tuple[int, Any]]) -> list[Any]:
    merged = list(args)
    for position, value in by_position:
        merged.insert(position, value)
    return merged


def _as_positions(argnums: Any) -> Positions:
    if argnums is None:
        return ()
    try:
        return tuple(map(operator.index, argnums if hasattr(argnums, "__iter__") else [argnums]))
    except TypeError:
        raise ArgumentError(f"static_argnums must be an integer or integers, not {argnums!r}.") from None


def _as_names(argnames: Any) -> Names:
    if argnames is None:
        return ()
    names = (
        tuple(argnames) if hasattr(argnames, "__iter__") and not isinstance(argnames, str) else (argnames,)
    )
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"static_argnames must be a string or strings, not {argnames!r}.")
    return names


def _parameters(f: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def _infer(f: Callable[..., Any], positions: Positions, names: Names) -> tuple[Positions, Names]:
    """Check both against the signature of ``f``; if only one is given, derive the other."""
    parameters = _parameters(f)
    kinds = [p.kind for p in parameters]
    count = kinds.count(Parameter.POSITIONAL_ONLY) + kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if Parameter.VAR_POSITIONAL not in kinds and not all(-count <= i < count for i in positions):
        raise ArgumentError(
            f"static_argnums is {positions}, but {function_name(f)} takes {count} positional arguments. "
            "Count them from 0."
        )
    if Parameter.VAR_KEYWORD not in kinds and (unknown := [n for n in names if n not in keywords]):
        raise ArgumentError(
            f"static_argnames has {unknown[0]!r}, which {function_name(f)} does not take by name. "
            f"Choose from {keywords}."
        )
    either = [(i, p.name) for i, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD]
    return (
        positions or tuple(i for i, name in either if name in names),
        names or tuple(name for i, name in either if i in positions or i - len(parameters) in positions),
    )


def _label(f: Callable[..., Any], place: int | str) -> str:
    positional = [p.name for p in _parameters(f) if p.kind < Parameter.VAR_POSITIONAL]
    return repr(positional[place] if isinstance(place, int) and place < len(positional) else place)


def _check_hashable(f: Callable[..., Any], place: int | str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"The static argument {_label(f, place)} of {function_name(f)} is a {type(value).__name__}, "
            "which is not hashable. Pass a tuple or another immutable value; an array should not be static."
        ) from None
