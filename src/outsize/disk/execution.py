"""Planning and running a traced program on arrays of any kind."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from outsize.disk import results
from outsize.disk.array import DiskArray
from outsize.disk.means import Means, Options, means_of
from outsize.disk.results import Files, Spaces
from outsize.disk.venues import Venue
from outsize.errors import BudgetError, UnsupportedError
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Space
from outsize.planning.plan import Plan
from outsize.planning.planner import plan
from outsize.program.graph import Graph, Value, flatten
from outsize.running import arrays, devices
from outsize.running.runner import as_stored
from outsize.storage import MemorySource, Sink, Source

_MOST_PLANS = 32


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
        venue = Venue(options)
        means = means_of(options, spaces, self.graph.outputs, venue.workers, venue.peek())
        return venue.explained(self._plan(arguments, self._operands(arguments), {}, means))

    def __call__(self, arguments: Sequence[Any], spaces: Spaces, options: Options) -> list[Any]:
        """The results: ``jax.Array``s, NumPy arrays and ``DiskArray``s, by their spaces."""
        with Venue(options) as venue, jax.core.eval_context(), Files() as files:
            operands = self._operands(arguments)
            saved = venue.claim(self.graph, operands)
            means = means_of(options, spaces, self.graph.outputs, venue.workers, saved)
            spaces = means.spaces
            venue.reclaim_published(spaces)
            sinks = files.open(spaces, self.graph.outputs)
            chosen = self._plan(arguments, operands, sinks, means)
            given = venue.runner(chosen, means.resources)(operands, sinks)
            published = files.publish()
            return [
                sinks[i].array  # type: ignore[attr-defined]
                if space == results.HOST_ALONE
                else _presented(published.get(i, stored), value, chosen.places[value], space)
                for i, (stored, value, space) in enumerate(zip(given, chosen.graph.outputs, spaces))
            ]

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
        self, arguments: Sequence[Any], operands: list[Any], sinks: dict[int, Sink], means: Means
    ) -> Plan:
        resources, spaces, caveat = means
        disk_shapes = frozenset(
            value.shape
            for argument, value in zip([*arguments, *self.closed_over], self.graph.inputs)
            if isinstance(argument, DiskArray)
            or (isinstance(argument, jax.ShapeDtypeStruct) and value.nbytes > resources.budget // 16)
        )
        inputs = tuple(map(_place, operands))
        outputs = tuple(results.places(self.graph.outputs, spaces, sinks, disk_shapes, resources.budget))
        key = inputs, outputs, resources, devices.current()
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            try:
                with jax.core.eval_context():
                    self._plans[key] = plan(self.graph, inputs, outputs, resources)
            except (BudgetError, UnsupportedError) as error:
                raise type(error)(f"{error} {caveat}".strip()) from None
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
    is_in_memory = isinstance(stored, MemorySource)
    array = arrays.to_device(stored.array, value.dtype) if is_in_memory else arrays.load(stored, value.dtype)
    is_for_host = (space or (value.node and value.node.params.get("space"))) == "host"
    return np.asarray(array) if is_for_host and isinstance(value.dtype, np.dtype) else array
