"""Running parts of a graph as plain JAX, to build one loop from the body of another."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from outsize.ir import compat
from outsize.ir.graph import ArrayFunction, Builder, Graph, Node, Value, needs_x64
from outsize.ir.interpreter import bind


def dependents(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """Return ``sources`` and all the values that depend on them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def between(graph: Graph, given: Collection[Value], wanted: Iterable[Value]) -> tuple[list[Node], set[Value]]:
    """Return the nodes that lead from ``given`` values and inputs to ``wanted``, and every value involved."""
    live, nodes = set(wanted), []
    for node in reversed(graph.nodes):
        if any(value in live and value not in given for value in node.outputs):
            nodes.append(node)
            live.update(node.inputs)
    return nodes[::-1], live


def apply(node: Node, operands: list[Array]) -> list[Array]:
    """Return the results of a node that came from an equation, for other operands."""
    assert node.eqn
    return bind(node.eqn, operands)


def evaluate(
    graph: Graph,
    given: Mapping[Value, Array],
    wanted: Sequence[Value],
    run: Callable[[Node, list[Array]], list[Array]] = apply,
) -> list[Array]:
    """Compute some values of a graph from others, with only the nodes that this takes."""
    arrays = dict(given)

    def read(value: Value) -> Array:
        if value not in arrays:
            arrays[value] = jnp.asarray(graph.constants.get(value, value.literal), value.dtype)
        return arrays[value]

    for node in between(graph, given, wanted)[0]:
        for value, array in zip(node.outputs, run(node, list(map(read, node.inputs)))):
            arrays.setdefault(value, array)
    return list(map(read, wanted))


def add_function(
    builder: Builder, function: ArrayFunction, operands: Sequence[Value], origin: JaxprEqn | None
) -> list[Value]:
    """Add the nodes of a JAX function of some values, and return its results."""
    with jax.enable_x64(needs_x64(operands)):
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
        return builder.inline(compat.lowered(jax.jit(function).trace(*types)), operands, origin)


def is_blank(value: Value) -> bool:
    """Return True for an array that is one scalar throughout, such as ``zeros_like(x)``."""
    while value.node and value.node.name in ("broadcast_in_dim", "convert_element_type", "copy"):
        value = value.node.inputs[0]
    return not value.ndim
