"""Planning and running a traced program on arrays of any kind."""

import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from outsize.disk import results
from outsize.disk.array import DiskArray
from outsize.disk.results import Files, Spaces
from outsize.errors import UnsupportedError
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Resources, Space
from outsize.planning.plan import Plan
from outsize.planning.planner import plan
from outsize.program.graph import Graph, Value, flatten
from outsize.running import arrays, kernels, memory
from outsize.running.runner import Runner, as_stored
from outsize.storage import MemorySource, Scratch, Sink, Source

_MOST_PLANS = 32
_cores = functools.cache(memory.cores)


@dataclass(frozen=True)
class Options:
    """How one call runs."""

    budget: int
    scratch: Scratch
    progress: bool | None = None
    resume: str | os.PathLike[str] | None = None  # the folder that keeps the state of the run
    cluster: Any = None  # a `dask.distributed.Client`
    budget_is_default: bool = False  # the user named no budget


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
        return self._plan(*self._operands(arguments, options), spaces, {}, options)

    def __call__(self, arguments: Sequence[Any], spaces: Spaces, options: Options) -> list[Any]:
        """The results: ``jax.Array``s, NumPy arrays and ``DiskArray``s, by their spaces."""
        with jax.core.eval_context(), Files() as files:
            operands, disk_shapes = self._operands(arguments, options)
            sinks = files.open(spaces, self.graph.outputs)
            chosen = self._plan(operands, disk_shapes, spaces, sinks, options)
            given = Runner(chosen, options.scratch, options.progress)(operands, sinks)
            published = files.publish()
            return [
                _presented(published.get(i, stored), value, chosen.places[value], space)
                for i, (stored, value, space) in enumerate(zip(given, chosen.graph.outputs, spaces))
            ]

    def _operands(
        self, arguments: Sequence[Any], options: Options
    ) -> tuple[list[Any], frozenset[tuple[int, ...]]]:
        operands, disk_shapes = [], set()
        for argument, value in zip([*arguments, *self.closed_over], self.graph.inputs, strict=True):
            is_abstract = isinstance(argument, jax.ShapeDtypeStruct)
            if isinstance(argument, DiskArray) or (is_abstract and value.nbytes > options.budget // 16):
                disk_shapes.add(value.shape)
            if isinstance(argument, DiskArray):
                operands.append(argument._stored())
            else:
                operands.append(argument if is_abstract else as_stored(argument, value.dtype))
        return operands, frozenset(disk_shapes)

    def _plan(
        self,
        operands: list[Any],
        disk_shapes: frozenset[tuple[int, ...]],
        spaces: Spaces,
        sinks: dict[int, Sink],
        options: Options,
    ) -> Plan:
        inputs = tuple(map(_place, operands))
        outputs = tuple(results.places(self.graph.outputs, spaces, sinks, disk_shapes, options.budget))
        key = inputs, outputs, options.budget
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            with jax.core.eval_context():
                resources = Resources(options.budget, _cores(), kernels.measure)
                self._plans[key] = plan(self.graph, inputs, outputs, resources)
        return self._plans[key]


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
    array = arrays.to_device(stored.array, value.dtype) if isinstance(stored, MemorySource) else stored
    is_for_host = (space or (value.node and value.node.params.get("space"))) == "host"
    return np.asarray(array) if is_for_host and isinstance(value.dtype, np.dtype) else array
