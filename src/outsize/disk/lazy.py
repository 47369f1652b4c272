"""Work that is put off, so that a chain of operations becomes one program."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive, jaxpr_as_fun

from outsize.disk import settings
from outsize.disk.array import DiskArray
from outsize.disk.contents import Contents
from outsize.disk.execution import Executable
from outsize.disk.means import Options
from outsize.disk.results import Spaces
from outsize.disk.traits import Traits, bind, is_for_disk
from outsize.planning import regions
from outsize.program.pruning import dce
from outsize.program.staging import trace_flat
from outsize.program.tracing import Program

_MOST_EQUATIONS = 128  # behind one lazy array
_MOST_GENERATIONS = 3
_MOST_PROGRAMS = 128


@dataclass(frozen=True)
class Call:
    """An operation without its operands. Two are equal if they compute the same."""

    traits: Traits
    primitive: Primitive = field(compare=False)
    params: dict[str, Any] = field(compare=False)
    traceback: Any = field(compare=False)


class Step:
    """A call on operands, which are `Contents` or arrays in memory that nobody else can change."""

    def __init__(self, call: Call, operands: Sequence[Any], is_residual: bool = False) -> None:
        self.call, self.operands = call, operands
        self.is_residual = is_residual  # part of a forward pass, whose results autodiff holds on to
        self.settings, self.x64 = settings.current(), bool(jax.enable_x64.value)
        self.has_run = False
        # How often a program has looked at a lazy array and then built on it, as each turn of a loop does.
        self.generation: int = max((s.generation + s.has_run for s in _makers(operands)), default=0)
        self._results: list[weakref.ref[Contents]] = []

    def promise(self) -> list[Contents]:
        """The results, none of them computed yet."""
        results = [Contents(aval, step=self) for aval in self.call.traits.out_avals]
        self._results = [weakref.ref(result) for result in results]
        return results

    def pending(self) -> dict[Contents, int]:
        """The results that are alive and not stored, and their positions."""
        return {c: i for i, ref in enumerate(self._results) if (c := ref()) and c.step}

    def held(self) -> list[Contents]:
        return [] if self.is_residual else [contents for contents in self.pending() if contents.is_held]

    def store(self, result: Contents) -> None:
        """Compute a result, and with it the others that are in use."""
        compute(dict.fromkeys([result, *self.held()], "disk"), [self])


def _makers(operands: Iterable[Any]) -> list[Step]:
    return [step for x in operands if isinstance(x, Contents) and (step := x.step)]


def _history(last: Iterable[Step]) -> list[Step]:
    """``last`` and the steps that they wait for, in an order in which they can run."""
    ordered: dict[Step, None] = {}
    waiting = list(last)[::-1]
    while waiting:
        missing = [step for step in _makers(waiting[-1].operands) if step not in ordered]
        if missing:
            waiting += missing[::-1]
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def shorten(operands: Sequence[Any], budget: int) -> None:
    """Store lazy operands if the work or the memory behind them has grown too large."""
    makers = _makers(operands)
    steps = _history(makers)
    length = sum(max(step.call.traits.length, 1) for step in steps)
    copies = sum(x.nbytes for step in steps for x in step.operands if not isinstance(x, Contents))
    if length > _MOST_EQUATIONS or copies > budget // 8:
        lazy = [x for x in operands if isinstance(x, Contents) and x.step]
        compute(dict.fromkeys([*lazy, *(c for step in steps for c in step.held())], "disk"), makers)


def _worth_storing(steps: Sequence[Step]) -> list[Contents]:
    """Arrays in use that would otherwise be recomputed again and again."""
    dear: set[Step] = set()
    for step in steps:
        if step.call.traits.is_dear or not dear.isdisjoint(_makers(step.operands)):
            dear.add(step)
    return [
        contents
        for step in steps
        if step.generation >= _MOST_GENERATIONS or (step.has_run and step in dear)
        for contents in step.held()
    ]


class _Recipe:
    """Steps as a program. Values are numbered as they appear, so equal work gives an equal ``key``."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.arguments: list[Any] = []
        self._inputs: list[tuple[int, Any]] = []
        self._lines: list[tuple[Call, tuple[int, ...], int]] = []
        self._numbers: dict[tuple[int, Any], int] = {}
        self._count = 0
        for step in steps:
            traits = step.call.traits
            self._lines.append(
                (step.call, tuple(map(self.number, step.operands, traits.in_avals)), self._count)
            )
            for contents, i in step.pending().items():
                self._numbers[id(contents), contents.aval.dtype] = self._count + i
            self._count += len(traits.out_avals)

    def number(self, operand: Any, aval: Any) -> int:
        """The number of a value. One that no step computes becomes an argument."""
        key = id(operand), aval.dtype
        if key not in self._numbers:
            self._numbers[key] = self._count
            self._inputs.append((self._count, aval))
            self.arguments.append(operand.stored() if isinstance(operand, Contents) else operand)
            self._count += 1
        return self._numbers[key]

    def key(self, outputs: Iterable[int]) -> Hashable:
        """All that decides the program that computes the values ``outputs``."""
        return tuple(self._inputs), tuple(self._lines), tuple(outputs), jax.enable_x64.value


