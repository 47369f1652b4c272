"""Digests that are equal in any process for the same program, inputs or plan."""

import dataclasses
import functools
import hashlib
import re
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jaxlib
import numpy as np

from outsize.ir.graph import Graph, Value, flatten
from outsize.planner.plan import Pass, Plan
from outsize.runtime.arrays import Stored, as_source, as_stored
from outsize.runtime.grid import grid_of
from outsize.runtime.kernels.xla import SETTINGS
from outsize.storage import ScratchArray, Source
from outsize.storage.boxes import WINDOW, fit
from outsize.storage.chunked import digest
from outsize.version import __version__

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in capitals on Windows


def _hashed(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def of_software() -> str:
    settings = ", ".join(f"{name}={getattr(jax.config, name, None)}" for name in SETTINGS)
    versions = f"Outsize {__version__}, JAX {jax.__version__}"
    return f"{versions}, jaxlib {jaxlib.__version__} on {jax.default_backend()} ({settings})"


def of_contents(source: Source) -> str:
    return _hashed(digest(source, fit(source.shape, WINDOW // source.dtype.itemsize)))


def of_array(array: Stored) -> str:
    """A file is known by its path, size and time, and any other array by its contents."""
    source = as_source(array)
    if isinstance(source, ScratchArray):  # which has another name in each process
        return of_contents(source)
    return _hashed((source.identity(), str(source.dtype)))


class _Names(dict[Value, Any]):
    """Values by the order in which they are first met."""

    def __missing__(self, value: Value) -> Any:
        self[value] = len(self) if value.literal is None else value.literal.tobytes(), repr(value)
        return self[value]

    def of(self, values: Iterable[Value]) -> list[Hashable]:
        return [self[value] for value in values]


def of_graph(graph: Graph) -> str:
    return _graph(graph, _Names())


def _graph(graph: Graph, names: _Names) -> str:
    inputs = names.of(graph.inputs)
    nodes = [(n.name, _parameter(n.params), names.of(n.inputs), names.of(n.outputs)) for n in graph.nodes]
    outputs = names.of(graph.outputs)
    constants = [(names[v], of_array(as_stored(array, v.dtype))) for v, array in graph.constants.items()]
    return _hashed((inputs, nodes, outputs, sorted(constants)))


def _parameter(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return of_graph(flatten(value))
    if isinstance(value, np.ndarray | jax.Array):  # whose repr leaves out elements and digits
        return of_array(as_stored(value, value.dtype))
    if isinstance(value, Mapping):
        return sorted((str(name), _parameter(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return [_parameter(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_parameter(item)) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, [_parameter(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, functools.partial):
        return _parameter((value.func, value.args, value.keywords))
    if isinstance(value, types.FunctionType):  # a callback: its code, though not what that refers to
        return _parameter(value.__code__)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _parameter(value.co_consts)
    return _ADDRESS.sub("", repr(value))


def of_plan(plan: Plan) -> str:
    names = _Names()
    graph = _graph(plan.graph, names)
    steps = [
        (
            type(step).__name__,
            [names.of(node.outputs) for node in step.computed],
            names.of(step.inputs),
            [(names[value], plan.locations[value]) for value in step.outputs],
            (grid_of(step), step.tiles.block) if isinstance(step, Pass) else step.memory,
            [of_plan(inner) for inner in step.subplans],
        )
        for step in plan.steps
    ]
    return _hashed((graph, steps))
