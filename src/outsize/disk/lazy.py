"""Work that is put off, so that a chain of operations becomes one program."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

from outsize.caching import Recent
from outsize.disk.array import DiskArray
from outsize.disk.calls import BoundCall
from outsize.disk.traits import Call, bind
from outsize.disk.values import LazyValue
from outsize.engine import settings
from outsize.engine.executable import Executable, Operand, executable_of
from outsize.engine.options import CallOptions
from outsize.engine.placement import MemorySpace, ResultRequest, Target, shapes_for_disk
from outsize.ir.primitives import rounded_p
from outsize.ir.pruning import dce
from outsize.ir.spaces import unpinned
from outsize.ir.staging import trace_flat
from outsize.ir.tracing import Program
from outsize.machine import Machine

_MOST_EQUATIONS = 128  # behind one lazy array
_MOST_GENERATIONS = 3
_MOST_PROGRAMS = 128
_SLICES = frozenset({"slice", "dynamic_slice"})
_PRODUCTS, _SUMS = frozenset({"mul", "div", "square", "integer_pow"}), frozenset({"add", "sub", "add_any"})


class LazyOp:
    """A call on operands, which are `LazyValue` or arrays in memory that nobody else can change."""

    def __init__(self, call: Call, operands: Sequence[Any], is_residual: bool = False) -> None:
        self.call, self.operands = call, operands
        self.is_residual = is_residual  # part of a forward pass, whose results autodiff holds on to
        self.settings, self.x64 = settings.current(), bool(jax.enable_x64.value)
        self.has_run = False
        self.spent = (
            0.0  # the bytes that were read to look at parts of its results, or infinity after a full run
        )
        # How often a program has looked at a lazy array and then built on it, as each turn of a loop does.
        self.generation: int = max((s.generation + s.has_run for s in _makers(operands)), default=0)
        self._results: list[weakref.ref[LazyValue]] = []

    def promise(self) -> list[LazyValue]:
        """The results, none of them computed yet."""
        results = [LazyValue(unpinned(aval), step=self) for aval in self.call.traits.out_avals]
        self._results = [weakref.ref(result) for result in results]
        return results

    def pending(self) -> dict[LazyValue, int]:
        """The results that are alive and not stored, and their positions."""
        return {c: i for i, ref in enumerate(self._results) if (c := ref()) and c.step}

    def held(self) -> list[LazyValue]:
        return [] if self.is_residual else [contents for contents in self.pending() if contents.is_held]

    def store(self, result: LazyValue) -> None:
        """Compute a result, and with it the others that are in use."""
        compute(dict.fromkeys([result, *self.held()], MemorySpace.DISK), [self])


def _makers(operands: Iterable[Any]) -> list[LazyOp]:
    return [step for x in operands if isinstance(x, LazyValue) and isinstance(step := x.step, LazyOp)]


def _history(last: Iterable[LazyOp]) -> list[LazyOp]:
    """``last`` and the steps that they wait for, in an order in which they can run."""
    ordered: dict[LazyOp, None] = {}
    waiting = list(last)[::-1]
    while waiting:
        missing = [step for step in _makers(waiting[-1].operands) if step not in ordered]
        if missing:
            waiting += missing[::-1]
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def shorten(operands: Sequence[Any], machine: Machine) -> None:
    """Store lazy operands if the work or the memory behind them has grown too large."""
    makers = _makers(operands)
    steps = _history(makers)
    length = sum(max(step.call.traits.length, 1) for step in steps)
    copies = sum(x.nbytes for step in steps for x in step.operands if not isinstance(x, LazyValue))
    if length > _MOST_EQUATIONS or copies > machine.large:
        lazy = [x for x in operands if isinstance(x, LazyValue) and x.step]
        compute(dict.fromkeys([*lazy, *(c for step in steps for c in step.held())], MemorySpace.DISK), makers)


def _worth_storing(steps: Sequence[LazyOp]) -> list[LazyValue]:
    """Arrays in use that would otherwise be recomputed again and again."""
    expensive: set[LazyOp] = set()
    for step in steps:
        if step.call.traits.is_expensive or not expensive.isdisjoint(_makers(step.operands)):
            expensive.add(step)
    return [
        contents
        for step in steps
        for contents in step.held()
        if step.generation >= _MOST_GENERATIONS
        or (step in expensive and 2 * step.spent > contents.aval.size * contents.aval.dtype.itemsize)
    ]


class _Recipe:
    """Steps as a program. Values are numbered as they appear, so equal work gives an equal ``key``."""

    def __init__(self, steps: Sequence[LazyOp]) -> None:
        self.arguments: list[Any] = []
        self._inputs: list[tuple[int, ShapedArray]] = []
        self._lines: list[tuple[Call, tuple[int, ...], int]] = []
        self._numbers: dict[tuple[int, np.dtype], int] = {}
        self._count = 0
        for step in steps:
            traits = step.call.traits
            self._lines.append(
                (step.call, tuple(map(self.number, step.operands, traits.in_avals)), self._count)
            )
            for contents, i in step.pending().items():
                self._numbers[id(contents), contents.aval.dtype] = self._count + i
            self._count += len(traits.out_avals)

    def number(self, operand: Any, aval: ShapedArray) -> int:
        """The number of a value. One that no step computes becomes an argument."""
        key = id(operand), aval.dtype
        if key not in self._numbers:
            self._numbers[key] = self._count
            self._inputs.append((self._count, aval))
            self.arguments.append(operand.stored() if isinstance(operand, LazyValue) else operand)
            self._count += 1
        return self._numbers[key]

    def key(self, outputs: Iterable[int]) -> Hashable:
        """All that decides the program that computes the values ``outputs``."""
        return tuple(self._inputs), tuple(self._lines), tuple(outputs), jax.enable_x64.value


def _as_rounded(x: jax.Array) -> jax.Array:
    """Keep XLA from fusing a product with a later operation's sum, which it would do in some programs only.

    A lazy array then has the same bits in every program that computes it, and they are those of eager JAX.
    """
    return rounded_p.bind(x) if x.dtype in (np.float32, np.float64) else x


def _executable(key: Any, finish: Callable[..., Any] = lambda *results: results) -> Executable:
    inputs, lines, outputs, _ = key

    def replay(*arguments: Any) -> list[Any]:
        values = {number: argument for (number, _), argument in zip(inputs, arguments)}
        products: set[int] = set()
        for call, operands, first in lines:
            with source_info_util.user_context(call.traceback):
                adds = not _SUMS.isdisjoint(call.traits.primitives)
                given = [_as_rounded(values[i]) if adds and i in products else values[i] for i in operands]
                values.update(enumerate(map(unpinned, bind(call.primitive, call.params, *given)), first))
            is_product = not _PRODUCTS.isdisjoint(call.traits.primitives)
            if is_product or (not adds and not products.isdisjoint(operands)):
                products.update(range(first, first + len(call.traits.out_avals)))
        return list(finish(*map(values.get, outputs)))

    jaxpr = trace_flat(replay, [aval for _, aval in inputs])
    return Executable(dce(Program(jaxpr, None, None), [True] * len(jaxpr.out_avals)).jaxpr)


_cached = functools.lru_cache(maxsize=_MOST_PROGRAMS)(_executable)
_absorbed: weakref.WeakKeyDictionary[Executable, Recent[Executable]] = weakref.WeakKeyDictionary()


def compute(spaces: Mapping[LazyValue, Target], last: Sequence[LazyOp]) -> dict[LazyValue, Any]:
    """Run ``last`` as one program, for some of their results. Those sent to "disk" are stored from now on."""
    steps = _history(last)
    wanted = {**dict.fromkeys(_worth_storing(steps), MemorySpace.DISK), **spaces}
    # Work that was asked for inside a block keeps to that block's settings after it.
    chosen = settings.current() if settings.current().chosen_budget else steps[-1].settings
    with jax.core.eval_context(), jax.enable_x64(any(step.x64 for step in steps)):
        recipe = _Recipe(steps)
        executable = _cached(recipe.key([recipe.number(contents, contents.aval) for contents in wanted]))
        call = BoundCall(executable, recipe.arguments, ResultRequest(list(wanted.values())))
        results = call.run(options := CallOptions.within(chosen=chosen))
        is_glance = len(steps) > 1 and not _SLICES.isdisjoint(steps[-1].call.traits.primitives)
        spent = call.explain(options).bytes_read if is_glance else math.inf
    for step in steps:
        step.has_run, step.spent = True, step.spent + spent
    for contents, result in zip(wanted, results):
        if isinstance(result, DiskArray):
            contents.settle(result._stored())
    return dict(zip(wanted, results))


def bind_call(program: Program, arguments: Sequence[Operand], asked: Sequence[Target | None]) -> BoundCall:
    """Return a call of a program, with the work behind its lazy arguments as part of it."""
    executable = executable_of(program)
    on_disk = [
        x.shape
        for x in (*arguments, *executable.closed_over)
        if isinstance(x, DiskArray) and x._attracts_results
    ]
    request = ResultRequest(asked, shapes_for_disk(executable.results, on_disk))
    operands = [x._operand() if isinstance(x, DiskArray) else x for x in arguments]
    steps = _history(_makers(operands))
    if not steps or any(step.x64 != jax.enable_x64.value for step in steps):
        return BoundCall(executable, arguments, request)
    with jax.core.eval_context():
        recipe = _Recipe(steps)
        key = recipe.key([recipe.number(x, aval) for x, aval in zip(operands, program.jaxpr.in_avals)])
        known = _absorbed.setdefault(executable, Recent(_MOST_PROGRAMS))
        return BoundCall(
            known.get(key, lambda: _executable(key, jaxpr_as_fun(program.jaxpr))), recipe.arguments, request
        )
