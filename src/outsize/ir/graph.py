"""A jaxpr as a flat graph: calls inlined, common subexpressions merged, dead code dropped."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var

from outsize.errors import OutsizeError
from outsize.ir import compat
from outsize.ir.provenance import is_in_library, users_line
from outsize.ir.references import without_references

DType: TypeAlias = np.dtype  # or the dtype of random keys, which has a name and an item size too
ArrayFunction: TypeAlias = Callable[..., jax.Array | Sequence[jax.Array]]
LONGEST_INT32_AXIS = 2**31 - 1


class Value:
    """An array of the program: an input, a scalar literal, or a result of a node."""

    __slots__ = ("dtype", "index", "literal", "nbytes", "node", "shape")

    def __init__(
        self, shape: Sequence[int], dtype: DType, node: "Node | None" = None, index: int = 0
    ) -> None:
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


class Policy(enum.Enum):
    """What the planner has decided about a node."""

    AUTO = ""  # every pass that needs it computes it again
    RECOMPUTE = "recomputed"  # the same, and it must stay so, since it is inside a fused region
    MATERIALIZE = "materialized"  # one pass computes it, and stores it if a later one needs it
    STORE = "stored"  # the same, and all its users wait for a later pass
    STEP = "a step of its own"  # it works on stored arrays rather than on tiles


@dataclass(eq=False, slots=True)
class Node:
    """One application of a primitive. It does not change once it is in a graph."""

    primitive: Primitive
    params: Mapping[str, Any]
    inputs: list[Value]
    origin: JaxprEqn | None  # the equation that the user wrote, for messages
    eqn: JaxprEqn | None = None
    policy: Policy = Policy.AUTO
    is_pinned: bool = False  # all its uses must see the same bits
    id: int = 0  # its position in the graph, where operands come before their users
    outputs: list[Value] = field(default_factory=list)
    tiling: object = field(default=None, init=False)  # a memo of `tiling_of`
    ends: tuple["LibraryCall", ...] = field(default=(), init=False)  # the calls of which it gives a result

    def __lt__(self, other: "Node") -> bool:
        return self.id < other.id

    def __repr__(self) -> str:
        return f"%{self.id} {self.name} {' '.join(map(repr, self.outputs))}"

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def is_materialized(self) -> bool:
        return self.policy not in (Policy.AUTO, Policy.RECOMPUTE)

    @property
    def has_effects(self) -> bool:
        return self.eqn is not None and bool(self.eqn.effects)

    @property
    def source(self) -> str:
        """The user's file and line, if known."""
        return users_line(self.origin) if self.origin else ""

    def signature(self) -> Hashable:
        """Return a key that is equal for nodes that compute the same function of their operands."""
        return self.primitive, tuple((name, _hashable(p)) for name, p in self.params.items())


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """A call of one of the `NOTED_CALLS`, which has been inlined like any other."""

    name: str
    body: ClosedJaxpr
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def note(self, results: Iterable[Value]) -> None:
        """Record the call on the nodes of some of its results."""
        for node in {value.node for value in results if value.node}:
            node.ends += (self,)

    def note_copy(self, copies: Mapping[Value, Value]) -> None:
        """Record the call again in a newer graph, which has ``copies`` of the values that are still used."""
        inputs, outputs = ([copies.get(v, v) for v in side] for side in (self.inputs, self.outputs))
        LibraryCall(self.name, self.body, inputs, outputs).note(
            copies[v] for v in self.outputs if v in copies
        )


NOTED_CALLS: set[str] = set()  # the names of jitted functions that some rewrite replaces as a whole


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. ``constants`` are inputs whose arrays are known."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    constants: dict[Value, jax.Array | np.ndarray]

    def calls(self) -> list[LibraryCall]:
        """Return the noted calls that have a result and all their operands here, the outer ones last."""
        found = dict.fromkeys(call for node in self.nodes for call in node.ends)
        used = {value for node in (self.nodes if found else ()) for value in node.inputs}
        return [call for call in found if used.issuperset(call.inputs)]

    def __repr__(self) -> str:
        names = {value: f"in{i}" for i, value in enumerate(self.inputs)}

        def name(value: Value) -> str:
            if value.node:
                return f"%{value.node.id}" + f".{value.index}" * (len(value.node.outputs) > 1)
            return names.get(value) or str(value if value.literal is None else value.literal)

        lines = [
            f"%{node.id}: {' '.join(map(repr, node.outputs))} = "
            f"{node.name}({', '.join(map(name, node.inputs))})"
            + f"  # {node.policy.value}"
            * bool(node.policy.value)
            for node in self.nodes
        ]
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])