def _executable(key: Any, finish: Callable[..., Any] = lambda *results: results) -> Executable:
    inputs, lines, outputs, _ = key

    def replay(*arguments: Any) -> list[Any]:
        values = {number: argument for (number, _), argument in zip(inputs, arguments)}
        for call, operands, first in lines:
            with source_info_util.user_context(call.traceback):
                values.update(enumerate(bind(call.primitive, call.params, *map(values.get, operands)), first))
        return list(finish(*map(values.get, outputs)))

    jaxpr = trace_flat(replay, [aval for _, aval in inputs])
    return Executable(dce(Program(jaxpr, None, None), [True] * len(jaxpr.out_avals)).jaxpr)


_cached = functools.lru_cache(maxsize=_MOST_PROGRAMS)(_executable)
_absorbed: weakref.WeakKeyDictionary[Executable, dict[Hashable, Executable]] = weakref.WeakKeyDictionary()


def compute(spaces: Mapping[Contents, str], last: Sequence[Step]) -> dict[Contents, Any]:
    """Run ``last`` as one program, for some of their results. Those sent to "disk" are stored from now on."""
    steps = _history(last)
    wanted = {**dict.fromkeys(_worth_storing(steps), "disk"), **spaces}
    # Work that was asked for inside a block keeps to that block's settings after it.
    chosen = settings.current() if settings.current().chosen_budget else steps[-1].settings
    with jax.core.eval_context(), jax.enable_x64(any(step.x64 for step in steps)):
        recipe = _Recipe(steps)
        executable = _cached(recipe.key([recipe.number(contents, contents.aval) for contents in wanted]))
        options = Options(chosen.budget, chosen.scratch, budget_is_default=chosen.chosen_budget is None)
        results = executable(recipe.arguments, list(wanted.values()), options)
    for step in steps:
        step.has_run = True
    for contents, result in zip(wanted, results):
        if isinstance(result, DiskArray):
            contents.settle(result._stored())
    return dict(zip(wanted, results))


def absorb(
    executable: Executable, jaxpr: Any, arguments: Sequence[Any], spaces: Spaces
) -> tuple[Executable, Sequence[Any], Spaces]:
    """The same call of ``jaxpr``, with the work behind its lazy arguments as part of the program."""
    shapes = {value.shape for value in executable.graph.outputs if is_for_disk(value)}
    shapes |= {x.shape for x in arguments if isinstance(x, DiskArray) and x.ndim}
    if any(isinstance(x, DiskArray) for x in arguments):
        spaces = [
            space or ("disk" if value.shape in shapes and not regions.named_place(value) else None)
            for value, space in zip(executable.graph.outputs, spaces)
        ]
    operands = [x._operand() if isinstance(x, DiskArray) else x for x in arguments]
    steps = _history(_makers(operands))
    if not steps or any(step.x64 != jax.enable_x64.value for step in steps):
        return executable, arguments, spaces
    with jax.core.eval_context():
        recipe = _Recipe(steps)
        key = recipe.key([recipe.number(x, aval) for x, aval in zip(operands, jaxpr.in_avals)])
        known = _absorbed.setdefault(executable, {})
        if key not in known:
            if len(known) >= _MOST_PROGRAMS:
                known.clear()
            known[key] = _executable(key, jaxpr_as_fun(jaxpr))
    return known[key], recipe.arguments, spaces
