"""Planning and running a traced program on arrays of any kind."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from outsize.disk import results
from outsize.disk.array import DiskArray
from outsize.disk.results import Destination, Files, Spaces
from outsize.errors import BudgetError, UnsupportedError, format_bytes
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Resources, Space
from outsize.planning.plan import Plan
from outsize.planning.planner import plan
from outsize.program.graph import Graph, Value, flatten
from outsize.running import arrays, devices, kernels, memory
from outsize.running.cluster.runner import ClusterRunner
from outsize.running.cluster.splitting import explained
from outsize.running.cluster.workers import Workers
from outsize.running.resuming import matching
from outsize.running.resuming.journal import Journal, Record, read_record
from outsize.running.resuming.runner import ResumingRunner
from outsize.running.runner import Runner, as_stored
from outsize.storage import MemorySource, Scratch, Sink, Source

_MOST_PLANS = 32
_cores, _cache_bytes = functools.cache(memory.cores), functools.cache(memory.cache_bytes)
_ACCELERATOR_THREADS = range(3, 9)  # enough to read, copy and compute at once


@dataclass(frozen=True)
class Options:
    """How one call runs."""

    budget: int
    scratch: Scratch
    progress: bool | None = None
    resume: str | os.PathLike[str] | None = None  # the folder that keeps the state of the run
    cluster: Any = None  # a `dask.distributed.Client`
    budget_is_default: bool = False  # the user named no budget
    device_budget: int | None = None  # if the user named one


class Executable:
    """A jaxpr, and its plan for each set of layouts, spaces and budget that it has met."""

    def __init__(self, jaxpr: Any) -> None:
        for aval in (*jaxpr.in_avals, *(var.aval for var in jaxpr.jaxpr.constvars)):
            if not isinstance(aval, jax.core.ShapedArray):
                raise UnsupportedError(
                    f"Only arrays can be tiled, not {aval}. Pass its value as an array instead."
                )
        graph = flatten(jaxpr)
        # A DiskArray that the function closes over is one more argument.
        closed = {
            value: array
            for value, array in graph.constants.items()
            if isinstance(array, DiskArray | np.memmap)
        }
        constants = {value: array for value, array in graph.constants.items() if value not in closed}
        self.graph = Graph([*graph.inputs, *closed], graph.nodes, graph.outputs, constants)
        self.closed_over = list(closed.values())
        self._plans: dict[Hashable, Plan] = {}

    def explain(self, arguments: Sequence[Any], spaces: Spaces, options: Options) -> Plan:
        """The plan for arguments, which may be ``ShapeDtypeStruct``s that stand for files."""
        workers = None if options.cluster is None else Workers(options.cluster)
        saved = None if options.resume is None else read_record(options.resume)
        options, spaces = self._on_both_sides(options, spaces)
        resources = _resources(options, workers, saved)
        chosen = self._plan(arguments, self._operands(arguments), spaces, {}, resources, workers, options)
        return explained(chosen, len(workers.known), workers.threads) if workers else chosen

    def __call__(self, arguments: Sequence[Any], spaces: Spaces, options: Options) -> list[Any]:
        """The results: ``jax.Array``s, NumPy arrays and ``DiskArray``s, by their spaces."""
        workers = None if options.cluster is None else Workers(options.cluster)
        resuming = contextlib.nullcontext() if options.resume is None else Journal(options.resume)
        with resuming as journal, jax.core.eval_context(), Files() as files:
            operands = self._operands(arguments)
            header = matching.identify(journal, self.graph, operands, bool(workers)) if journal else {}
            options, spaces = self._on_both_sides(options, spaces)
            resources = _resources(options, workers, journal.saved if journal else None)
            extras: dict[str, Any] = {"workers": workers} if workers else {}
            if journal:
                header |= {"budget": resources.budget, "cores": resources.cores, "cache": resources.cache}
                extras |= {"journal": journal, "header": header}
                _reclaim_published(journal, spaces)
            sinks = files.open(spaces, self.graph.outputs)
            chosen = self._plan(arguments, operands, spaces, sinks, resources, workers, options)
            runner = _RUNNERS[bool(workers), bool(journal)]
            given = runner(chosen, options.scratch, options.progress, **extras)(operands, sinks)
            published = files.publish()
            return [
                sinks[i].array  # type: ignore[attr-defined]
                if space == results.HOST_ALONE
                else _presented(published.get(i, stored), value, chosen.places[value], space)
                for i, (stored, value, space) in enumerate(zip(given, chosen.graph.outputs, spaces))
            ]

    def _on_both_sides(self, options: Options, spaces: Spaces) -> tuple[Options, Spaces]:
        """With a device that has its own memory, a budget that holds on both sides.

        Whatever a plan counts may be on the host and on the device at once. Only large results for the
        host are never on the device whole, so they come out of the host's budget beforehand.
        """
        default = None if options.cluster else devices.default_budget(devices.current())
        device_budget = options.device_budget or default
        if device_budget is None:
            return options, spaces
        values = self.graph.outputs
        spaces = [
            results.HOST_ALONE
            if space == "host" and value.nbytes > device_budget // 16 and isinstance(value.dtype, np.dtype)
            else space
            for space, value in zip(spaces, values)
        ]
        kept = sum(value.nbytes for space, value in zip(spaces, values) if space == results.HOST_ALONE)
        if kept >= options.budget:
            raise BudgetError(
                f"The results that out_spaces keeps on the host take {format_bytes(kept)}, and the budget is "
                f'{format_bytes(options.budget)}. Send them to "disk", or raise the budget.'
            )
        budget = min(options.budget - kept, device_budget)
        is_default = options.budget_is_default and options.device_budget is None
        return dataclasses.replace(options, budget=budget, budget_is_default=is_default), spaces

    def _operands(self, arguments: Sequence[Any]) -> list[Any]:
        def operand(argument: Any, value: Value) -> Any:
            if isinstance(argument, DiskArray):
                return argument._stored()
            return (
                argument if isinstance(argument, jax.ShapeDtypeStruct) else as_stored(argument, value.dtype)
            )

        return [
            operand(*pair) for pair in zip([*arguments, *self.closed_over], self.graph.inputs, strict=True)
        ]

    def _plan(
        self,
        arguments: Sequence[Any],
        operands: list[Any],
        spaces: Spaces,
        sinks: dict[int, Sink],
        resources: Resources,
        workers: Workers | None,
        options: Options,
    ) -> Plan:
        disk_shapes = frozenset(
            value.shape
            for argument, value in zip([*arguments, *self.closed_over], self.graph.inputs)
            if isinstance(argument, DiskArray)
            or (isinstance(argument, jax.ShapeDtypeStruct) and value.nbytes > resources.budget // 16)
        )
        inputs = tuple(map(_place, operands))
        outputs = tuple(results.places(self.graph.outputs, spaces, sinks, disk_shapes, resources.budget))
        key = inputs, outputs, resources
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            try:
                with jax.core.eval_context():
                    self._plans[key] = plan(self.graph, inputs, outputs, resources)
            except (BudgetError, UnsupportedError) as error:
                if options.device_budget or devices.is_accelerator(devices.current()):
                    raise type(error)(f"{error} That holds for both budget and device_budget.") from None
                if not workers or workers.most_threads == 1:
                    raise
                raise type(error)(
                    f"{error} These sizes are for each of a worker's {workers.most_threads} threads, "
                    "which share its budget equally."
                ) from None
        return self._plans[key]


class _ResumingClusterRunner(ClusterRunner, ResumingRunner):
    """It saves between steps, since the workers hold the state of a pass."""


# By whether there is a cluster, and whether there is a folder to resume from.
_RUNNERS: dict[tuple[bool, bool], type[Runner]] = {
    (False, False): Runner,
    (False, True): ResumingRunner,
    (True, False): ClusterRunner,
    (True, True): _ResumingClusterRunner,
}


def _resources(options: Options, workers: Workers | None, saved: Record | None) -> Resources:
    """What to plan for. On a cluster that is one thread, so that no tile depends on how many there are."""
    named = None if options.budget_is_default else options.budget
    budget, cores = (workers.share(named), 1) if workers else (options.budget, _cores())
    cache = _cache_bytes()
    if not workers and devices.is_accelerator(devices.current()):
        cores, cache = min(max(cores, _ACCELERATOR_THREADS[0]), _ACCELERATOR_THREADS[-1]), 0
    if saved:
        budget, cores, cache = matching.stored_resources(saved, named and budget)
    return Resources(budget, cores, cache, kernels.measure)


def _reclaim_published(journal: Journal, spaces: Spaces) -> None:
    for file in {space for space in spaces if isinstance(space, Destination)}:
        if matching.was_published(journal, file.path, file.positions):
            file.options["overwrite"] = True


def _place(operand: Any) -> Place:
    if isinstance(operand, jax.ShapeDtypeStruct):
        return ON_DISK
    if not isinstance(operand, Source):
        return IN_MEMORY
    is_in_memory = isinstance(operand, MemorySource) and operand.path is None
    return arrays.place_of(operand.layout, Space.MEMORY if is_in_memory else Space.DISK)


def _presented(stored: Any, value: Value, place: Place, space: Any) -> Any:
    if place.space is not Space.MEMORY:
        return DiskArray(stored, value.dtype)
    is_in_memory = isinstance(stored, MemorySource)
    array = arrays.to_device(stored.array, value.dtype) if is_in_memory else arrays.load(stored, value.dtype)
    is_for_host = (space or (value.node and value.node.params.get("space"))) == "host"
    return np.asarray(array) if is_for_host and isinstance(value.dtype, np.dtype) else array
