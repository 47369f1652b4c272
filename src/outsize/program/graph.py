"""A jaxpr as a flat graph: calls inlined, common subexpressions merged, dead code dropped."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from outsize.program import compat
from outsize.program.interpreter import source_line
from outsize.program.references import without_references

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


class Value:
    """An array of the program: an input, a scalar literal, or a result of a node."""

    __slots__ = ("dtype", "index", "literal", "nbytes", "node", "shape")

    def __init__(self, shape: Sequence[int], dtype: Any, node: "Node | None" = None, index: int = 0) -> None:
        self.shape, self.dtype, self.node, self.index = tuple(shape), dtype, node, index
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self.literal: np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True)
class Node:
    """One application of a primitive."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    origin: JaxprEqn | None  # the equation that the user wrote, for messages
    eqn: JaxprEqn | None = None
    order: float = 0  # operands come before their users
    outputs: list[Value] = field(default_factory=list)
    serial: int = field(default_factory=itertools.count().__next__)

    def __lt__(self, other: "Node") -> bool:
        """The same order in every process, so that equal programs get equal plans."""
        return (self.order, self.serial) < (other.order, other.serial)

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def has_effects(self) -> bool:
        return self.eqn is not None and bool(self.eqn.effects)

    @property
    def source(self) -> str:
        """The user's file and line, if known."""
        return source_line(self.origin) if self.origin else ""

    def signature(self) -> Hashable:
        """Equal for nodes that compute the same function of their operands."""
        return self.primitive, tuple((name, _hashable(p)) for name, p in self.params.items())


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. ``constants`` are inputs whose arrays are known."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    constants: dict[Value, Any]


Expander = Callable[[Node], Callable[..., Any] | None]


