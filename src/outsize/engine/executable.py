"""Planning and running a traced program on stored arrays."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from outsize.caching import Recent
from outsize.engine.costly import warn_if_costly
from outsize.engine.options import Allowance, CallOptions, allowance_for
from outsize.engine.outputs import Destination, OutputFiles
from outsize.engine.placement import MemorySpace, ResultRequest, Target, place_results, result_types
from outsize.errors import BudgetError, StorageError, UnsupportedError
from outsize.external.pages import Scattered, giving_up
from outsize.ir.graph import Graph, flatten, rebuild
from outsize.ir.pruning import dce
from outsize.ir.spaces import placed_like
from outsize.ir.tracing import Program
from outsize.machine import Machine
from outsize.planner.budgets import best_plan
from outsize.planner.locations import IN_MEMORY, ON_DISK, Location, Medium
from outsize.planner.patching import is_patchable, patch_in_place
from outsize.planner.plan import Plan
from outsize.planner.problem import Problem
from outsize.rewrites.registry import REWRITES
from outsize.runtime import arrays, devices, kernels
from outsize.runtime.arrays import Stored, as_stored
from outsize.runtime.executor import Executor
from outsize.runtime.monitors import HeapMonitor, Monitor, Progress
from outsize.runtime.state import Checkpointer
from outsize.storage import Layout, MemorySink, MemorySource, Sink, Source
from outsize.storage.remote import requests

Operand = Source | ArrayLike | jax.ShapeDtypeStruct  # the last stands for a file, and can only be planned for
Result = Source | jax.Array | np.ndarray
_MOST_PLANS = 32


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Leave whatever trace the caller is in. Kernels are compiled even if the caller has disabled `jit`."""
    with jax.core.eval_context(), jax.disable_jit(False):
        yield


