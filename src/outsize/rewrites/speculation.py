"""Totals that wait for a decision about the same data. Computed beforehand, they share the decision's read.

A line search takes the gradient only if the loss has fallen, and a sum may wait for a check of its terms.
"""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.evaluation import apply, between, evaluate, is_blank
from outsize.ir.graph import Graph, Node, Replacement, Value, flatten
from outsize.rewrites.loop_stages import STREAMING
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.rules import RULES, tiling_of

_TOTALS = "dot_general", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"
_MOST_NODES = 64


def _ancestors(values: Iterable[Value]) -> set[Value]:
    found, waiting = set(values), list(values)
    while waiting:
        node = waiting.pop().node
        new = set(node.inputs if node else ()) - found
        found |= new
        waiting += new
    return found


def _is_total(node: Node, context: RewriteContext) -> bool:
    """Return True if a node needs all the rows of a large array for a small result."""
    large = [value for value in node.inputs if context.is_large(value.nbytes)]
    result = node.outputs[0] if node.outputs else None
    if not (large and result) or result.nbytes > context.machine.small:
        return False
    return large[0].shape[0] not in result.shape


def _saving(nodes: list[Node], operands: list[Value], decision: Value, context: RewriteContext) -> float:
    """Return the time to read what some nodes could share with a decision, less their own work."""
    sources = _ancestors(operands)
    if any(value.node and _is_total(value.node, context) for value in sources):
        return 0  # they need a later pass anyway
    shared = sum(
        v.nbytes for v in sources & _ancestors([decision]) if not v.node and context.is_large(v.nbytes)
    )
    work = sum(tiling_of(node).work for node in nodes if node.name in RULES)
    return context.machine.seconds(read=shared) - context.machine.seconds(operations=work)


@rewrite("cond")
def totals_before_a_branch(node: Node, context: RewriteContext) -> Proposal:
    operands = node.inputs[1:]
    if node.has_effects or node.params.get("branches_platforms"):
        return None
    if not any(context.is_large(value.nbytes) for value in operands):
        return None
    branches = [flatten(branch) for branch in node.params["branches"]]
    early: list[list[Value]] = [[] for _ in branches]
    saving = 0.0
    for branch, totals in zip(branches, early):
        for total in (inner for inner in branch.nodes if inner.name in _TOTALS and _is_total(inner, context)):
            nodes, used = between(branch, (), total.outputs)
            if all(n.name in STREAMING and (n is total or not _is_total(n, context)) for n in nodes):
                needs = [outer for inner, outer in zip(branch.inputs, operands) if inner in used]
                if (seconds := _saving(nodes, needs, node.inputs[0], context)) > 0:
                    totals += total.outputs
                    saving += seconds
    if not saving:
        return None
    if any(
        context.is_large(value.nbytes)
        for branch, totals in zip(branches, early)
        for value in between(branch, totals, branch.outputs)[1]
    ):
        return Declined("a branch would still need a pass of its own")

    def run(index: Array, *arrays: Array) -> list[Array]:
        def rest(branch: Graph, totals: list[Value]) -> Callable[[], list[Array]]:
            given = dict(zip(branch.inputs, arrays))
            given |= zip(totals, evaluate(branch, given, totals))
            return lambda: evaluate(branch, given, branch.outputs)

        return lax.switch(index, list(map(rest, branches, early)))

    return Replacement(run, saving=saving)


@rewrite(*_TOTALS)
def total_before_a_guard(node: Node, context: RewriteContext) -> Proposal:
    """Take the total of ``f(where(flag, x, 0))`` for both values of the flag, and choose afterwards."""
    if not _is_total(node, context):
        return None
    nodes, waiting = {node}, list(node.inputs)
    while waiting and len(nodes) < _MOST_NODES:
        value = waiting.pop()
        inner = value.node
        is_long = value.nbytes > context.machine.untiled
        if inner and inner.eqn and is_long and inner.name in STREAMING and inner not in nodes:
            nodes.add(inner)
            waiting += inner.inputs
    ordered = [*sorted(nodes - {node}), node]
    guards = (n.inputs for n in ordered if n.name == "select_n" and any(map(is_blank, n.inputs[1:])))
    flag = next((v for v, *_ in guards if v.node and not v.ndim and v.dtype == bool), None)
    if not flag:
        return None
    leaves = dict.fromkeys(v for n in ordered for v in n.inputs if v.node not in nodes and v.literal is None)
    others = [value for value in leaves if value is not flag]
    if (saving := _saving(ordered, others, flag, context)) <= 0:
        return Declined("it would not share a read with its guard, or takes longer than one")
    graph = Graph([], ordered, node.outputs, {})

    def choose(inner: Node, operands: list[Array], case: bool) -> list[Array]:
        is_guard = inner.name == "select_n" and inner.inputs[0] is flag
        return [operands[1 + case]] if is_guard else apply(inner, operands)

    def run(taken: Array, *arrays: Array) -> Array:
        given = dict(zip(others, arrays))
        cases = (
            evaluate(
                graph, given | {flag: jnp.asarray(case)}, node.outputs, functools.partial(choose, case=case)
            )
            for case in (False, True)
        )
        return lax.select_n(taken, *(total for (total,) in cases))

    return Replacement(run, [flag, *others], saving)
