"""The ordered list of rewrites, and the choice among those that match a node."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from outsize.ir.functions import ArgumentError
from outsize.ir.graph import ArrayFunction, Graph, Node, Replacement, Value, rebuild
from outsize.machine import MIB, Machine

logger = logging.getLogger("outsize")


@dataclass(frozen=True)
class RewriteContext:
    """What a rewrite may know of the plan."""

    machine: Machine
    files: frozenset[Value] = frozenset()  # the inputs that are on disk
    arguments: frozenset[Value] = frozenset()  # the inputs that are the caller's own, not a loop's
    constants: Mapping[Value, jax.Array | np.ndarray] = field(default_factory=dict)
    fits: bool = False  # the program may run as one kernel, so only what spares reading is worth doing
    chunks: Mapping[Value, tuple[int, ...]] = field(default_factory=dict)  # of the files that have them
    orders: Mapping[Value, tuple[int, ...]] = field(default_factory=dict)  # of those not in C order

    def is_large(self, nbytes: float) -> bool:
        """Return True if an array of this size has to be cut into tiles."""
        return not self.fits and nbytes > self.machine.large

    def spares_reading(self, operand: Value, result: Value) -> bool:
        """Return True if ``result`` is a small enough part of a file to be fetched by itself."""
        return operand in self.files and operand.nbytes > max(
            4 * result.nbytes, min(self.machine.buffer, MIB)
        )


class Declined(NamedTuple):
    """The answer of a rewrite that matches, but should not be used. The log gives its reason."""

    reason: str


# None means that the pattern does not match. A bare function is a `Replacement` that saves nothing.
Proposal = Replacement | ArrayFunction | Declined | None
Rewrite = Callable[[Node, RewriteContext], Proposal]
R = TypeVar("R", bound=Rewrite)

REWRITES: dict[str, list[Rewrite]] = {}
UNKNOWN = "*"  # stands for every primitive that has no rewrite of its own
_PATTERNS: dict[str, list[Rewrite]] = {}
GraphRewrite = Callable[[Graph, RewriteContext], Graph]
_GRAPH_REWRITES: list[GraphRewrite] = []


def rewrite(*primitives: Primitive | str) -> Callable[[R], R]:
    """Register a rewrite for the nodes of these primitives, after those that they have already.

    It is called as ``function(node, context)``, and returns a `Replacement`, a JAX function of the node's
    operands, `Declined`, or None if the node is not of its kind.

    - The replacement that saves most seconds wins, and among equals the first.
      ``context.machine.seconds(read=, written=, operations=)`` prices work. A negative saving is refused;
      give ``math.inf`` if the node could not run otherwise.
    - A node's operands are already rewritten, and equal work is merged, so compare values with ``is``. The
      replacement's own nodes are rewritten in turn.
    - A rewrite cannot see who else uses the nodes of its pattern, so it should do little harm if they stay.
    - The graph is already differentiated and batched, so a backward pass is another pattern.
    - A call that fits in memory goes to ``jax.jit`` as it is, so a primitive still needs its lowering.

    >>> @rewrite(Primitive("twice"))
    ... def as_a_sum(node, context):
    ...     return lambda x: x + x
    """
    if not primitives or not all(isinstance(p, Primitive | str) for p in primitives):
        raise ArgumentError(
            f'rewrite takes primitives or their names, as in @rewrite("sort"), not {primitives}.'
        )
    names = [p if isinstance(p, str) else p.name for p in primitives]

    def register(function: R) -> R:
        for name in names:
            REWRITES.setdefault(name, []).append(function)
        return function

    return register


def pattern(*names: str) -> Callable[[R], R]:
    """Register a rewrite that must see a node's operands as they were written, and so runs first."""

    def register(function: R) -> R:
        for name in names:
            _PATTERNS.setdefault(name, []).append(function)
        return function

    return register


def graph_rewrite(function: GraphRewrite) -> GraphRewrite:
    """Register a rewrite that must know every use of a value. It gets the whole graph, as it was written."""
    _GRAPH_REWRITES.append(function)
    return function


def apply_rewrites(graph: Graph, context: RewriteContext) -> Graph:
    """Return a graph in which each node has its best replacement, whose own nodes are rewritten in turn."""
    if any(map(_has_users_rewrite, graph.nodes)):  # before one of ours, for the whole graph, takes its node
        graph = rebuild(graph, replace=lambda node: _users_winner(node, context))
    for function in () if context.fits else _GRAPH_REWRITES:
        graph = function(graph, context)
    if not context.fits and any(node.name in _PATTERNS for node in graph.nodes):
        graph = rebuild(graph, replace=lambda node: _best(node, _PATTERNS.get(node.name, ()), context))
    return rebuild(graph, replace=lambda node: _best(node, _candidates(node.name), context))


def _is_users(function: Rewrite) -> bool:
    return not function.__module__.startswith("outsize.")


def _has_users_rewrite(node: Node) -> bool:
    return any(map(_is_users, REWRITES.get(node.name, ())))


def _users_winner(node: Node, context: RewriteContext) -> Replacement | None:
    return _best(node, _candidates(node.name), context, _is_users) if _has_users_rewrite(node) else None


def _candidates(name: str) -> list[Rewrite]:
    # Patterns are tried again, for the nodes that rewrites bring in.
    return [*_PATTERNS.get(name, ()), *REWRITES.get(name, ())] or REWRITES[UNKNOWN]


def _best(
    node: Node,
    functions: Sequence[Rewrite],
    context: RewriteContext,
    may_win: Callable[[Rewrite], bool] = lambda function: True,
) -> Replacement | None:
    """Choose the proposal that saves most, and among equals the first."""
    is_empty = node.outputs and not any(value.size for value in node.outputs)
    if is_empty and any(value.shape for value in node.inputs) and not node.has_effects:
        return Replacement(lambda: [jnp.zeros(value.shape, value.dtype) for value in node.outputs], [])
    offers: list[tuple[Rewrite, Replacement]] = []
    for function in functions:
        proposal = function(node, context)
        if isinstance(proposal, Replacement) and proposal.saving < 0:
            proposal = Declined(f"it would take {-proposal.saving:.3g} s longer")
        if isinstance(proposal, Declined):
            logger.debug("rewrite %s refused for %r: %s", function.__name__, node, proposal.reason)
        elif proposal is not None:
            offers.append(
                (function, proposal if isinstance(proposal, Replacement) else Replacement(proposal))
            )
    if not offers:
        return None
    (winner, best), *losers = sorted(offers, key=lambda offer: -offer[1].saving)
    if not may_win(winner):
        return None
    name = winner.__name__
    for loser, _ in losers:
        logger.debug("rewrite %s refused for %r: %s saves at least as much", loser.__name__, node, name)
    why = f"it saves {best.saving:.3g} s" if 0 < best.saving < np.inf else "its parts can be tiled"
    logger.debug("rewrite %s taken for %r: %s", name, node, why)
    return best