class Replacement(NamedTuple):
    """A JAX function that gives the same results as a node.

    ``Replacement(jnp.negative)`` takes the node's own operands. To replace a pattern of several nodes, name
    the values at which the pattern starts: ``Replacement(jnp.abs, operands=[x])`` for ``sqrt(x * x)``.
    """

    function: ArrayFunction
    operands: Sequence[Value] | None = None
    saving: float = 0  # the seconds that it is expected to save, by which rewrites compete


def same_type(primitive: Primitive, operand: Value, origin: JaxprEqn | None, **params: Hashable) -> Node:
    """Return a new node whose result has the shape and dtype of its one operand."""
    node = Node(primitive, params, [operand], origin)
    node.outputs.append(Value(operand.shape, operand.dtype, node))
    return node


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that have effects, or that ``outputs`` or effects depend on."""
    live, kept = {value.node for value in outputs}, []
    for node in reversed(nodes):
        if node in live or node.has_effects:
            kept.append(node)
            live.update(value.node for value in node.inputs)
    return kept[::-1]


def flatten(jaxpr: ClosedJaxpr) -> Graph:
    """Return the graph of a jaxpr."""
    builder, jaxpr = Builder(), without_references(compat.closed(jaxpr))
    inputs = [Value(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    return builder.finish(inputs, builder.inline(jaxpr, inputs, None))


def bodies(node: Node) -> Iterator[ClosedJaxpr]:
    """Yield the jaxprs among a node's parameters, such as the branches of a conditional."""
    for parameter in node.params.values():
        for item in parameter if isinstance(parameter, tuple) else [parameter]:
            if hasattr(item, "eqns") and not compat.lacks_constants(item):
                yield item