class Executable:
    """A jaxpr, and its plan for each set of layouts, spaces and budget that it has met."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        for aval in (*jaxpr.in_avals, *(var.aval for var in jaxpr.jaxpr.constvars)):
            if not isinstance(aval, jax.core.ShapedArray):
                raise UnsupportedError(
                    f"Only arrays can be tiled, not {aval}. Pass its value as an array instead."
                )
        graph = flatten(jaxpr)
        # A file that the function closes over is one more operand, which the caller supplies after the
        # others.
        closed = {
            v: array for v, array in graph.constants.items() if isinstance(array, jax.core.Tracer | np.memmap)
        }
        constants = {value: array for value, array in graph.constants.items() if value not in closed}
        self.graph = Graph([*graph.inputs, *closed], graph.nodes, graph.outputs, constants)
        self.closed_over, self.results = list(closed.values()), result_types(graph)
        self._result_avals = jaxpr.out_avals
        self._plans: Recent[Plan] = Recent(_MOST_PLANS)

    def patching(self, donated: Collection[int], machine: Machine) -> "Patching | None":
        """Return a program that gives patches for each result that only updates a ``donated`` operand."""
        graph, operands = self.graph, dict[int, int]()
        for position, value in enumerate(graph.outputs):
            for i in set(donated).difference(operands.values()):
                if position not in operands and is_patchable(graph.inputs[i], value):
                    operands[position] = i
        graph, patched = patch_in_place(graph, {j: graph.inputs[i] for j, i in operands.items()}, machine)
        if not patched:
            return None
        operands = {j: operands[j] for j, _ in patched}
        kept = [j for j in range(len(graph.outputs)) if j not in operands]
        types = [
            *self._result_avals,
            *(ShapedArray(v.shape, v.dtype) for v in graph.outputs[len(self.results) :]),
        ]
        other = copy.copy(self)
        other.graph = rebuild(replace(graph, outputs=[graph.outputs[j] for j in kept]))
        other.results, other._plans = result_types(other.graph), Recent(_MOST_PLANS)
        other._result_avals = [types[j] for j in kept]
        return Patching(other, operands, patched)

    def explain(self, operands: Sequence[Operand], request: ResultRequest, options: CallOptions) -> Plan:
        inputs = [
            x if isinstance(x, jax.ShapeDtypeStruct) else as_stored(x, v.dtype)
            for x, v in zip(_within(operands, options.budget), self.graph.inputs, strict=True)
        ]
        with devices.following(operands):
            allowance = self._allowance(request, options, options.checkpointer())
            plan, _ = self._plan(inputs, request, {}, allowance, options)
        return options.backend().described(_with_unpacking(plan, inputs))

    def run(
        self,
        operands: Sequence[Operand],
        request: ResultRequest,
        options: CallOptions,
        watch: Callable[[Plan], Monitor] | None = None,
    ) -> list[Result]:
        """Return the results: a source for each that is in a file, and an array for each other."""
        operands = _within(operands, options.budget)
        can_start_again = options.resume is None and not any(node.has_effects for node in self.graph.nodes)
        with devices.following(operands) as commit:
            with contextlib.suppress(Scattered), giving_up() if can_start_again else contextlib.nullcontext():
                return commit(self._run(operands, request, options, watch, expects_locality=True))
            return commit(self._run(operands, request, options, watch, expects_locality=False))

    def _run(
        self,
        operands: Sequence[Operand],
        request: ResultRequest,
        options: CallOptions,
        watch: Callable[[Plan], Monitor] | None,
        expects_locality: bool,
    ) -> list[Result]:
        outputs, backend = self.graph.outputs, options.backend()
        with options.checkpointer() as checkpointer, _compiling(), OutputFiles() as files:
            inputs = [as_stored(x, value.dtype) for x, value in zip(operands, self.graph.inputs, strict=True)]  # type: ignore[arg-type]
            checkpointer.claim(self.graph, inputs, bool(options.workers))
            allowance = self._allowance(request, options, checkpointer)
            allowance = allowance._replace(
                machine=replace(allowance.machine, expects_locality=expects_locality)
            )
            destinations = list(dict.fromkeys(x for x in request.asked if isinstance(x, Destination)))
            for file in destinations:
                if checkpointer.has_published(file.path, file.positions):
                    file.options["overwrite"] = True
            own = {i: x for i, x in enumerate(request.asked) if isinstance(x, Sink)}
            sinks = {**files.open(destinations, outputs), **own}
            on_host = {i: MemorySink(outputs[i].shape, outputs[i].dtype) for i in allowance.streamed}
            plan, targets = self._plan(inputs, request, sinks, allowance, options)
            warn_if_costly(plan)
            if not options.workers:  # each of those makes its own copy
                for source in _sources_read(plan, inputs):
                    source.unpack(options.scratch)
            monitors = [
                Progress(plan, options.progress),
                HeapMonitor(plan.budget),
                *([watch(plan)] if watch else []),
            ]
            executor = Executor(plan, options.scratch, backend, checkpointer, monitors)
            with requests.holding(plan.request_bytes):
                stored = executor(inputs, sinks | on_host)
            given: dict[int, Result] = {**files.publish(), **{i: sink.array for i, sink in on_host.items()}}
            given |= dict.fromkeys(own, np.empty(0))
            return [
                given[i] if x is None else _presented(x, self._result_avals[i], targets[i])
                for i, x in enumerate(stored)
            ]

    def _allowance(
        self, request: ResultRequest, options: CallOptions, checkpointer: Checkpointer
    ) -> Allowance:
        allowance = allowance_for(options, request.asked, self.graph.outputs)
        is_named = bool(options.device_budget) or not options.budget_is_default
        return allowance._replace(machine=checkpointer.saved_machine(allowance.machine, is_named))

    def _plan(
        self,
        inputs: Sequence[Stored | jax.ShapeDtypeStruct],
        request: ResultRequest,
        sinks: Mapping[int, Sink],
        allowance: Allowance,
        options: CallOptions,
    ) -> tuple[Plan, list[Target]]:
        locations = tuple(map(_input_location, inputs))
        described = [
            v for x, v in zip(inputs, self.graph.inputs) if isinstance(x, jax.ShapeDtypeStruct) and v.ndim
        ]

        def placed(budget: int) -> tuple[Problem, list[Target]]:
            machine = replace(allowance.machine, budget=budget)
            shapes = {
                *request.disk_shapes,
                *(value.shape for value in described if value.nbytes > machine.buffer),
            }
            results = [
                r._replace(nbytes=0) if i in allowance.streamed else r for i, r in enumerate(self.results)
            ]
            targets = place_results(results, request._replace(disk_shapes=shapes), machine.results)
            outputs = [
                _result_location(target, sinks.get(i), i in allowance.streamed)
                for i, target in enumerate(targets)
            ]
            return Problem(locations, tuple(outputs), machine, kernels.measure), targets

        problem, targets = placed(allowance.machine.budget)

        def make(may_copy: bool) -> Plan:
            try:
                with _compiling():
                    return best_plan(
                        self.graph,
                        lambda budget: replace(placed(budget)[0], may_copy_remote=may_copy),
                        allowance.machine.budget,
                    )
            except (BudgetError, UnsupportedError) as error:
                raise type(error)(f"{error} {allowance.caveat}".strip()) from None

        def cached(*, may_copy: bool) -> Plan:
            key = problem, devices.current(), sum(map(len, REWRITES.values())), may_copy
            return self._plans.get(key, lambda: make(may_copy))

        # A run that is resumed must find its plan again, however much space is free by then.
        if options.resume is None and any(location.is_remote for location in locations):
            with contextlib.suppress(StorageError):
                options.scratch.require((plan := cached(may_copy=True)).disk_bytes)
                return plan, targets
        return cached(may_copy=False), targets


class Patching(NamedTuple):
    """A program without some of its results. The parts and the corners of their patches follow the others."""

    executable: Executable
    operands: dict[int, int]  # the operand that each of those results updates
    patches: list[tuple[int, str]]  # the result and the primitive of each


_by_program: weakref.WeakKeyDictionary[Program, Executable] = weakref.WeakKeyDictionary()


def executable_of(program: Program) -> Executable:
    """Return the executable of a program, which lasts as long as the program does."""
    if program not in _by_program:
        _by_program[program] = Executable(dce(program, [True] * program.out_tree.num_leaves).jaxpr)
    return _by_program[program]


def _within(operands: Sequence[Operand], budget: int) -> list[Operand]:
    return [x.within(budget) if isinstance(x, Source) else x for x in operands]


def _sources_read(plan: Plan, inputs: Sequence[Stored | jax.ShapeDtypeStruct]) -> list[Source]:
    return [x for x, value in zip(inputs, plan.graph.inputs) if isinstance(x, Source) and value in plan.used]


def _with_unpacking(plan: Plan, inputs: Sequence[Stored | jax.ShapeDtypeStruct]) -> Plan:
    nbytes = sum(source.packed_bytes for source in set(_sources_read(plan, inputs)))
    return replace(plan, unpacked_bytes=nbytes) if nbytes else plan


def _laid_out(layout: Layout, medium: Medium) -> Location:
    order = None if layout.order == tuple(sorted(layout.order)) else layout.order
    return Location(medium, order, layout.chunks, layout.workspace, is_remote=layout.is_remote)


def _input_location(operand: Stored | jax.ShapeDtypeStruct) -> Location:
    if not isinstance(operand, Source):
        return ON_DISK if isinstance(operand, jax.ShapeDtypeStruct) else IN_MEMORY
    is_in_memory = isinstance(operand, MemorySource) and operand.path is None
    return _laid_out(operand.layout, Medium.MEMORY if is_in_memory else Medium.DISK)


def _result_location(target: Target, sink: Sink | None, is_streamed: bool) -> Location:
    if isinstance(target, Destination):
        return _laid_out(sink.layout, Medium.GIVEN) if sink else ON_DISK._replace(medium=Medium.GIVEN)
    if is_streamed or isinstance(target, MemorySink):
        return Location(Medium.GIVEN, is_on_host=True)
    if isinstance(target, Sink):
        return _laid_out(target.layout, Medium.GIVEN)
    return ON_DISK if target is MemorySpace.DISK else IN_MEMORY


def _presented(stored: Stored, aval: ShapedArray, target: Target) -> Result:
    if target is MemorySpace.DISK:
        return stored
    array = (
        arrays.to_device(stored.array, aval.dtype)
        if isinstance(stored, MemorySource)
        else arrays.load(stored, aval.dtype)
    )
    if target is MemorySpace.HOST and isinstance(aval.dtype, np.dtype):
        return np.asarray(array)
    return placed_like(array, aval)
