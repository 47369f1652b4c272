"""`jax.jit` within a memory budget."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from outsize.disk import results, settings
from outsize.disk.array import DiskArray
from outsize.disk.execution import Executable, Options
from outsize.disk.settings import Size, parse_size
from outsize.planning.plan import Plan
from outsize.program.arguments import split_static
from outsize.program.pruning import dce
from outsize.program.tracing import Program, trace

_executables: weakref.WeakKeyDictionary[Program, Executable] = weakref.WeakKeyDictionary()


def executable(program: Program) -> Executable:
    if program not in _executables:
        _executables[program] = Executable(dce(program, [True] * program.out_tree.num_leaves).jaxpr)
    return _executables[program]


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and not isinstance(leaf, DiskArray)


class Jitted:
    """A function that runs within a budget. See `jit`."""

    def __init__(
        self, f: Callable[..., Any], budget: Size | None, out_spaces: Any, progress: bool | None, **plain: Any
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._out_spaces, self._progress = f, out_spaces, progress
        self._budget = None if budget is None else parse_size(budget)
        self._static = plain["static_argnums"], plain["static_argnames"]
        self._plain = jax.jit(f, **plain)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _options(self) -> Options:
        current = settings.current()
        return Options(self._budget or current.budget, current.scratch, self._progress)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Program, list[Any]]:
        f, args, kwargs = split_static(self._f, args, kwargs, *self._static)
        return trace(f, *args, **kwargs), jax.tree.leaves((args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program, leaves = self._trace(args, kwargs)
        if any(map(_is_traced, (*leaves, *program.jaxpr.consts))):
            return self._plain(*args, **kwargs)
        spaces = results.spread(self._out_spaces, program.out_tree)
        return program.out_tree.unflatten(executable(program)(leaves, spaces, self._options()))

    def explain(self, /, *args: Any, **kwargs: Any) -> Plan:
        program, leaves = self._trace(args, kwargs)
        spaces = results.spread(self._out_spaces, program.out_tree)
        return executable(program).explain(leaves, spaces, self._options())


def jit(
    f: Callable[..., Any] | None = None,
    *,
    budget: Size | None = None,
    out_spaces: Any = None,
    progress: bool | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Any:
    options = {name: value for name, value in locals().items() if name != "f"}
    return functools.partial(jit, **options) if f is None else Jitted(f, **options)