def derived(primitive: Primitive, operand: Value, user: Node | None, order: float) -> Value:
    """The result of a new node that keeps the shape and dtype of its one operand."""
    node = Node(primitive, {}, [operand], user.origin if user else None, order=order)
    node.outputs.append(Value(operand.shape, operand.dtype, node))
    return node.outputs[0]


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that have effects, or that ``outputs`` or effects depend on."""
    live, kept = {value.node for value in outputs}, []
    for node in reversed(nodes):
        if node in live or node.has_effects:
            kept.append(node)
            live.update(value.node for value in node.inputs)
    return kept[::-1]


def flatten(jaxpr: Any) -> Graph:
    """The graph of a jaxpr."""
    builder, jaxpr = Builder(lambda node: None), without_references(compat.closed(jaxpr))
    inputs = [Value(aval.shape, aval.dtype) for aval in compat.closed(jaxpr).in_avals]
    return builder.finish(inputs, builder.inline(jaxpr, inputs, None))


def flatten_function(function: Callable[..., Any], operands: Sequence[Value]) -> Graph:
    """The graph of a JAX function of arrays like ``operands``."""
    return flatten(_traced(function, operands))


def _traced(function: Callable[..., Any], operands: Sequence[Value]) -> Any:
    types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
    return compat.lowered(jax.jit(function).trace(*types))


def rewrite(graph: Graph, expand: Expander = lambda node: None, given: Sequence[Value] = ()) -> Graph:
    """A copy of ``graph`` with the same inputs, in which ``expand`` may replace each node.

    It answers with a JAX function of the node's operands, whose own nodes are expanded in turn.
    The values in ``given`` are no longer computed, but follow the inputs.
    """
    builder = Builder(expand)
    builder.constants.update(graph.constants)
    copies = {value: Value(value.shape, value.dtype) for value in given}
    inputs = [*graph.inputs, *copies.values()]
    for old in graph.nodes:
        node = Node(old.primitive, old.params, [copies.get(v, v) for v in old.inputs], old.origin, old.eqn)
        for value, copy in zip(old.outputs, builder.add(node, old.outputs), strict=True):
            copies.setdefault(value, copy)
    return builder.finish(inputs, [copies.get(v, v) for v in graph.outputs])


class Builder:
    """Collects nodes, merging those that repeat."""

    def __init__(self, expand: Expander) -> None:
        self.expand = expand
        self.nodes: list[Node] = []
        self.constants: dict[Value, Any] = {}
        self.seen: dict[Hashable, Any] = {}

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        nodes = needed(self.nodes, outputs)
        used = {*outputs, *(value for node in nodes for value in node.inputs)}
        return Graph(inputs, nodes, outputs, {v: array for v, array in self.constants.items() if v in used})

    def constant(self, array: Any, aval: Any) -> Value:
        value = Value(aval.shape, aval.dtype)
        if not aval.shape and isinstance(aval.dtype, np.dtype) and not isinstance(array, jax.core.Tracer):
            value.literal = np.asarray(array).astype(aval.dtype)
            return self.seen.setdefault((aval.dtype, value.literal.tobytes()), value)
        value = self.seen.setdefault(id(array), value)
        self.constants[value] = array
        return value

    def inline(self, jaxpr: Any, arguments: Sequence[Value], origin: JaxprEqn | None) -> list[Value]:
        jaxpr = compat.closed(jaxpr)
        values = dict(zip(jaxpr.jaxpr.invars, arguments, strict=True))
        values.update((v, self.constant(c, v.aval)) for v, c in zip(jaxpr.jaxpr.constvars, jaxpr.consts))

        def read(atom: Any) -> Value:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name in compat.CALL_BODIES:
                body = eqn.params[compat.CALL_BODIES[eqn.primitive.name]]
                results = self.inline(body, operands, origin or (eqn if _is_library_code(body) else None))
            else:
                node = Node(eqn.primitive, eqn.params, operands, origin or eqn, eqn)
                results = self.add(node, [var.aval for var in eqn.outvars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def add(self, node: Node, result_types: Sequence[Any]) -> list[Value]:
        key = node if node.has_effects else (node.signature(), *node.inputs)
        if key not in self.seen:
            node.outputs = [Value(t.shape, t.dtype, node, i) for i, t in enumerate(result_types)]
            if replacement := self.expand(node):
                self.seen[key] = self.inline(_traced(replacement, node.inputs), node.inputs, node.origin)
            else:
                node.order = len(self.nodes)
                self.nodes.append(node)
                self.seen[key] = node.outputs
        return self.seen[key]


def _is_library_code(jaxpr: Any) -> bool:
    """JAX traces its own functions once, so lines inside them tell of whoever called them first."""
    return _JAX_FOLDER in (compat.closed(jaxpr).jaxpr.debug_info.func_src_info or _JAX_FOLDER)


def _hashable(parameter: Any) -> Hashable:
    if isinstance(parameter, float | complex | np.generic):
        return repr(parameter)  # tells the two zeros apart, and makes NaN equal to itself
    try:
        hash(parameter)
    except TypeError:
        return _ByIdentity(parameter)
    return parameter


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    held: Any

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.held is self.held


def peak_bytes(graph: Graph) -> int:
    """The most that the nodes' results hold at once if nothing is fused, inner jaxprs included."""
    last_use = {value: node for node in graph.nodes for value in (*node.outputs, *node.inputs)}
    kept, alive, peak = set(graph.outputs), 0, 0
    for node in graph.nodes:
        alive += sum(value.nbytes for value in node.outputs)
        peak = max(peak, alive + inner_bytes(node))
        done = {v for v in (*node.inputs, *node.outputs) if v.node and last_use[v] is node} - kept
        alive -= sum(value.nbytes for value in done)
    return peak


def inner_bytes(node: Node) -> int:
    """The most that a loop's body or a branch of ``node`` holds at once."""
    bodies = [body for p in node.params.values() for body in (p if isinstance(p, tuple) else [p])]
    return max((_body_bytes(body) for body in bodies if hasattr(body, "eqns")), default=0)


@functools.lru_cache(maxsize=128)
def _body_bytes(jaxpr: Any) -> int:
    return peak_bytes(flatten(jaxpr))