class Builder:
    """Collects nodes, merging those that repeat. ``replace`` is asked about each, and about what it gives."""

    def __init__(self, replace: Callable[[Node], Replacement | None] | None = None) -> None:
        self.replace = replace
        self.nodes: list[Node] = []
        self.constants: dict[Value, jax.Array | np.ndarray] = {}
        self._leaves: dict[Hashable, Value] = {}
        self._results: dict[Hashable, list[Value]] = {}
        self._replacing: set[Hashable] = set()

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        nodes = needed(self.nodes, outputs)
        for position, node in enumerate(nodes):
            node.id = position
        used = {*outputs, *(value for node in nodes for value in node.inputs)}
        return Graph(inputs, nodes, outputs, {v: array for v, array in self.constants.items() if v in used})

    def constant(self, array: jax.Array | np.ndarray, aval: Any) -> Value:
        value = Value(aval.shape, aval.dtype)
        if not aval.shape and isinstance(aval.dtype, np.dtype) and not isinstance(array, jax.core.Tracer):
            value.literal = np.asarray(array).astype(aval.dtype)
            return self._leaves.setdefault((aval.dtype, value.literal.tobytes()), value)
        value = self._leaves.setdefault(id(array), value)
        self.constants[value] = array
        return value

    def inline(self, jaxpr: ClosedJaxpr, arguments: Sequence[Value], origin: JaxprEqn | None) -> list[Value]:
        jaxpr = compat.closed(jaxpr)
        values = dict(zip(jaxpr.jaxpr.invars, arguments, strict=True))
        values.update((v, self.constant(c, v.aval)) for v, c in zip(jaxpr.jaxpr.constvars, jaxpr.consts))

        def read(atom: Var | Literal) -> Value:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name in compat.CALLS:
                body = compat.call_body(eqn)
                results = self.inline(body, operands, origin or (eqn if _is_library_code(body) else None))
                if eqn.params.get("name") in NOTED_CALLS:
                    LibraryCall(eqn.params["name"], body, operands, results).note(results)
            else:
                node = Node(eqn.primitive, eqn.params, operands, origin or eqn, eqn)
                results = self.add(node, [var.aval for var in eqn.outvars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def copy(self, old: Node, inputs: list[Value], **changes: Any) -> list[Value]:
        """Add a node like ``old`` on other operands, with some fields changed."""
        return self.add(dataclasses.replace(old, inputs=inputs, **changes), old.outputs)

    def add(self, node: Node, result_types: Sequence[Any]) -> list[Value]:
        key = node if node.has_effects else (node.signature(), *node.inputs)
        if key in self._results:
            return self._results[key]
        node.id = len(self.nodes)
        results = node.outputs = [Value(t.shape, t.dtype, node, i) for i, t in enumerate(result_types)]
        # A replacement may use the very node that it replaces, which then stays.
        if self.replace and key not in self._replacing and (replacement := self.replace(node)):
            self._replacing.add(key)
            results = self._substitute(node, replacement)
        else:
            self.nodes.append(node)
        self._results[key] = results
        return results

    def _substitute(self, node: Node, replacement: Replacement) -> list[Value]:
        operands = node.inputs if replacement.operands is None else replacement.operands
        return self.call(replacement.function, operands, node, node.outputs)

    def call(
        self, function: ArrayFunction, operands: Sequence[Value], node: Node, like: Sequence[Value]
    ) -> list[Value]:
        """Add the nodes of a function that takes the place of ``node``, and has results ``like`` these."""
        with jax.enable_x64(needs_x64([*operands, *like])):
            types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
            jaxpr = compat.lowered(jax.jit(function).trace(*types))
        results = self.inline(jaxpr, operands, node.origin)
        if repr(results) != repr(list(like)):
            raise OutsizeError(
                f"A rewrite of `{node.name}` at {node.source} gives {results} in place of {like}. "
                "It must keep the shape and dtype of every result."
            )
        return results


def needs_x64(values: Iterable[Value], longest_axis: int = LONGEST_INT32_AXIS) -> bool:
    """Return True if x64 is on, or if these values or the positions in them need 64 bits all the same."""
    return bool(jax.config.jax_enable_x64) or any(
        value.dtype in (np.int64, np.uint64) or max(value.shape, default=0) > longest_axis for value in values
    )


def rebuild(
    graph: Graph,
    visit: Callable[[Builder, Node, list[Value]], list[Value]] = Builder.copy,
    *,
    replace: Callable[[Node], Replacement | None] | None = None,
    given: Sequence[Value] = (),
) -> Graph:
    """Return a new graph with the same inputs. This is the only way in which a graph is edited.

    ``visit(builder, node, operands)`` adds each node's counterpart, and returns its results. ``replace`` may
    answer with a replacement for any new node. The values in ``given`` become further inputs.
    """
    builder = Builder(replace)
    builder.constants.update(graph.constants)
    copies = {value: Value(value.shape, value.dtype) for value in given}
    inputs = [*graph.inputs, *copies.values()]
    for old in graph.nodes:
        results = visit(builder, old, [copies.get(value, value) for value in old.inputs])
        for value, copy in zip(old.outputs, results, strict=True):
            copies.setdefault(value, copy)
    for call in graph.calls():
        call.note_copy(copies)
    return builder.finish(inputs, [copies.get(value, value) for value in graph.outputs])


def with_policies(graph: Graph, policies: Mapping[Node, Policy], **changes: Any) -> Graph:
    """Return a graph in which some nodes have other policies."""

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if node in policies:
            return builder.copy(node, operands, policy=policies[node], **changes)
        return builder.copy(node, operands)

    return rebuild(graph, visit)


def _is_library_code(jaxpr: ClosedJaxpr) -> bool:
    """A library's jitted function is traced once, so lines inside it tell of whoever called it first."""
    place = compat.closed(jaxpr).jaxpr.debug_info.func_src_info
    return not place or is_in_library(place)


def _hashable(parameter: object) -> Hashable:
    if isinstance(parameter, float | complex | np.generic):
        return repr(parameter)  # tells the two zeros apart, and makes NaN equal to itself
    try:
        hash(parameter)
    except TypeError:
        return _ByIdentity(parameter)
    return parameter


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    held: object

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
    return max(map(_body_bytes, bodies(node)), default=0)


@functools.lru_cache(maxsize=128)
def _body_bytes(jaxpr: ClosedJaxpr) -> int:
    return peak_bytes(flatten(jaxpr))
